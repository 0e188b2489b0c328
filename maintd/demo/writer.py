"""The demo's application: a second process that stores 20 messages a second until its standard input closes."""

import select
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from maintd.demo.sample import ADD_MESSAGE
from maintd.sqlite.connection import open_reader, open_writer, rows, transaction
from maintd.sqlite.faults import SqliteError

INTERVAL_S = 0.05
PATIENCE_MS = 16_000
"""As long as Hermes waits for a lock."""


class Report(msgspec.Struct):
    writes: int = 0
    failed: int = 0
    missing: int = 0
    slowest_write_s: float = 0.0
    last_write_worked: bool = False


def write_until_told(path: Path) -> tuple[Report, dict[int, str]]:
    report, acknowledged = Report(), {}
    with closing(open_writer(path)) as db:
        db.set_busy_timeout(PATIENCE_MS)
        db.execute("INSERT OR IGNORE INTO sessions (id, source, started_at) VALUES ('live', 'cli', ?)", (time.time(),))
        print("ready", flush=True)
        told = False
        while not told:
            told = bool(select.select([sys.stdin], [], [], INTERVAL_S)[0])
            text, began = f"live message {time.time_ns()}", time.monotonic()
            try:
                with transaction(db, "BEGIN IMMEDIATE"):
                    db.execute(ADD_MESSAGE, ("live", "user", text, time.time()))
                    row = db.last_insert_rowid()
                acknowledged[row], report.last_write_worked = text, True
            except SqliteError:
                report.failed, report.last_write_worked = report.failed + 1, False
            report.writes += 1
            report.slowest_write_s = max(report.slowest_write_s, time.monotonic() - began)
    return report, acknowledged


@contextmanager
def writing(path: Path) -> Iterator[list[Report]]:
    """Run the writer for the block. Afterwards the list holds its report, checked against the file."""
    reports: list[Report] = []
    command = [sys.executable, "-m", __name__, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout
        process.stdout.readline()
        yield reports
        report, acknowledged = msgspec.json.decode(process.communicate()[0], type=tuple[Report, dict[int, str]])
    with closing(open_reader(path)) as db:
        stored = dict(rows(db, "SELECT id, content FROM messages WHERE session_id = 'live'"))
    report.missing = sum(stored.get(row) != text for row, text in acknowledged.items())
    reports.append(report)


if __name__ == "__main__":
    print(msgspec.json.encode(write_until_told(Path(sys.argv[1]))).decode())
