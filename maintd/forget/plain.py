"""A plain SQLite file without the text, and the proof that it lacks nothing else."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from maintd.base import files
from maintd.errors import MaintdError
from maintd.forget.task import EARLIER, Reading, Task
from maintd.health import continuity
from maintd.repository import opening
from maintd.search.rebuild import rebuild
from maintd.sqlite import fts, raw
from maintd.sqlite.connection import attached, open_frozen, open_scratch, quote, rows, value
from maintd.sqlite.schema import Schema

_SETTINGS = "CREATE TABLE '{}'(k PRIMARY KEY, v) WITHOUT ROWID"
"""As FTS5 writes it."""


def readings(plain: Path) -> Iterator[Reading]:
    with closing(open_frozen(plain)) as copy:
        yield copy, quote


def may_hold(task: Task, plain: Path) -> bool:
    """It has rows that must change, or something else in which the text of deleted rows stays."""
    with closing(open_frozen(plain)) as copy:
        has_index = bool(fts.describe(Schema.read(copy)))
        return has_index or bool(task.subject.count([(copy, quote)])) or task.subject.may_be_sampled(copy, quote)


@contextmanager
def _without_lone_settings(working: Path) -> Iterator[None]:
    """Of a search index that it leaves out, a copy may keep the settings. By them the index would count as lost."""
    with closing(open_scratch(working)) as copy:
        schema = Schema.read(copy)
        lone = [
            table
            for table in schema.tables
            if table.sql == _SETTINGS.format(table.name) and table.name.removesuffix("_config") not in schema
        ]
        kept = {table: rows(copy, f"SELECT k, v FROM {quote(table.name)}") for table in lone}
        for table in kept:
            copy.execute(f"DROP TABLE {quote(table.name)}")
    yield
    with closing(open_scratch(working)) as copy:
        for table, settings in kept.items():
            copy.execute(table.sql)
            copy.executemany(f"INSERT INTO {quote(table.name)} VALUES (?, ?)", settings)


def erase(task: Task, working: Path) -> None:
    """From the rows and search indexes of a work file. Its free space may still have the text."""
    with _without_lone_settings(working), task.visit.to_copy(working) as inner:
        continuity.forget_schema(inner)  # a copy may have been made without its search indexes
        layout = inner.layout()
        if layout.lost or any(index.left_alone for index in layout.indexes):
            raise MaintdError("It has a search index that maintd cannot build again.")
        with inner.db.writer() as writer:
            writer.execute("PRAGMA foreign_keys=OFF")  # an archive's tables lack the indexes that they would need
        task.subject.erase(inner)
        # Deleting a row only adds a note to an index, which repeats its words.
        if derived := [index for index in layout.indexes if index.derived]:
            rebuild(inner, layout, derived)
        for index in (index for index in layout.indexes if not index.derived):
            with inner.db.slice() as writer:
                index.prepare_merge(writer, wiping=True)
                writer.execute(f"INSERT INTO {quote(index.name)} ({quote(index.name)}) VALUES ('optimize')")


def without(task: Task, plain: Path) -> tuple[Path, dict[str, int]]:
    """A new, proven work file, and its rows by table. Each page is written afresh, so no deleted byte is left."""
    visit = task.visit
    working, clean = visit.scratch("erasing.db"), visit.scratch("erased.db")
    raw.copy(plain, working, visit.control)
    erase(task, working)
    raw.remove(clean)
    files.need_space(clean.parent, files.size_of(working), "the rewritten copy")
    files.create(clean).close()
    with closing(open_scratch(working)) as copy:
        copy.execute("VACUUM INTO ?", (str(clean),))  # which keeps every rowid
    raw.remove(working)
    return clean, prove(task, plain, clean)


def set_journal_mode(clean: Path, *, wal: bool) -> None:
    if wal:
        with closing(open_scratch(clean)) as copy:
            value(copy, "PRAGMA journal_mode=WAL")


def prove(task: Task, before: Path, after: Path, among: Iterable[Reading] = ()) -> dict[str, int]:
    """`after` is sound, lacks the text, and has all else of `before` as it was. Returns its rows by table."""
    findings, counts = opening.inspect(after, task.visit.control)
    if findings:
        raise _refusal(f"fails its check ({findings[0]})")
    with closing(open_frozen(before)) as old, closing(open_frozen(after)) as new, attached(new, before, EARLIER):
        new.set_progress_handler(task.visit.control.stop.is_set, 10_000)
        if set(Schema.read(old).definitions) != set(Schema.read(new).definitions):
            raise _refusal("has another schema")
        if flaw := task.subject.flaw(new, old, among):
            raise _refusal(flaw)
    return counts


def _refusal(reason: str) -> MaintdError:
    return MaintdError(f"Its replacement {reason}, so it was left as it was.")
