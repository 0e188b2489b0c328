"""What the record remembers about a database's search indexes. Only this module writes those fields."""

from collections.abc import Iterable

from maintd.sqlite import nul
from maintd.sqlite.connection import Connection
from maintd.sqlite.fts import SearchIndex
from maintd.state import Record


def learn_nul_rule(record: Record, live: Connection, index: SearchIndex, ids: Iterable[int]) -> None:
    """From how the application indexed these rows, which hold a NUL. Nothing else proves the rule."""
    seen = nul.rule_of_newest(live, index, ids)
    if seen is not None:
        record.cuts_at_nul = seen


def assume_nul_rule(record: Record, cuts: bool | None) -> None:
    """From a header or a manifest, for as long as nothing better is known."""
    if record.cuts_at_nul is None:
        record.cuts_at_nul = cuts


def owe_rebuild(record: Record) -> None:
    """Rows are about to go, or may have gone, while their entries stay."""
    record.index_debt = True


def settle_debt(record: Record) -> None:
    record.index_debt = False


def note_rebuilt(record: Record, index: SearchIndex, fingerprint: str | None) -> None:
    record.rebuilt[index.name] = fingerprint or ""
