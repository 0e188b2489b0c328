"""Logs on standard error: one JSON object a line, or short sentences for a person at a terminal."""

import json
import logging
import os
import re
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import structlog
from structlog.typing import EventDict

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_writing = threading.Lock()


def printable(text: str) -> str:
    """One line that cannot steer a terminal. Any message may quote a user's text, which must not start a line."""
    return without_controls(text).replace("\n", "\N{SYMBOL FOR LINE FEED}")


def without_controls(text: str) -> str:
    """Line breaks stay, and so does the length."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text.replace("\t", " "))


def crash_fields(error: BaseException) -> dict[str, Any]:
    """What went wrong and where, without the exception's message, which may quote a row."""
    frames = traceback.extract_tb(error.__traceback__)[-8:]
    fields: dict[str, Any] = {
        "error": type(error).__name__,
        "where": [f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}" for frame in frames],
    }
    if os.environ.get("MAINTD_DEBUG"):
        fields["traceback"] = "".join(traceback.format_exception(error))
    return fields


def _without_traceback(_logger: object, _level: str, line: EventDict) -> EventDict:
    given = line.pop("exc_info", None)
    error = given[1] if isinstance(given, tuple) else given if isinstance(given, BaseException) else sys.exception()
    return {**crash_fields(error), **line} if given and error else line


def _as_json(_logger: object, _level: str, line: EventDict) -> str:
    first = {name: line.pop(name) for name in ("timestamp", "level", "event")}
    return json.dumps(first | dict(line), default=str)


def _for_people(_logger: object, _level: str, line: EventDict) -> str:
    # The command prints the run's result itself.
    if line["event"] in ("job.finished", "run.finished", "health.changed"):
        raise structlog.DropEvent
    rest = {name: value for name, value in line.items() if name not in ("timestamp", "level", "event", "run_id")}
    said = rest.get("message") or " ".join([line["event"], *(f"{name}={value}" for name, value in rest.items())])
    return printable(f"{line['level']}: {said}")


class _Stderr:
    """Looks the stream up for each line, because a progress bar replaces it. A closed one stops no work."""

    def msg(self, line: str) -> None:
        with _writing, suppress(OSError, ValueError):
            sys.stderr.write(line + "\n")
            sys.stderr.flush()

    debug = info = warning = error = critical = exception = msg


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning(
            "library.warning", library=record.name, message=record.getMessage().strip(), exc_info=record.exc_info
        )


def _log_crash(error: BaseException | None) -> None:
    structlog.get_logger().error("thread.crashed", exc_info=error)


def setup(*, as_json: bool | None = None) -> None:
    """JSON unless standard error is a terminal, where only warnings and errors are shown."""
    as_json = not sys.stderr.isatty() if as_json is None else as_json
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", utc=True),
            _without_traceback,
            _as_json if as_json else _for_people,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO if as_json else logging.WARNING),
        logger_factory=lambda *_: _Stderr(),
    )
    logging.basicConfig(handlers=[_LibraryHandler()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    threading.excepthook = lambda failure: _log_crash(failure.exc_value)
    sys.unraisablehook = lambda failure: _log_crash(failure.exc_value)
