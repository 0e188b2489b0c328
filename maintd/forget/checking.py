"""The last steps: maintd's own records, other processes' work files, and a search of the bytes of all that is left."""

import json
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from maintd import scratch
from maintd.base import files
from maintd.config.discovery.other_files import rules_for
from maintd.errors import DeferredError, MaintdError
from maintd.forget import kinds, search
from maintd.forget.replacing import Needles
from maintd.forget.task import Reading, Task
from maintd.points.facts import MASTER
from maintd.points.log import PointLog
from maintd.report import history
from maintd.repository.copy import KINDS, Copy
from maintd.sqlite import raw
from maintd.sqlite.connection import open_writer, quote, rows, transaction
from maintd.sqlite.schema import Schema
from maintd.state import Record

DATABASE = "the database"
_PATIENCE_S = 10.0
_QUOTING_COMMANDS = ("restore", "undelete")
"""When they failed, a release recorded the title that was typed, which need not be the right one."""


def erase_from_records(task: Task) -> None:
    visit = task.visit
    record = msgspec.to_builtins(visit.record)
    if (clean := _masked(task, record)) != record:
        visit.record = msgspec.convert(clean | {"schema": record["schema"]}, Record)
        visit.save()
    file = history.file_in(visit.target.state_home)
    with task.trying(str(file)), history.locked(file.parent):
        file.with_name(f"{file.name}.damaged").unlink(missing_ok=True)
        if files.size_of(file):
            _erase_from_history(task, file)


def _masked(task: Task, document: Any) -> Any:
    if isinstance(document, dict):
        return {key: _masked(task, part) for key, part in document.items()}
    if isinstance(document, list | tuple):
        return type(document)(_masked(task, part) for part in document)
    return task.masked(document) if isinstance(document, str) else document


def _erase_from_history(task: Task, file: Path) -> None:
    with closing(open_writer(file)) as connection:
        with transaction(connection):
            for table, column in (("runs", "run"), ("standings", "standing")):
                for rowid, text in rows(connection, f"SELECT rowid, {column} FROM {table}"):
                    document = json.loads(text)
                    clean = _masked(task, document)
                    _drop_what_was_typed(clean)
                    if clean != document:
                        update = f"UPDATE {table} SET {column} = ? WHERE rowid = ?"
                        connection.execute(update, (json.dumps(clean, ensure_ascii=False), rowid))
        connection.execute("VACUUM")


def _drop_what_was_typed(document: Any) -> None:
    if isinstance(document, dict):
        if document.get("job") in _QUOTING_COMMANDS and document.get("exit_code") == 2 and "summary" in document:
            document["summary"] = "It was refused."
        document = list(document.values())
    for part in document if isinstance(document, list) else ():
        _drop_what_was_typed(part)


def clear_work_folders(task: Task) -> None:
    """Another process may have unpacked a copy before it was rewritten. One that begins later cannot."""
    target, deadline = task.visit.target, time.monotonic() + _PATIENCE_S
    task.visit.close()
    living = set(scratch.clear_dead(target, everywhere=True))
    while (in_use := sorted(filter(_has_files, living))) and time.monotonic() < deadline:
        task.visit.control.sleep(0.2)
        living &= set(scratch.clear_dead(target, everywhere=True))
    for folder in in_use:
        task.leave(str(folder), DeferredError("Another maintd has work files there.", "Let it finish."))
    task.visit.reopen()


def _has_files(folder: Path) -> bool:
    with suppress(FileNotFoundError):
        return any(file.is_file() and files.size_of(file) for file in folder.rglob("*"))
    return False


