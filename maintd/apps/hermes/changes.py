"""Sessions that were added, removed or shortened between two states of a store."""

import math
import re
from collections import Counter
from collections.abc import Container, Mapping

from maintd.apps.hermes.placing import Placing, Turn, turns
from maintd.apps.hermes.rows import SessionRows
from maintd.apps.sessions import Session, SessionChanges
from maintd.sqlite.connection import Connection, among, listed, rows
from maintd.sqlite.schema import Schema, Shape, name_list

_BOOKKEEPING = re.compile(r"_count$|_tokens$|cost|^billing_|^pricing_|^last_|^ended_at$|^end_reason$")


def between(connection: Connection, before: str, after: str) -> SessionChanges:
    def only_in(one: str, other: str) -> dict[object, int]:
        same = f"SELECT 1 FROM {other}.messages AS twin WHERE (twin.id, twin.session_id) = (m.id, m.session_id)"
        query = f"SELECT session_id, count(*) FROM {one}.messages AS m WHERE NOT EXISTS ({same}) GROUP BY 1"
        return dict(rows(connection, query))

    def titles(database: str) -> dict[object, bytes]:
        # As bytes, since a title need not be valid text.
        title = "title" if "title" in Shape.of(connection, "sessions", database).columns else "NULL"
        query = f"SELECT id, CAST(ifnull({title}, '') AS BLOB) FROM {database}.sessions ORDER BY started_at"
        return dict(rows(connection, query))

    def listing(named: dict[object, bytes], ids: list[object], counts: dict[object, int]) -> list[Session]:
        return [Session(str(id), named[id].decode(errors="replace"), counts.get(id, 0)) for id in ids]

    old, new, gone = titles(before), titles(after), only_in(before, after)
    return SessionChanges(
        added=listing(new, [id for id in new if id not in old], only_in(after, before)),
        removed=listing(old, [id for id in old if id not in new], gone),
        shortened=listing(new, [id for id in new if id in old and id in gone], gone),
    )


def is_bookkeeping(table: str, column: str) -> bool:
    return bool(_BOOKKEEPING.search(column)) if table == "sessions" else table != "messages"


def tables(connection: Connection) -> list[str]:
    family = SessionRows(connection, Schema.read(connection))
    return [selection.table for selection in family.everything if selection not in family.undeclared]


def deleted(lost: Connection, live: str, left_at: Mapping[str, Mapping[int, int]]) -> dict[str, int]:
    missing = dict(rows(lost, "SELECT id, session_id FROM main.messages"))
    removed = {id for (id,) in rows(lost, "SELECT id FROM main.sessions")}
    ids = listed(removed.union(missing.values()))
    for table, key in (("sessions", "id"), ("messages", "session_id")):
        names = name_list(Shape.of(lost, table, live).columns)
        surviving = f"SELECT {names} FROM {live}.{table} WHERE {key} {among()}"
        lost.execute(f"INSERT OR IGNORE INTO main.{table} ({names}) {surviving}", (ids,))
    lost.execute("CREATE INDEX main.by_session ON messages (session_id)")
    found = {}
    for (session,) in rows(lost, "SELECT id FROM main.sessions ORDER BY started_at"):
        messages = turns(lost, session)
        # One that no point saw leave went after the last of them. One that is still there goes later yet.
        ends = {t.id: left_at["messages"].get(t.id, 2**62 if t.id in missing else math.inf) for t in messages}
        repeats = _repeats(messages, ends, missing)
        lost.execute(f"DELETE FROM main.messages WHERE id {among()}", (listed(repeats),))
        wanted, stored = [t for t in messages if t.id not in repeats], [t for t in messages if t.id not in missing]
        count = len(Placing(wanted, stored).missing)
        if count or session in removed:
            found[session] = count
    return found


def _repeats(messages: list[Turn], ends: dict[int, float], missing: Container[int]) -> set[int]:
    """To change a session, Hermes deletes all its messages and stores them again under new ids. These are the new.

    The old ones stay, because they show where those that were cut off belong.
    """
    generations: list[list[Turn]] = []
    lasts_until = -math.inf
    for turn in messages:
        if ends[turn.id] > lasts_until:  # it outlived all before it
            generations.append([])
            lasts_until = ends[turn.id]
        generations[-1].append(turn)
    repeats, known = set(), Counter[bytes]()
    for generation in generations:
        unmatched = known.copy()
        # Putting a message back can move those after it to new ids.
        moved = {(turn.digest, turn.time): turn.id for turn in generation if turn.id not in missing}
        for turn in generation:
            if turn.id in missing and moved.get((turn.digest, turn.time), 0) > turn.id:
                repeats.add(turn.id)
            elif unmatched[turn.digest] > 0:
                unmatched[turn.digest] -= 1
                repeats.add(turn.id)
            else:
                known[turn.digest] += 1
    return repeats
