"""What checks have learnt of a database from its rows, which the damage may hide from salvage."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Hints:
    unreproducible: Mapping[str, str] = field(default_factory=dict)
    """The tables and search indexes that our SQLite cannot reproduce, and why."""
    breaches: Collection[str] = ()
    """The tables with rows that break a constraint."""
    hurt: Collection[str] = ()
    """What the check found damaged. A search index can be so on pages that are sound."""
    backup_is_point: Callable[[], bool] = bool
    """Asked once the backup is unpacked. A point was taken just before the damage, and knows what was deleted."""
