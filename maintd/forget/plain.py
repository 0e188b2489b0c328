"""A plain SQLite file without the conversation, and the proof that it lacks nothing else."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from maintd.apps import editing
from maintd.apps.layout import Layout
from maintd.base import files
from maintd.errors import MaintdError
from maintd.forget.task import Task
from maintd.repository import verify
from maintd.rows.erasure import Erasure
from maintd.search.rebuild import rebuild
from maintd.sqlite import fts, raw
from maintd.sqlite.connection import Connection, among, attached, listed, open_frozen, open_scratch, quote, value
from maintd.sqlite.relations import differences
from maintd.sqlite.schema import Schema, Shape

_BEFORE = "earlier"


def may_hold(task: Task, plain: Path) -> bool:
    """It has rows that go, or a search index, where the words of deleted rows stay."""
    with closing(open_frozen(plain)) as copy:
        doomed = task.erasure()
        doomed.read(copy)
        return bool(doomed.count(copy) or fts.describe(Schema.read(copy)))


def without(task: Task, plain: Path) -> tuple[Path, dict[str, int]]:
    """A new, proven work file, and its rows by table. Each page is written afresh, so no deleted byte is left."""
    visit = task.visit
    working, clean = visit.scratch("erasing.db"), visit.scratch("erased.db")
    raw.copy(plain, working, visit.control)
    with visit.to_copy(working) as inner:
        doomed = task.erasure()
        with inner.db.read() as reader:
            layout = Layout(reader, [])
            doomed.read(reader)
        if not layout.app.sessions:
            raise MaintdError("It is not a store of this application's.")
        if layout.lost or any(index.left_alone or not index.derived for index in layout.indexes):
            raise MaintdError("It has a search index that maintd cannot build again.")
        context = editing.of(inner.target, inner.record, layout)
        with inner.db.writer() as writer:
            writer.execute("PRAGMA foreign_keys=OFF")  # an archive's tables lack the indexes that they would need
            inner.db.drain(lambda writer: task.application.erase(writer, context, doomed))
        if layout.indexes:  # deleting a row only adds a note to an index, which repeats its words
            rebuild(inner, layout, layout.indexes)
    raw.remove(clean)
    files.need_space(clean.parent, files.size_of(working), "the rewritten copy")
    files.create(clean).close()
    with closing(open_scratch(working)) as copy:
        copy.execute("VACUUM INTO ?", (str(clean),))  # which keeps every rowid
    raw.remove(working)
    return clean, prove(task, plain, clean, task.erasure())


def prove(task: Task, before: Path, after: Path, doomed: Erasure) -> dict[str, int]:
    """`after` is sound, has none of the rows that go, and has every other row of `before` as it was."""
    findings, counts = verify.inspect(after, task.visit.control)
    if findings:
        raise _refusal(f"fails its check ({findings[0]})")
    with closing(open_frozen(before)) as old:
        doomed.read(old)
    with closing(open_frozen(after)) as new, attached(new, before, _BEFORE):
        new.set_progress_handler(task.visit.control.stop.is_set, 10_000)
        schema = Schema.read(new, _BEFORE)
        if set(schema.definitions) != set(Schema.read(new).definitions):
            raise _refusal("has another schema")
        if doomed.count(new):
            raise _refusal("still has rows of it")
        derived = {shadow for index in fts.describe(schema) for shadow in index.shadows}
        for table in schema.tables:
            if table.name not in derived and _lacks_rows(new, table.name, doomed):
                raise _refusal(f"lacks other rows of {table.name}")
    return counts


def _lacks_rows(new: Connection, table: str, doomed: Erasure) -> bool:
    shape, stays = Shape.of(new, table), f"NOT ifnull({doomed.where(table)}, 0)"
    links = [field.column for field in doomed.ties.unlinked if field.table == table]
    rest = replace(shape, columns=[name for name in shape.columns if name not in links])
    if value(new, f"{differences(table, rest, 'main', _BEFORE, stays, removed=False)} LIMIT 1", doomed.parameter):
        return True
    for link in links:
        others = f"{stays} AND NOT ifnull({quote(link)} {among('?2')}, 0)"
        query = differences(table, replace(shape, columns=[link]), "main", _BEFORE, others, removed=False)
        if value(new, f"{query} LIMIT 1", doomed.parameter, listed(doomed.sessions)):
            return True
    return False


def _refusal(reason: str) -> MaintdError:
    return MaintdError(f"Its replacement {reason}, so it was left as it was.")
