"""Getting a message out. Apprise runs in a child process: it is large, and nothing else can put a limit on its wait."""

import json
import subprocess
import sys
from collections.abc import Sequence

from maintd import __version__
from maintd.report.status import Alert

SENT, VALID = "sent", "valid"
INVALID = "Apprise does not understand this URL"
UNDELIVERED = "the service could not be reached, or refused the message"
TIMEOUT_S = 25
HEARTBEAT_TIMEOUT_S = 5


def send(urls: Sequence[str], alert: Alert | None) -> list[str]:
    """For each URL, SENT or the reason why not. Without an alert nothing is sent, and a good URL is VALID."""
    if not urls:
        return []
    message = alert and {"title": alert.title, "body": alert.body, "notify_type": alert.severity}
    request = json.dumps({"urls": list(urls), "message": message}).encode()
    command = [sys.executable, "-P", "-m", "maintd.report.apprise_child"]
    # The child's standard error is dropped, because Apprise quotes URLs there.
    try:
        answer = subprocess.run(command, input=request, capture_output=True, timeout=TIMEOUT_S).stdout
    except subprocess.TimeoutExpired as timeout:
        answer = timeout.stdout or b""
    words = dict(line.split(" ", 1) for line in answer.decode(errors="replace").splitlines() if " " in line)
    results = {"sent": SENT, "valid": VALID, "invalid": INVALID}
    return [results.get(words.get(str(number), ""), UNDELIVERED) for number in range(len(urls))]


def ping(url: str) -> str:
    """Request a heartbeat URL. Returns SENT, or a reason that does not quote the URL."""
    import base64
    import http.client
    import urllib.error
    import urllib.parse
    import urllib.request

    headers = {"User-Agent": f"maintd/{__version__}"}
    try:
        parts = urllib.parse.urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        if login:
            headers["Authorization"] = f"Basic {base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()}"
        request = urllib.request.Request(parts._replace(netloc=host).geturl(), headers=headers)
        with urllib.request.urlopen(request, timeout=HEARTBEAT_TIMEOUT_S):
            return SENT
    except urllib.error.HTTPError as error:
        error.close()
        return f"the server answered {error.code}"
    except (OSError, ValueError, http.client.HTTPException):
        return "the server could not be reached"
