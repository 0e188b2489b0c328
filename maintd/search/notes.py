"""What the record remembers about a database's search indexes. Only this module writes those fields."""

from collections.abc import Iterable

from maintd.model import SearchSettings
from maintd.sqlite import nul
from maintd.sqlite.connection import Connection, rows
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.fts import UNFILLED, SearchIndex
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
    """Many rows are about to go, or may have gone. In an inline index their entries may stay."""
    record.index_debt = True


def settle_debt(record: Record) -> None:
    record.index_debt = False


def note_rebuilt(record: Record, index: SearchIndex, fingerprint: str | None) -> None:
    record.rebuilt[index.name] = fingerprint or ""


def learn_settings(record: Record, live: Connection, indexes: list[SearchIndex]) -> None:
    """Where damage hides an index's settings, the last ones seen stand."""
    settings = {}
    for index in (index for index in indexes if index.module == "fts5"):
        settings[index.name] = record.search_settings.get(index.name, {})
        with catching_damage():
            stored = dict(rows(live, f"SELECT k, v FROM {index.shadow('config')} WHERE typeof(k) = 'text'"))
            stored.pop(UNFILLED, None)
            if stored.pop("version", None):
                settings[index.name] = {k: v for k, v in stored.items() if isinstance(v, int | float | str)}
    take_settings(record, {name: its for name, its in settings.items() if its})


def take_settings(record: Record, settings: SearchSettings) -> None:
    record.search_settings = settings
