"""Putting back, beside the live application, what was deleted since a moment. It only adds, so it can be run again."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from graphlib import CycleError, TopologicalSorter

from maintd import apps
from maintd.apps import editing
from maintd.apps.layout import Layout
from maintd.base import units
from maintd.base.clock import now
from maintd.config import moments
from maintd.errors import Exit, UsageError
from maintd.health import pages, preflight
from maintd.health.diagnose import refuse_on
from maintd.model import Figures, JobResult, Status
from maintd.past.deleted import OLD_ROWID, Deleted, Search, key_of, same
from maintd.repository import sources
from maintd.restore.adding import adding, refuse_if_too_large
from maintd.restore.asking import confirm
from maintd.rows.retention import EditContext
from maintd.sqlite import raw
from maintd.sqlite.connection import Connection, attached, open_frozen, quote, rows
from maintd.sqlite.constraints import all_or_nothing, without_checks
from maintd.sqlite.relations import references
from maintd.sqlite.schema import Shape, is_virtual, module_of, name_list
from maintd.visit import Visit

_LOST = "lost"
_SESSIONS_NAMED = 10
_LARGEST_RING = 100
"""Rows that refer to each other must return in one transaction."""

_Row = tuple[str, tuple[object, ...]]


def undelete(visit: Visit, since: str, tables: Sequence[str], session: str | None, *, yes: bool) -> JobResult:
    moment = moments.parse(since, now())
    refuse_on(preflight.look(visit))
    layout = pages.surveyed(visit)
    context = editing.of(visit.target, visit.record, layout)
    family, others, notes = _choose(visit, layout, context, tables, session)
    first = sources.point_at(visit, moment)
    found = Search(visit, layout, [*family, *others]).since(first)
    if session is not None:
        session = session if _is_there(visit, layout, session) else _meant(layout, found, session.strip())
        found.sessions = {id: count for id, count in found.sessions.items() if id == session}
    planned = Counter({table: count for table, count in found.rows.items() if table in others})
    notes += _left_alone(found)
    figures: Figures = {"since": first.time.isoformat(), "pruned": dict(+found.pruned), "reused": dict(+found.reused)}

    def result(opening: str, put_back: Counter[str]) -> JobResult:
        counts = {"rows": dict(put_back), "sessions": found.sessions}
        done = JobResult(summary=" ".join([opening, *notes]), figures=figures | counts)
        if found.damage:
            done.status, done.exit_code = Status.FAILED, Exit.FAILED
        elif not (put_back or found.sessions):
            done.status = Status.SKIPPED
        return done

    ago = f"deleted since {moments.written(first.time)}"
    if not (planned or found.sessions):
        if session is not None and not (found.damage or found.pruned.total() or _is_there(visit, layout, session)):
            raise UsageError(f"No session {session} was {ago}.", "`maintd diff TIME` names those that are gone.")
        return result(f"Nothing that was {ago} can be put back." if notes else f"Nothing was {ago}.", planned)
    plan = f"{_counted(planned, found.sessions)}, {ago}."
    confirm(visit, " ".join([f"This puts back {plan}", *notes]), yes)
    if visit.dry_run:
        return result(f"Would put back {plan}", planned)

    with adding(visit, layout, [*planned, *(layout.app.counted if found.sessions else ())], found.sessions):
        notes += _put_sessions_back(visit, layout, context, found)
        added = _Rows(visit, context, found, list(planned)).put_back()
    if refused := planned - added:
        notes.append(
            f"Left out, as their parents are gone or later rows have their unique values: {_counted(refused)}."
        )
        figures["refused"] = dict(refused)
    return result(f"Put back {_counted(added, found.sessions) or 'nothing'}, {ago}.", added)


def _choose(
    visit: Visit, layout: Layout, context: EditContext, named: Sequence[str], session: str | None
) -> tuple[list[str], list[str], list[str]]:
    """The tables that come back session by session, those that come back row by row, and why others do not."""
    shadows = {shadow for index in layout.indexes for shadow in index.shadows}
    with visit.db.read() as reader:
        shadows |= {row[1] for row in rows(reader, "PRAGMA main.table_list") if row[2] == "shadow"}
        known = apps.sessions_of(layout.stored)
        family = known.tables(reader) if known else []
    plain = {table.name.lower(): table.name for table in layout.stored.tables if table.name not in shadows}
    for name in named:
        if name.lower() not in plain:
            raise UsageError(f"{visit.target.path} has no ordinary table {name}.", "`maintd diff TIME` names them.")
    if session is not None and not known:
        raise UsageError(f"{visit.target.path} is not a Hermes store, so it has no sessions.", "Use --table.")
    if named:
        wanted = list(dict.fromkeys(plain[name.lower()] for name in named))
    else:  # an application's locks, leases and routes would describe a moment that is over
        wanted = family or [name for name in plain.values() if not _is_opaque(layout, name)]
    notes = [f"Left out {table}: {reason}." for table in wanted if (reason := context.refusal(table))]
    others = [table for table in wanted if table not in family and not context.refusal(table)]
    return family if session is not None or set(family).intersection(wanted) else [], others, notes


def _is_opaque(layout: Layout, table: str) -> bool:
    """Whether it may belong to a virtual table whose module we lack, and so cannot be asked."""
    modules = ((d.name, module_of(d)) for d in layout.stored.definitions if is_virtual(d))
    return any(
        table.startswith(f"{name}_") and not (module or "").startswith(("fts", "rtree")) for name, module in modules
    )


def _meant(layout: Layout, found: Deleted, text: str) -> str:
    """The id of the deleted session that has this for its id or title, or for the start of its id."""
    assert layout.app.sessions
    with closing(open_frozen(found.file)) as lost:
        titles = layout.app.sessions.titles(lost)
    if text in found.sessions or not text:
        return text
    ids = [id for id in found.sessions if id.startswith(text) or titles.get(id, "").casefold() == text.casefold()]
    if len(ids) > 1:
        raise UsageError(f"Several deleted sessions match: {', '.join(ids[:_SESSIONS_NAMED])}.", "Give the whole id.")
    return ids[0] if ids else text


def _is_there(visit: Visit, layout: Layout, session: str) -> bool:
    with visit.db.read() as reader:
        return bool(layout.app.sessions and layout.app.sessions.holds(reader, session))


def _left_alone(found: Deleted) -> list[str]:
    notes = found.notes + [f"Some points could not be read: {damage}" for damage in found.damage]
    if +found.reused:
        notes.append(f"Left out, as later rows have taken their keys or their parents': {_counted(+found.reused)}.")
    if +found.pruned:
        notes.append(f"Left alone, as maintd pruned or archived them: {_counted(+found.pruned)}.")
    return notes


def _counted(counts: Counter[str], sessions: dict[str, int] | None = None) -> str:
    parts = [f"{units.count(count, 'row')} of {table}" for table, count in counts.items()]
    if sessions:
        ids = ", ".join(list(sessions)[:_SESSIONS_NAMED]) + (" and more" if len(sessions) > _SESSIONS_NAMED else "")
        messages = units.count(sum(sessions.values()), "message")
        parts.insert(0, f"{messages} in {units.count(len(sessions), 'session')} ({ids})")
    return ", ".join(parts)


def _put_sessions_back(visit: Visit, layout: Layout, context: EditContext, found: Deleted) -> list[str]:
    gathered, notes = visit.scratch("session.db"), []
    visit.control.step("putting sessions back", sum(found.sessions.values()))
    for session in found.sessions:
        assert layout.app.sessions
        raw.remove(gathered)
        layout.app.sessions.gather(gathered, found.file, session)
        work = layout.app.sessions.reinstatement(visit.db, context, gathered, session)
        work.plan()
        refuse_if_too_large(visit, session, work.outcome)
        work.carry_out()
        found.sessions[session] = work.outcome.messages
        notes += [f"{session}: {note}" for note in work.outcome.notes]
    return notes[:_SESSIONS_NAMED]


class _Rows:
    """Each row goes in by itself, with the application's triggers and foreign keys, or not at all."""

    def __init__(self, visit: Visit, context: EditContext, found: Deleted, tables: list[str]) -> None:
        self._visit = visit
        self._context = context
        self._file = found.file
        self._added = Counter[str]()
        self._statements: dict[str, str] = {}
        self._waiting: list[_Row] = []
        with visit.db.read() as reader, closing(open_frozen(found.file)) as lost:
            for table in _parents_first(reader, context, tables):
                address = Shape.of(lost, table).key
                self._statements[table] = _insertion(table, Shape.of(reader, table), address)
                self._waiting += [
                    (table, key) for key in rows(lost, f"SELECT {name_list(address)} FROM {quote(table)}")
                ]

    def put_back(self) -> Counter[str]:
        if self._waiting:
            self._visit.control.step("putting rows back", len(self._waiting))
            with self._visit.db.writer() as writer, attached(writer, self._file, _LOST), without_checks(writer):
                self._visit.db.drain(self._steps, expecting=self._context.schema)
        return +self._added

    def _steps(self, writer: Connection) -> Iterator[None]:
        waiting, before = self._waiting, None
        while len(waiting) != before:
            before, refused = len(waiting), []
            for row in waiting:
                if not self._add(writer, [row]):
                    refused.append(row)
                yield
            waiting = refused[::-1]  # a chain within one table may run either way
        if 1 < len(waiting) <= _LARGEST_RING:
            self._add(writer, waiting)

    def _add(self, writer: Connection, group: list[_Row]) -> bool:
        added = Counter[str]()
        with all_or_nothing(writer) as attempt:
            for table, key in group:
                added[table] += self._context.editor.insert(writer, table, self._statements[table], *key)
        if attempt.stands:
            self._added += added
            self._visit.control.advance(len(group))
        return attempt.stands


