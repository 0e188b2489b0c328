"""Damaged files that the application has moved out of the way, to start afresh with an empty store."""

import shlex
from pathlib import Path

from maintd import apps
from maintd.sqlite import raw
from maintd.sqlite.pages import has_sqlite_page
from maintd.visit import Visit


def find(visit: Visit) -> list[Path]:
    """Those that were written to after the newest backup, newest first."""
    path, backup = visit.target.path, visit.repository.newest_backup()
    patterns = apps.of_file(path, visit.record.schema).debris
    found = [
        file
        for file in path.parent.iterdir()
        if any(file.name.startswith(path.name) and file.match(f"*.{pattern}") for pattern in patterns)
        and file.is_file()
        and not file.name.endswith(raw.SIDECARS)
        and (backup is None or file.stat().st_ctime > backup.taken_at.timestamp())
    ]
    return sorted(filter(has_sqlite_page, found), key=lambda file: -file.stat().st_ctime)


def advice(visit: Visit) -> list[str]:
    """While history is missing, one of them probably has more of it than any backup."""
    files = find(visit) if visit.record.history_missing and not visit.private else []
    return [
        f"The application moved its old store to {file.name}, which is newer than the last backup. "
        f"`maintd restore {shlex.quote(str(file))}` salvages its rows."
        for file in files[:1]
    ]
