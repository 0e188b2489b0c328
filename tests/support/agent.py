"""The real `hermes` command, talking to a mock model on loopback.

with MockModel(lambda messages: "hello") as model:
    (home / "config.yaml").write_text(model.settings)
    model.hermes(home, "chat", "--quiet", "--resume", session, "--query", "and then?")
    model.conversations[-1]  # the messages that the model was last sent
"""

import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.app import PROGRAMS
from tests.support.tools import unavailable

INSTALLED = Path(__file__).parents[2] / ".cache" / "applications" / "hermes"
_PASSED_ON = ("PATH", "HOME", "LANG", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR")


@dataclass
class Call:
    """An answer that calls a tool."""

    tool: str
    arguments: dict


class MockModel:
    """Speaks OpenAI's chat protocol. `answer` is given the messages so far, and returns a text or a `Call`."""

    def __init__(self, answer):
        self.conversations, self.tools = [], set()
        model = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_error(404)

            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if not self.path.endswith("/chat/completions"):
                    return self.send_error(404)
                said = "A title"
                if request.get("tools"):  # Hermes's requests for a title or a summary offer none
                    model.conversations.append(request["messages"])
                    model.tools |= {tool["function"]["name"] for tool in request["tools"]}
                    said = answer(request["messages"])
                kind, body = _completion(said, len(request["messages"]), streamed=request.get("stream"))
                self.send_response(200)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                return self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)

    @property
    def settings(self):
        """For a home's config.yaml. They name this model's port."""
        return (
            "model:\n"
            "  provider: custom\n"
            "  default: mock-model\n"
            f"  base_url: http://127.0.0.1:{self._server.server_port}/v1\n"
            "  api_key: none\n"
            "  context_length: 200000\n"
            "model_catalog: {enabled: false}\n"
            "security: {tirith_enabled: false, allow_lazy_installs: false}\n"
            "mcp_discovery_timeout: 60\n"
        )

    def hermes(self, hermes_home, *arguments):
        """What it printed."""
        if not (INSTALLED / "installed").exists():
            unavailable("the hermes command is not installed; `make test` installs it")
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        environment |= {"HERMES_HOME": str(hermes_home), "PYTHONPATH": str(INSTALLED)}
        command = [sys.executable, PROGRAMS / "confined_hermes.py", self._server.server_port, *arguments]
        done = subprocess.run(
            list(map(str, command)),
            env=environment,
            cwd=hermes_home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()


def _completion(said, number, *, streamed):
    """Its content type and its body."""
    message, reason = {"role": "assistant", "content": said}, "stop"
    if isinstance(said, Call):
        function = {"name": said.tool, "arguments": json.dumps(said.arguments)}
        call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
        message, reason = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
    choice = {"index": 0, "delta" if streamed else "message": message, "finish_reason": reason}
    kind = "chat.completion.chunk" if streamed else "chat.completion"
    text = json.dumps(
        {"id": f"mock-{number}", "object": kind, "created": 0, "model": "mock-model", "choices": [choice]}
    )
    if streamed:
        return "text/event-stream", f"data: {text}\n\ndata: [DONE]\n\n".encode()
    return "application/json", text.encode()
