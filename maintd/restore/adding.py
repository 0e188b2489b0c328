"""What every way of adding history to a live database shares."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from maintd import gate
from maintd.apps.layout import Layout
from maintd.apps.sessions import Outcome
from maintd.errors import AttentionError, BusyError
from maintd.restore import undo
from maintd.sqlite import holders
from maintd.visit import Visit


def refuse_if_too_large(visit: Visit, session: str, outcome: Outcome) -> None:
    if outcome.too_large_to_add_live and holders.find(visit.target.path):
        raise BusyError(f"{session} is too large to put in order beside Hermes.", "Stop Hermes and try again.")


@contextmanager
def adding(visit: Visit, layout: Layout, tables: Iterable[str], names: Iterable[str]) -> Iterator[None]:
    """`names` are the sessions or rows that pruning is to leave for a full retention period from now."""
    if layout.lost:
        raise AttentionError(f"{layout.lost[0].name} is missing, so nothing was changed.", "Run `maintd repair`.")
    with gate.writing(visit, "add rows", tables):
        # Saved before the first write: a session that came back only in part must not be pruned either.
        visit.record.restored_sessions |= dict.fromkeys(names, time.time())
        undo.overtake(visit)
        visit.save()
        yield
