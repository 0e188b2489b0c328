"""A stand-in for an S3 bucket on loopback, which can be told to refuse things."""

import hashlib
import re
import threading
from contextlib import contextmanager
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

DENIED = 403, "AccessDenied"
BUSY = 503, "SlowDown"


class Bucket(ThreadingHTTPServer):
    """An S3 bucket on loopback. `refuse(method, key)` may give a status and a code. The bucket's own key is empty."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), S3)
        self.objects, self.refuse = {}, lambda method, key: None
        self.remote = (
            f":s3,provider=Other,access_key_id=a,secret_access_key=b,list_version=1,"
            f"endpoint='http://127.0.0.1:{self.server_port}':bucket/laptop"
        )


class S3(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        key, sent = unquote(url.path)[len("/bucket/") :], self.rfile.read(int(self.headers.get("Content-Length", 0)))
        refusal = self.server.refuse(self.command, key)
        if not refusal and key and key not in objects and self.command in ("GET", "HEAD"):
            refusal = 404, "NoSuchKey"
        if refusal:
            return self.answer(refusal[0], f"<Error><Code>{refusal[1]}</Code></Error>".encode())
        if not key:
            return self.answer(200, self.listing(parse_qs(url.query)) if self.command == "GET" else b"")
        if self.command == "DELETE":
            objects.pop(key, None)
            return self.answer(204)
        if self.command == "PUT":
            objects[key] = sent
        data = objects[key]
        facts = {"ETag": f'"{hashlib.md5(data).hexdigest()}"', "Last_Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if part := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(part[1]), int(part[2] or len(data) - 1)
            return self.answer(206, data[first : last + 1], Content_Range=f"bytes {first}-{last}/{len(data)}", **facts)
        return self.answer(200, b"" if self.command == "PUT" else data, **facts)

    do_HEAD = do_PUT = do_DELETE = do_GET

    def listing(self, query):
        prefix, entries = query.get("prefix", [""])[0], set()
        for key, data in list(self.server.objects.items()):
            folder, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and "delimiter" in query:
                entries.add(f"<CommonPrefixes><Prefix>{escape(prefix + folder)}/</Prefix></CommonPrefixes>")
            elif key.startswith(prefix):
                entries.add(
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size>"
                    "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                )
        return (
            f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(sorted(entries))}</ListBucketResult>".encode()
        )

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Bucket() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
