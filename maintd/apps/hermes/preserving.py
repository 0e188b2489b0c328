"""Archiving the sessions that we must leave and that Hermes will delete by itself: once, and again if they change."""

from dataclasses import replace
from pathlib import Path

from maintd.apps.hermes import settings
from maintd.apps.hermes.rows import CHOSEN, weight
from maintd.apps.hermes.rules import Rules
from maintd.base import files
from maintd.base.units import DAY
from maintd.rows.retention import EditContext
from maintd.sqlite.connection import Connection, listed, rows
from maintd.sqlite.schema import Shape
from maintd.state import ArchivedSession

_MARGIN_S = 15 * DAY
_NOTHING_TO_HERMES = ("runtime_ledger", "archived", "referenced", "implausible_time")
"""Our reasons to spare a session that its automatic prune does not share."""


def horizon_s(context: EditContext) -> float | None:
    """The age by which a session must be archived, so that one missed weekly run loses nothing. None if never."""
    theirs = settings.own_retention_s(context.target.path, context.schema) if context.target.prune.archive else None
    return None if theirs is None else max(theirs - _MARGIN_S, 0)


class Preservation:
    def __init__(self, context: EditContext) -> None:
        self._context = context
        self._known: dict[str, ArchivedSession] = {}
        self.due: dict[str, str] = {}
        """The fingerprint of each session that is to be archived now."""

    def at_risk(self, connection: Connection) -> list[str]:
        """Those that Hermes would not spare, once they are past our retention or near the end of its own."""
        target = self._context.target
        if (horizon := horizon_s(self._context)) is None:
            return []

        def sooner(window: float | None) -> float | None:
            return horizon if window is None else min(window, horizon)

        windows = {source: sooner(window) for source, window in target.prune.sources.items()}
        prune = replace(target.prune, older_than_s=sooner(target.prune.older_than_s), sources=windows)
        rules = Rules(connection, replace(self._context, target=replace(target, prune=prune)), (), restores_count=False)
        sessions = {
            id: replace(session, verdict=None) if session.verdict in _NOTHING_TO_HERMES else session
            for id, session in rules.load(connection).items()
        }
        return [id for id, verdict in rules.verdicts(sessions, {}).items() if not verdict and not sessions[id].orphaned]

    def plan(self, connection: Connection, staying: list[str], transcripts: dict[str, list[Path]]) -> None:
        size = weight(Shape.of(connection, "messages").columns)
        query = f"SELECT session_id, count(*), max(id), sum({size}) FROM messages WHERE session_id {CHOSEN} GROUP BY 1"
        totals = {id: figures for id, *figures in rows(connection, query, listed(staying))}
        for id in staying:
            fingerprint = " ".join(map(str, [*totals.get(id, ()), sum(map(files.size_of, transcripts.get(id, ())))]))
            known = self._context.record.archived_sessions.get(id)
            if known and known.fingerprint == fingerprint and known.archive in self._context.archives:
                self._known[id] = known
            else:
                self.due[id] = fingerprint

    def remember(self, archive: str | None) -> None:
        """Sessions that have gone, or are in use again, are forgotten."""
        added = {id: ArchivedSession(archive, fingerprint) for id, fingerprint in self.due.items()} if archive else {}
        self._context.record.archived_sessions = self._known | added
