"""Tables that hold another database's rows exactly as they are, and that any SQLite can read.

They have the same names, keys and plain defaults, but nothing that could refuse or change a value: no other
constraint, no generated column, none of the application's collations, and types only where keys are compared.
"""

import re
from collections import defaultdict

from maintd.sqlite.connection import Connection, quote, rows
from maintd.sqlite.relations import Reference
from maintd.sqlite.schema import OURS, Schema, Shape, name_list

_ORIGINALS = f"{OURS}definitions"
"""How the application had defined each table, for people who open the file."""
_VIRTUAL_COLUMN = 2
_LITERAL = re.compile(r"[-+]?\d+(\.\d+)?|'([^']|'')*'")
_AFFINITIES = (("INT", "INT"), ("CHAR|CLOB|TEXT", "TEXT"), ("BLOB|^$|^ANY$", ""), ("REAL|FLOA|DOUB", "REAL"))


def create(copy: Connection, model: Connection, schema: Schema, keys: list[Reference]) -> None:
    """Give `copy` an empty table for each of the model's, with `keys` for their foreign keys."""
    compared: dict[str, set[str]] = defaultdict(set)
    clauses = defaultdict(list)
    for key in keys:
        if len(key.child_columns) == len(key.parent_columns):
            compared[key.child].update(name.lower() for name in key.child_columns)
            compared[key.parent].update(name.lower() for name in key.parent_columns)
            clauses[key.child].append(
                f"FOREIGN KEY ({name_list(key.child_columns)}) "
                f"REFERENCES {quote(key.parent)} ({name_list(key.parent_columns)}) ON DELETE {key.on_delete}"
            )
    copy.execute(f"CREATE TABLE main.{_ORIGINALS} (name TEXT PRIMARY KEY, sql TEXT)")
    for table in schema.tables:
        copy.execute(_definition(model, table.name, compared[table.name], clauses[table.name]))
        copy.execute(f"INSERT INTO main.{_ORIGINALS} VALUES (?, ?)", (table.name, table.sql))


def _definition(model: Connection, table: str, compared: set[str], foreign_keys: list[str]) -> str:
    shape, parts = Shape.of(model, table), []
    for _, name, declared, _, default, in_key, hidden in rows(model, f"PRAGMA main.table_xinfo({quote(table)})"):
        words = [quote(name)]
        if name == shape.rowid:
            words.append("INTEGER")
        elif in_key or name.lower() in compared:
            words.append(affinity(declared))
            collation = model.column_metadata("main", table, name)[1].upper()
            if collation in ("NOCASE", "RTRIM"):
                words.append(f"COLLATE {collation}")
        elif hidden == _VIRTUAL_COLUMN:
            continue
        if default and _LITERAL.fullmatch(default):
            words.append(f"DEFAULT {default}")
        parts.append(" ".join(filter(None, words)))
    if shape.rowid in shape.primary_key:
        parts.append(f"PRIMARY KEY ({name_list(shape.primary_key)})")
    elif shape.primary_key:  # what differs under any collation differs in its bytes
        parts.append(f"PRIMARY KEY ({', '.join(f'{quote(name)} COLLATE BINARY' for name in shape.primary_key)})")
    without_rowid = rows(model, f"PRAGMA main.table_list({quote(table)})")[0][4]
    options = " WITHOUT ROWID" if without_rowid else ""
    return f"CREATE TABLE main.{quote(table)} ({', '.join([*parts, *foreign_keys])}){options}"


def affinity(declared: str) -> str:
    """Never INTEGER, which would make a primary key the rowid."""
    return next((name for pattern, name in _AFFINITIES if re.search(pattern, declared.upper())), "NUMERIC")
