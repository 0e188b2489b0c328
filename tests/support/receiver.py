"""An HTTP server on loopback that stands in for an alert service or a heartbeat monitor."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "s3cr3t-token"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Receiver:
    """`alerts` holds Apprise's JSON (title, message, type) and `pings` the heartbeats. Set `status` to refuse them."""

    def __init__(self, port=0):
        self.alerts, self.pings, self.refused, self.status = [], [], 0, 200
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.answer(receiver.alerts, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

            def do_GET(self):
                self.answer(receiver.pings, {"path": self.path, "login": self.headers["Authorization"]})

            def answer(self, received, request):
                if receiver.status == 200:
                    received.append(request)
                else:
                    receiver.refused += 1
                self.send_response(receiver.status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.url = f"json://127.0.0.1:{self._server.server_port}/{SECRET}"
        self.heartbeat_url = f"http://127.0.0.1:{self._server.server_port}/{SECRET}"

    @property
    def titles(self):
        """Without the host and the database."""
        return [alert["title"].partition(": ")[2] for alert in self.alerts]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
