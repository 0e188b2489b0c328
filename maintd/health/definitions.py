"""Why SQLite rejects a schema."""

from collections import Counter
from contextlib import closing
from pathlib import Path

from maintd.model import Finding, Harm
from maintd.sqlite import schema
from maintd.sqlite.connection import open_reader
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.schema import MasterRow


def read_regardless(path: Path) -> list[MasterRow]:
    with closing(open_reader(path)) as reader, schema.tolerating(reader):
        return schema.master_rows(reader)


def duplicates(master: list[MasterRow]) -> list[MasterRow]:
    """Every row but the first of its name. The first is the one whose b-tree has been in use."""
    seen: Counter[tuple[bool, str]] = Counter()
    later = []
    for row in master:
        key = (row.definition.type == "trigger", row.definition.name.lower())
        seen[key] += 1
        if seen[key] > 1:
            later.append(row)
    return later


def garbled(master: list[MasterRow]) -> list[MasterRow]:
    written = [row for row in master if row.definition.sql and not row.definition.name.startswith("sqlite_")]
    bad = set(schema.garbled([row.definition for row in written]))
    return [row for row in written if row.definition in bad]


def diagnose(path: Path, complaint: str) -> list[Finding]:
    with catching_damage() as damage:
        master = read_regardless(path)
    if damage:
        return [Finding(Harm.FILE, path.name, f"its schema cannot be read: {damage}", rows_affected=True)]
    findings = [Finding(Harm.SCHEMA, _name(row), "it is defined twice") for row in duplicates(master)]
    findings += [Finding(Harm.SCHEMA, _name(row), "its definition is garbled") for row in garbled(master)]
    return findings or [Finding(Harm.FILE, path.name, complaint, rows_affected=True)]


def _name(row: MasterRow) -> str:
    """A page of another table may lie where one of the schema's belongs, and its text must not reach a log."""
    is_definition = row.definition.type in schema.CREATION_ORDER
    return row.definition.name[:80] if is_definition else "a row of the schema"