class Search:
    """An off-site copy needs none: it has been compared with one of these, or was searched when it was fetched."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._needles = set(task.subject.needles)
        self.repeating: set[str] = set()
        """The tables in which rows that stay have some of the same text."""
        self.holding: set[Path] = set()
        """The copies that were rewritten as far as they can be, and still fail."""

    def database(self, *, is_scrubbed: bool) -> None:
        task, visit = self._task, self._task.visit
        with task.trying("the rows"), visit.db.read() as reader, visit.db.long_read(reader, "looking for the text"):
            if task.subject.count([(reader, quote)]):
                raise MaintdError("The application has stored it again.", "End the conversation there first.")
        with task.trying(DATABASE):
            if found := search.in_database(task, visit.target.path, self._needles):
                with visit.db.read() as reader, visit.db.long_read(reader, "looking for the text"):
                    self._judge(found, [(reader, quote)], in_rows_only=not is_scrubbed or "the rows" in task.left)

    def copies(self) -> None:
        for copy in self._task.repository.local():
            if str(copy.file) not in self._task.left:
                self.copy(copy)

    def copy(self, copy: Copy) -> None:
        with self._task.trying(str(copy.file)), suppress(FileNotFoundError):
            self.require_clean(copy)
        if str(copy.file) in self._task.left:
            self.holding.add(copy.file)

    def require_clean(self, copy: Copy) -> None:
        task, in_files = self._task, kinds.in_files(self._task, copy, self._needles)
        if only_saved := [name for name, found in in_files.items() if not self._is_still_in(name, found)]:
            remedy = "`maintd forget --text` erases a passage from the saved files too."
            raise MaintdError(f"Some of the text is in its copy of {', '.join(only_saved)}.", remedy)
        if found := search.under(task, copy.file, self._needles.difference(*in_files.values())):
            self._judge(found, kinds.of(copy).readings(task, copy))

    def _is_still_in(self, name: str, found: set[bytes]) -> bool:
        """A file in which the application keeps some of a conversation's words, as in its memory, is its own."""
        task = self._task
        file = rules_for(task.visit.target, task.visit.record.schema).folder / name
        if found.isdisjoint(task.subject.proofs) and search.under(task, file, found) == found:
            task.not_ours.append(f"{file} with its saved copies")
            return True
        return False

    def the_rest(self) -> None:
        """Whatever else lies in a repository, and in the state folder."""
        task, target, repository = self._task, self._task.visit.target, self._task.repository
        copies = {copy.file for copy in repository.local()}
        folders = [repository.folder, *(one.folder for one in repository.earlier if one.only is None)]
        places = {folder / form.folder for folder in folders for form in KINDS.values()}
        for folder in folders:
            if (folder / KINDS["points"].folder).is_dir():
                log = PointLog(folder / KINDS["points"].folder, target.path)
                with task.trying(str(log.folder)), log.locked(task.visit.control):
                    log.clear_partials()
        others = {entry for place in places for entry in place.glob("*")} - places - copies
        others |= {target.state_dir / "record.json", *filter(Path.is_file, target.state_home.glob("*"))}
        for path in sorted(others):
            is_record = path.suffix in (".json", ".jsonl") or path.name == "sent" or path.parent == target.state_home
            needles = [text.encode(errors="replace") for text in task.subject.private] if is_record else self._needles
            with task.trying(str(path)):
                if search.under(task, path, needles):
                    raise MaintdError("A search of its bytes finds the text.", kinds.DELETE_IT)

    def _judge(self, found: set[bytes], readings: Iterable[Reading], *, in_rows_only: bool = False) -> None:
        """Raises unless all that was found is the text of rows that have to stay."""
        subject, quoting = self._task.subject, set()
        for copy, scan in readings:
            definitions = "".join(definition.sql for definition in Schema.read(copy).definitions).encode()
            for needle in sorted(found):
                tables = {*Needles([needle]).columns_in(copy, scan), *([MASTER] if needle in definitions else [])}
                if repeating := {table for table in tables if subject.is_repeated(table, copy)}:
                    self.repeating |= repeating
                    self._needles.discard(needle)
                else:
                    quoting |= tables
        if quoting and "the rows" not in self._task.left:
            raise MaintdError(f"Its text is still in {', '.join(sorted(quoting))}, which maintd may not change.")
        if found & self._needles and not in_rows_only:
            raise MaintdError("A search of its bytes still finds the text.")


def sync_removals(task: Task) -> None:
    """Or a power cut could bring back the text with a work file, an old copy, a journal, or a file's old length."""
    target, repository = task.visit.target, task.repository
    task.visit.close()
    raw.sync(target.path)
    folders = [repository.folder, *(one.folder for one in repository.earlier)]
    stored = [folder / form.folder for folder in folders for form in KINDS.values()]
    around = (target.path.parent, target.state_dir, target.state_home, repository.folder.parent)
    for path in (raw.sidecar(target.path, "-wal"), *around, *stored):
        with suppress(FileNotFoundError):
            files.sync(path)  # SQLite keeps no lock on the WAL itself
