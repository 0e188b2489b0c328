"""The part of MCP that a server with a few tools needs: JSON-RPC, one message to a line.

The official package takes longer to import than Hermes waits for a server before its first turn.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import structlog

from maintd import __version__
from maintd.errors import MaintdError
from maintd.report.log import crash_fields

VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
"""Newest first. They do not differ in what is used here."""
LONGEST_LINE_BYTES = 1_000_000
_PARSE_ERROR, _INVALID_REQUEST, _NO_SUCH_METHOD, _INVALID_PARAMETERS = -32700, -32600, -32601, -32602
Message = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    """It only reads."""

    description: str
    parameters: dict[str, Message]
    """The JSON Schema of each. The first is required."""
    call: Callable[[Message], str]


def serve(tools: Mapping[str, Tool], requests: IO[bytes], answers: IO[bytes], on_ready: Callable[[], None]) -> None:
    """Until the input ends. `on_ready` is called each time the client has been told of the tools."""
    while line := requests.readline(LONGEST_LINE_BYTES):
        request = answer = None
        if len(line) == LONGEST_LINE_BYTES and not line.endswith(b"\n"):
            while line and not line.endswith(b"\n"):
                line = requests.readline(LONGEST_LINE_BYTES)
            answer = _error(None, _INVALID_REQUEST, f"A message may have {LONGEST_LINE_BYTES:,} bytes at most.")
        elif line.strip():
            try:
                request = json.loads(line)
            except (ValueError, RecursionError):
                answer = _error(None, _PARSE_ERROR, "That line is not JSON.")
            else:
                answer = _answer_all(tools, request)
        if answer:
            answers.write(json.dumps(answer).encode() + b"\n")
            answers.flush()
        if isinstance(request, dict) and request.get("method") == "tools/list":
            on_ready()


def _answer_all(tools: Mapping[str, Tool], request: object) -> Any:
    """One version of the protocol allows a list of requests."""
    if isinstance(request, list) and request:
        return [answer for each in request if (answer := _answer(tools, each))]
    return _answer(tools, request)


def _answer(tools: Mapping[str, Tool], request: object) -> Message | None:
    if not isinstance(request, dict):
        return _error(None, _INVALID_REQUEST, "A request is a JSON object.")
    if "id" not in request or "result" in request or "error" in request:  # a notification, or an answer
        return None
    id, method, parameters = request["id"], request.get("method"), request.get("params") or {}
    if not (isinstance(method, str) and isinstance(parameters, dict)):
        return _error(id, _INVALID_REQUEST, "A request has a method, and an object for its params.")
    result: Message
    if method == "initialize":
        asked = parameters.get("protocolVersion")
        result = {
            "protocolVersion": asked if asked in VERSIONS else VERSIONS[0],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "maintd", "version": __version__},
        }
    elif method == "ping":
        result = {}
    elif method == "tools/list":
        result = {"tools": [_described(name, tool) for name, tool in tools.items()]}
    elif method == "tools/call":
        name, arguments = parameters.get("name"), parameters.get("arguments") or {}
        if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
            return _error(id, _INVALID_PARAMETERS, f"The tools are {' and '.join(tools)}. Each takes an object.")
        result = _call(tools[name], arguments)
    else:
        return _error(id, _NO_SUCH_METHOD, "This server has only tools.")
    return {"jsonrpc": "2.0", "id": id, "result": result}


def _described(name: str, tool: Tool) -> Message:
    return {
        "name": name,
        "description": tool.description,
        "inputSchema": {"type": "object", "properties": tool.parameters, "required": list(tool.parameters)[:1]},
        "annotations": {"readOnlyHint": True, "openWorldHint": False},
    }


def _call(tool: Tool, arguments: Message) -> Message:
    try:
        text, failed = tool.call(arguments), False
    except MaintdError as error:
        text, failed = str(error), True
    except Exception as error:  # noqa: BLE001  (the server must outlive one failed call, and quote no row)
        crash = crash_fields(error)
        structlog.get_logger().error("mcp.crashed", **crash)
        text, failed = f"maintd met an unexpected {crash['error']}. Its owner should run `maintd doctor`.", True
    return {"content": [{"type": "text", "text": text}], "isError": failed}


def _error(id: object, code: int, message: str) -> Message:
    return {"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}}
