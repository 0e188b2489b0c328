"""The saved copies of the application's other files: lists, packs, and what a restore has replaced."""

from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from maintd.forget import plain, search
from maintd.forget.task import Reading, Task
from maintd.repository import bundle
from maintd.sqlite import raw
from maintd.sqlite.connection import open_frozen, quote
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.schema import Schema


def readings(task: Task, packed: Path) -> Iterator[Reading]:
    """Those of the databases among the files that could have rows of it."""
    for _, file, is_database in bundle.each_file(packed, task.visit.scratch("saved")):
        if is_database and _concerns(task, file):
            yield from plain.readings(file)


def found(task: Task, packed: Path, needles: Collection[bytes]) -> dict[str, set[bytes]]:
    """By the name of each file that has any."""
    holding: dict[str, set[bytes]] = {}
    for name, file, _ in bundle.each_file(packed, task.visit.scratch("saved")) if needles else ():
        if its_needles := search.under(task, file, needles):
            holding.setdefault(name, set()).update(its_needles)
    return holding


def without(task: Task, packed: Path) -> Path | None:
    """Changes that work file, and returns the one to keep. None if it needed no change."""
    changed = bundle.rewrite(packed, task.visit.scratch("saved"), partial(_change, task))
    changed |= bundle.drop_names(packed, task.subject.owns_file)
    if _concerns(task, packed) and plain.may_hold(task, packed):  # in a file's name
        return plain.without(task, packed)[0]
    return packed if changed else None


def _concerns(task: Task, file: Path) -> bool:
    """A damaged database was saved as it was, and counts as any other file."""
    with catching_damage(), closing(open_frozen(file)) as copy:
        return task.subject.may_be_in(Schema.read(copy))
    return False


def _change(task: Task, name: str, file: Path, is_database: bool) -> bool:
    subject = task.subject
    if subject.owns_file(name):
        file.unlink()
        return True
    if not (is_database and _concerns(task, file)):
        return subject.erase_in_file(file)
    with closing(open_frozen(file)) as copy:
        has_rows = subject.count([(copy, quote)])
    if not (has_rows or search.under(task, file, subject.hints)):
        return False
    clean, _ = plain.without(task, file)
    plain.set_journal_mode(clean, wal=raw.Header.of(file).wal)
    clean.replace(file)
    return True
