"""What a point says besides its rows. These fields are a stored format: only add."""

from typing import Any

import msgspec
from msgspec import Struct

from maintd.model import Counters, Definition

MASTER = "sqlite_master"
Flat = dict[str, Any]


class Header(Struct, frozen=True):
    page_size: int
    reserved_bytes: int
    encoding: str
    auto_vacuum: int
    user_version: int
    application_id: int
    schema_format: int
    """It decides whether DESC in an index counts."""
    wal: bool


class Facts(Struct, kw_only=True):
    source: str
    host: str
    header: Header
    marks: Counters
    cuts_at_nul: bool | None
    schema: list[Definition]
    """The application's definitions in stored order, including those left out, as in a backup's manifest."""
    left_out: list[str]
    """The search indexes that a restore builds again."""
    omitted: list[int]
    """The rowids in `sqlite_master` of their objects, and of ours."""
    trees: dict[str, bool]
    """The b-trees that are kept, and whether each has rowids."""
    entries: dict[str, int] = {}
    """How many each of them holds."""
    era: int = 0
    """Changes with each restore, repair or accept. The marks of one era say nothing about the next."""

    @property
    def rows(self) -> dict[str, int]:
        """The rows in each of the application's tables that is kept."""
        return {d.name: self.entries[d.name] for d in self.schema if d.type == "table" and d.name in self.entries}


def flatten(facts: Facts) -> Flat:
    """Most points change a count and a sequence and nothing else, so those get keys of their own."""
    flat: Flat = msgspec.to_builtins(facts)
    for group in ("marks", "entries"):
        flat |= {f"{group}.{key}": value for key, value in flat.pop(group).items()}
    return flat


def unflatten(flat: Flat) -> Facts:
    """`flat` may still hold the counts of trees that are gone."""
    marks = {key.removeprefix("marks."): value for key, value in flat.items() if key.startswith("marks.")}
    entries = {name: flat[f"entries.{name}"] for name in flat["trees"]}
    return msgspec.convert(flat | {"marks": marks, "entries": entries}, Facts)