def _insertion(table: str, shape: Shape, address: list[str]) -> str:
    """SQL that adds one row, under its old rowid if that is free. The table's own ON CONFLICT REPLACE is overruled."""
    names, values, live = (
        list(shape.everything),
        [f"old.{quote(name)}" for name in shape.everything],
        f"main.{quote(table)}",
    )
    if shape.hidden_rowid and shape.primary_key:
        taken = f"SELECT 1 FROM {live} AS new WHERE new.{quote(shape.key[0])} = old.{OLD_ROWID}"
        values[0] = f"iif(EXISTS ({taken}), NULL, old.{OLD_ROWID})"
    chosen = " AND ".join(f"old.{quote(name)} = ?" for name in address)
    absent = f"NOT EXISTS (SELECT 1 FROM {live} AS new WHERE {same(key_of(shape), 'new', 'old')})"
    source = f"SELECT {', '.join(values)} FROM {_LOST}.{quote(table)} AS old WHERE {chosen} AND {absent}"
    return f"INSERT INTO {live} ({name_list(names)}) {source} ON CONFLICT DO NOTHING"


def _parents_first(reader: Connection, context: EditContext, tables: list[str]) -> list[str]:
    keys = [key for key in references(reader, context.schema) if key.parent in tables and key.parent != key.child]
    try:
        return list(
            TopologicalSorter({t: [key.parent for key in keys if key.child == t] for t in tables}).static_order()
        )
    except CycleError:
        return tables
