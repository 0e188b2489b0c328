"""Which sessions may go. The same rules plan the prune and check each session again under the write lock."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from maintd.apps.hermes.recovery import PLACEHOLDER_SOURCE
from maintd.rows.retention import EditContext
from maintd.sqlite.connection import Connection, among, column, listed, quote, rows
from maintd.sqlite.relations import references
from maintd.sqlite.schema import Shape

RECENT = "recent"
LAST_PLAUSIBLE_S = 4.2e9
MARKERS = ("_branched_from", "_delegate_from", "_reset_from")
_MARKED = ", ".join(f"json_extract(s.model_config, '$.{marker}')" for marker in MARKERS)
MAY_CONTINUE = (
    f"s.source != 'tool' AND NOT ifnull(iif(json_valid(s.model_config), s.parent_session_id IN ({_MARKED}), 0), 0)"
)
LEDGER = {"session_admissions": "target_session_id", "worker_executions": "session_id"}
ROUTED = "iif(json_valid(entry_json), json_extract(entry_json, '$.session_id'), NULL)"


@dataclass(frozen=True)
class Session:
    id: str
    parent: str | None
    compressed: bool
    may_continue: bool
    """It is a continuation, if its parent ended by compression."""
    verdict: str | None
    """Why it stays, judged alone. None if it may go."""
    orphaned: bool = False
    """Only its messages are left."""


class Rules:
    def __init__(
        self,
        connection: Connection,
        context: EditContext,
        routed_by_file: Collection[str],
        *,
        restores_count: bool = True,
    ) -> None:
        """`restores_count` takes a restore by maintd for activity, which Hermes does not."""
        self._restored = context.record.restored_sessions if restores_count else {}
        self._context = context
        self._routed_by_file = routed_by_file
        schema, present = context.schema, Shape.of(connection, "sessions").columns

        def optional(name: str) -> str:
            return f"s.{name}" if name in present else "NULL"

        def exists(table: str, condition: str) -> str:
            return f"EXISTS (SELECT 1 FROM {quote(table)} WHERE {condition})" if table in schema else "0"

        blockers = {
            reference.child: reference.child_columns[0]
            for reference in references(connection, schema)
            if reference.parent == "sessions"
            and reference.child not in ("sessions", "messages")
            and reference.on_delete in ("RESTRICT", "NO ACTION")
        }
        reasons = {
            "pinned": optional("pinned"),
            "leased": exists("session_turn_leases", "conversation_id = s.id AND expires_at > ?1"),
            # What Hermes has hidden for being idle is nobody's wish to keep it.
            "archived": f"{optional('archived')} AND NOT ifnull({optional('auto_archived')}, 0)",
            "locked": exists("compression_locks", "session_id = s.id AND expires_at > ?1"),
            "runtime_ledger": " OR ".join(exists(table, f"{key} = s.id") for table, key in LEDGER.items()),
            "referenced": " OR ".join(
                [exists(table, f"{quote(key)} = s.id") for table, key in blockers.items()] or "0"
            ),
        }
        self._query = f"""
            SELECT s.id, s.parent_session_id, s.source, s.end_reason, {MAY_CONTINUE},
                   CASE {" ".join(f"WHEN {test} THEN '{reason}'" for reason, test in reasons.items())} END,
                   s.ended_at IS NULL AND {exists("gateway_routing", f"{ROUTED} = s.id")},
                   s.started_at, s.ended_at, {optional("last_activity_at")},
                   (SELECT min(timestamp) FROM messages WHERE session_id = s.id),
                   (SELECT max(timestamp) FROM messages WHERE session_id = s.id)
            FROM sessions AS s WHERE typeof(s.id) = 'text' AND ?1 NOT NULL"""
        self._chains: set[str] = set()

    def load(self, connection: Connection, ids: Iterable[str] | None = None) -> dict[str, Session]:
        """Every session, or these with the whole of their compression chains."""
        ids = None if ids is None else list(ids)
        if ids is None:
            found = rows(connection, self._query, self._context.now_s)
        else:
            chain = f"""
                WITH RECURSIVE chain (id) AS (
                    SELECT id FROM sessions WHERE id {among("?2")}
                    UNION SELECT p.id FROM chain JOIN sessions AS c USING (id)
                          JOIN sessions AS p ON p.id = c.parent_session_id AND p.end_reason = 'compression'
                    UNION SELECT c.id FROM chain JOIN sessions AS p ON p.id = chain.id AND p.end_reason = 'compression'
                          JOIN sessions AS c ON c.parent_session_id = p.id)"""
            found = rows(connection, f"{chain} {self._query} AND s.id IN chain", self._context.now_s, listed(ids))
        sessions = {}
        for id, parent, source, end_reason, may_continue, flag, routed, *times in found:
            verdict = self._judge(id, source, end_reason, flag, routed, times)
            sessions[id] = Session(id, parent, end_reason == "compression", bool(may_continue), verdict)
            if flag in ("pinned", "leased"):
                self._chains.add(id)
        return sessions | self._orphans(connection, None if ids is None else set(ids).difference(sessions))

    def _orphans(self, connection: Connection, ids: set[str] | None) -> dict[str, Session]:
        """Messages whose session was deleted with foreign keys off age together, as if it had ended."""
        if ids is None:
            ids = set(column(connection, "SELECT DISTINCT session_id FROM messages WHERE typeof(session_id) = 'text'"))
        query = """
            SELECT session_id, min(timestamp), max(timestamp) FROM messages WHERE session_id IN (
                SELECT value FROM json_each(?) WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE sessions.id = value))
            GROUP BY 1"""
        found = {}
        for id, first, last in rows(connection, query, listed(ids)) if ids else ():
            verdict = self._judge(id, "", "", None, False, [first, last, None, first, last])
            found[id] = Session(id, None, False, False, verdict, orphaned=True)
        return found

    def _judge(
        self, id: str, source: str, end_reason: str, flag: str | None, routed: bool, times: list[float | None]
    ) -> str | None:
        settings = self._context.target.prune
        if any(t is not None and not (isinstance(t, int | float) and 0 <= t <= LAST_PLAUSIBLE_S) for t in times):
            return "implausible_time"
        started, ended, touched, _, newest = times
        activity = max((t for t in (touched, newest) if t is not None), default=started)
        if activity is None:
            return "implausible_time"
        if end_reason == "startup_orphan_reap":  # closed by Hermes for being idle: its age counts from then
            activity = max(activity, ended or 0)
        activity = max(activity, self._restored.get(id, 0))
        window = settings.age_for(source)
        if window is None or activity >= self._context.now_s - window:
            return RECENT
        is_abandoned = settings.abandoned or source == PLACEHOLDER_SOURCE  # nothing would ever end a placeholder
        # A gateway that still routes a chat to an open session could not store its next message.
        if not flag and ended is None and (not is_abandoned or routed or id in self._routed_by_file):
            return "open"
        return flag

    def verdicts(self, sessions: dict[str, Session], also_kept: dict[str, str]) -> dict[str, str | None]:
        """Each session's reason to stay, or None, with compression chains taken into account."""
        verdicts = {id: session.verdict or also_kept.get(id) for id, session in sessions.items()}
        up: dict[str, list[str]] = defaultdict(list)
        down: dict[str, list[str]] = defaultdict(list)
        for session in sessions.values():
            if session.may_continue and session.parent in sessions and sessions[session.parent].compressed:
                up[session.id].append(session.parent)
                down[session.parent].append(session.id)
        # A pin or a lease covers every continuation, and whatever stays needs its ancestors.
        for id in reachable(self._chains.intersection(sessions), down):
            verdicts[id] = verdicts[id] or "compression_chain"
        for id in reachable([id for id, verdict in verdicts.items() if verdict], up):
            verdicts[id] = verdicts[id] or "compression_chain"
        return verdicts


def reachable(start: Iterable[str], links: dict[str, list[str]]) -> set[str]:
    seen, pending = set(start), list(start)
    while pending:
        fresh = set(links.get(pending.pop(), ())) - seen
        seen |= fresh
        pending += fresh
    return seen


def children_first(doomed: list[str], sessions: dict[str, Session]) -> list[str]:
    """Deleting a parent edits its children, which would then no longer equal the backup."""
    depths: dict[str | None, int] = {}
    for id in doomed:
        path: dict[str, None] = {}
        at: str | None = id
        while at is not None and at in sessions and at not in depths and at not in path:
            path[at] = None
            at = sessions[at].parent
        for depth, member in enumerate(reversed(path), depths.get(at, 0) + 1):
            depths[member] = depth
    return sorted(doomed, key=lambda id: -depths[id])
