"""What a salvage kept and what it could not."""

from msgspec import Struct

from maintd.model import Definition, SearchSettings

NAMED_TABLES = 3


class TableReport(Struct):
    kept: int = 0
    """Read from the damaged file."""
    from_backup: int = 0
    rebuilt: int = 0
    """Marked stand-ins, made from a second copy of the text."""
    lost: int = 0
    """Known to have existed, and not in the new store."""
    rejected: int = 0
    """Written to the side file. Each is also lost, unless the backup or a stand-in took its place."""
    maybe_more_lost: bool = False
    """Pages are gone, and no index is left to say how many rows they held."""

    @property
    def whole(self) -> bool:
        return self == TableReport(self.kept)


class SalvageReport(Struct):
    schema: list[Definition]
    wal: bool | None = None
    tables: dict[str, TableReport] = {}
    affected_sessions: list[str] = []
    placeholders: int = 0
    dropped: list[str] = []
    """Garbled indexes, triggers and views for which no definition could be found."""
    lossless: bool = False
    survivors: int = 0
    unplaced: int = 0
    """Rows in the side file whose table cannot be told."""
    foreign_wal: bool = False
    """The WAL was proved to belong to another file, and was ignored."""
    doubts: list[str] = []
    """What else keeps the result from being shown lossless."""
    search_settings: SearchSettings = {}
    """Of the search indexes that are left to the caller."""

    def summary(self) -> str:
        if not (self.survivors or self.lossless):
            return "No row survives in the damaged file."
        notes = ["ignores a WAL that belongs to another file"] if self.foreign_wal else []
        if self.dropped:
            notes.append(f"drops {', '.join(self.dropped)}, whose definition is garbled")
        if self.lossless:
            return f"Salvage {_listed([f'keeps all {self.survivors:,} rows', *notes])}."

        hurt = [(name, table) for name, table in self.tables.items() if not table.whole]
        hurt.sort(key=lambda item: -item[1].lost)
        details = [_describe(name, table) for name, table in hurt[:NAMED_TABLES]]
        if len(hurt) > NAMED_TABLES:
            details.append(f"{len(hurt) - NAMED_TABLES} more tables are affected")
        if self.placeholders:
            notes.append(f"adds {self.placeholders:,} placeholder sessions")
        if self.unplaced:
            notes.append(f"sets aside {self.unplaced:,} rows whose table cannot be told")
        details += self.doubts[:NAMED_TABLES]
        first = f"Salvage {_listed([f'keeps {self.survivors:,} rows', *notes])}."
        return f"{first} It cannot be shown to be complete: {'; '.join(details)}." if details else first


def _describe(name: str, table: TableReport) -> str:
    parts = [f"keeps {table.kept:,} rows"]
    if table.lost:
        parts.append(f"loses {'at least ' if table.maybe_more_lost else ''}{table.lost:,}")
    elif table.maybe_more_lost:
        parts.append("may have lost some")
    if table.from_backup:
        parts.append(f"takes {table.from_backup:,} from the backup")
    if table.rebuilt:
        parts.append(f"has {table.rebuilt:,} rebuilt from the search index")
    if table.rejected:
        parts.append(f"has {table.rejected:,} set aside")
    return f"{name} {_listed(parts)}"


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
