"""Turning the deleted rows of an application's sessions into a file for each session."""

from contextlib import closing
from itertools import groupby

from maintd import copying
from maintd.past.changed import LIVE
from maintd.past.scope import Scope
from maintd.rows.wanted import BORN, ID, KEY, ROWID, SEEN, WANTED, Change, Reason, Ref
from maintd.sqlite import raw, skeleton
from maintd.sqlite.connection import attached, column, quote, transaction, value
from maintd.sqlite.relations import references
from maintd.sqlite.schema import name_list


def session_of(scope: Scope, ref: Ref) -> str | None:
    name = dict(scope.sessions.id_columns).get(ref[0]) if scope.sessions else None
    if name is None:
        return None
    query = f"SELECT {quote(name)} FROM main.{scope.wanted.tables[ref[0]].in_file} WHERE {ID} = ?"
    return str(value(scope.wanted.connection, query, ref[1]))


def gather(scope: Scope, changes: list[Change]) -> None:
    """Fills `sessions` of the plan, and the file that has each of them whole."""
    assert scope.sessions
    visit, wanted = scope.visit, scope.wanted
    wanted.sessions_file = visit.scratch("sessions.db")
    raw.remove(wanted.sessions_file)
    left_at = {name: _left_at(scope, name) for name in dict(scope.sessions.id_columns)}
    with visit.db.read() as reader:
        lost = copying.start_like(reader, wanted.sessions_file)
        skeleton.create(lost, reader, scope.context.schema, references(reader, scope.context.schema))
    with closing(lost), attached(lost, wanted.path, WANTED), attached(lost, visit.db.path, LIVE, frozen=False):
        with transaction(lost):
            for change in sorted(changes, key=lambda change: -change.seen_s):
                table = wanted.tables[change.table]
                names = name_list(table.shape.columns)
                source = f"SELECT {names} FROM {WANTED}.{table.in_file} WHERE {ID} = ?"
                lost.execute(f"INSERT OR IGNORE INTO main.{quote(table.name)} ({names}) {source}", (change.id,))
                if not lost.changes():
                    wanted.leave_out(change.ref, Reason.REUSED)
        with visit.db.long_read(lost, "looking for deleted sessions"):
            wanted.sessions = scope.sessions.deleted(lost, LIVE, left_at)
        key = dict(scope.sessions.id_columns)[scope.sessions.table]
        there = set(map(str, column(lost, f"SELECT {quote(key)} FROM main.{quote(scope.sessions.table)}")))
    for change in changes:
        if (session := session_of(scope, change.ref)) is not None and session not in there:
            wanted.leave_out(change.ref, Reason.ORPHANED)
    if scope.request.where is not None:
        matched = {session_of(scope, change.ref) for change in changes if scope.is_narrowed(change.table)}
        wanted.sessions = {id: count for id, count in wanted.sessions.items() if id in matched}


def _left_at(scope: Scope, name: str) -> dict[int, int]:
    """By rowid, the state after which each row was last seen to go, also if it has come back."""
    found, table = {}, scope.wanted.tables[name]
    query = f"SELECT {KEY}, {ROWID}, {BORN}, {SEEN} FROM main.{table.in_file} ORDER BY 1, 3"
    for _, versions in groupby(scope.wanted.connection.execute(query), key=lambda row: row[0]):
        last = None
        for _, rowid, born, seen in versions:
            if last is not None and scope.states.any_between(last, born):
                found[rowid] = last
            last = max(seen, last or 0)
        if last is not None and scope.states.any_between(last, scope.states.now):
            found[rowid] = last
    if scope.request.into_the_past:  # those that the later state lacks went before it
        unseen = f"SELECT {ROWID} FROM {table.rows_in(LIVE)} EXCEPT SELECT {ROWID} FROM main.{table.in_file}"
        found |= dict.fromkeys(column(scope.wanted.connection, unseen), -1)
    return found
