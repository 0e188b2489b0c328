"""Where Hermes's retention and ours leave sessions unarchived, or leave them for ever."""

from collections.abc import Iterator

from maintd.apps.hermes import settings
from maintd.apps.hermes.home import home_of
from maintd.apps.hermes.rules import LEDGER
from maintd.base import units
from maintd.config.settings import Target
from maintd.sqlite.connection import Connection, value
from maintd.sqlite.schema import Schema

COST = (
    "Hermes's session_search does not find a pruned conversation, so the agent forgets it; "
    'prune.older_than = "never" keeps them all. `maintd size --prunable` lists the sessions that would go.'
)
RELEASES = {
    "open": "until they end, or with prune.abandoned = true",
    "pinned": "until unpinned in Hermes",
    "archived": "until unarchived in Hermes",
    "leased": "until the lease runs out",
    "locked": "until the lock runs out",
    "compression_chain": "until the rest of their conversation can go",
    "runtime_ledger": "only Hermes can delete them, as its sessions.auto_prune does",
    "unsaved_transcript": "until `maintd import-transcripts`, or the gateway's next start, stores their messages",
}
_BETWEEN_RUNS_S = 7 * units.DAY


def on_retention(target: Target, schema: Schema, reader: Connection) -> Iterator[tuple[str, str]]:
    """Each finding with its remedy."""
    theirs, file = settings.own_retention_s(target.path, schema), home_of(target.path) / "config.yaml"
    windows = (target.prune.older_than_s, *target.prune.sources.values())
    has_ledger = any(table in schema for table in LEDGER)
    if theirs is None:
        has_runs = any(value(reader, f"SELECT 1 FROM {table} LIMIT 1") for table in LEDGER if table in schema)
        if has_runs and any(ours is not None for ours in windows):
            yield (
                "Only Hermes can delete a session that its gateway or a worker has run, and its auto_prune is off, "
                "so those stay for ever.",
                f"Set sessions.auto_prune to true in {file}, with retention_days a week or more above "
                "prune.older_than. maintd then archives them first.",
            )
    elif any(ours is None or ours + _BETWEEN_RUNS_S > theirs for ours in windows):
        remedy = f"Set sessions.auto_prune to false in {file}."
        if has_ledger:
            remedy = (
                f"Set sessions.retention_days in {file} a week or more above prune.older_than and prune.sources. "
                "With auto_prune off instead, the sessions that the gateway has run would stay for ever."
            )
        outcome = "before maintd would archive them"
        if target.prune.archive and theirs > _BETWEEN_RUNS_S:
            outcome = "however long maintd is told to keep them. maintd only archives them first"
        yield f"Hermes deletes sessions itself after {units.span(theirs)}, {outcome}.", remedy
