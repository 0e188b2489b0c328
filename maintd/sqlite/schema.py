"""Reading `sqlite_master`, even a malformed one, and the surgery that edits it."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property

from maintd.errors import DeferredError
from maintd.model import Definition
from maintd.sqlite import sqltext
from maintd.sqlite.connection import Connection, open_memory, quote, rows, value
from maintd.sqlite.faults import Fault, SqliteError, classify

OURS = "_maintd_"
"""Starts the name of every object that we put in a managed database. None outlives the next run."""
CREATION_ORDER = ("table", "index", "view", "trigger")


def is_virtual(definition: Definition) -> bool:
    return definition.type == "table" and definition.sql[:14].upper() == "CREATE VIRTUAL"


def module_of(definition: Definition) -> str | None:
    """Of a virtual table, in lower case."""
    tokens = sqltext.tokenize(definition.sql) if is_virtual(definition) else ()
    using = sqltext.find(tokens, "USING")
    return tokens[using + 1].name.lower() if using and using + 1 < len(tokens) else None


class Schema:
    """The application's definitions in stored order: not SQLite's own, and not ours."""

    def __init__(self, definitions: Iterable[Definition]) -> None:
        self.definitions = [d for d in definitions if not d.name.startswith((OURS, "sqlite_")) and d.sql]

    @classmethod
    def read(cls, connection: Connection, database: str = "main") -> "Schema":
        return cls(row.definition for row in master_rows(connection, database))

    @cached_property
    def _by_name(self) -> dict[tuple[bool, str], Definition]:
        # Triggers have a namespace of their own. Of duplicates, the first counts.
        return {(d.type == "trigger", d.name.lower()): d for d in reversed(self.definitions)}

    def get(self, name: str, *, trigger: bool = False) -> Definition | None:
        return self._by_name.get((trigger, name.lower()))

    def counterpart(self, definition: Definition) -> Definition | None:
        return self.get(definition.name, trigger=definition.type == "trigger")

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def of_type(self, type: str) -> list[Definition]:
        return [definition for definition in self.definitions if definition.type == type]

    @property
    def tables(self) -> list[Definition]:
        """Those with a b-tree, shadow tables included."""
        return [table for table in self.of_type("table") if not is_virtual(table)]

    def require(self, connection: Connection) -> None:
        """Work that was planned for this schema must not go on under another."""
        if set(Schema.read(connection).definitions) != set(self.definitions):
            raise DeferredError("The application changed its schema meanwhile.", "The next run starts afresh.")

    def plus(self, definitions: Iterable[Definition]) -> "Schema":
        return Schema([*self.definitions, *(d for d in definitions if not self.counterpart(d))])

    def minus(self, definitions: Iterable[Definition]) -> "Schema":
        unwanted = set(definitions)
        return Schema(definition for definition in self.definitions if definition not in unwanted)


@dataclass(frozen=True)
class MasterRow:
    rowid: int
    root_page: int
    definition: Definition


def master_rows(connection: Connection, database: str = "main") -> list[MasterRow]:
    """Every row. On a malformed schema this works only inside `tolerating`."""
    encoding = value(connection, "PRAGMA encoding")
    texts = ", ".join(f"CAST(ifnull({name}, '') AS BLOB)" for name in ("type", "name", "tbl_name", "sql"))
    query = f"SELECT rowid, CAST(ifnull(rootpage, 0) AS INTEGER), {texts} FROM {database}.sqlite_master ORDER BY rowid"
    return [
        MasterRow(rowid, root_page, Definition(*(field.decode(encoding, "replace") for field in fields)))
        for rowid, root_page, *fields in rows(connection, query)
    ]


@contextmanager
def tolerating(connection: Connection) -> Iterator[None]:
    """Make SQLite skip the definitions that it cannot parse, and allow edits to them."""
    connection.execute("PRAGMA writable_schema=ON")
    try:
        yield
    finally:
        connection.execute("PRAGMA writable_schema=RESET")


@contextmanager
def surgery(connection: Connection) -> Iterator[None]:
    """Edit `sqlite_master` inside a transaction. The new cookie makes every open connection read it again."""
    with tolerating(connection):
        yield
        connection.execute(f"PRAGMA main.schema_version={value(connection, 'PRAGMA main.schema_version') + 1}")


def define(connection: Connection, definition: Definition) -> None:
    """Create one object, inside a transaction.

    A virtual table gets its row and nothing else: its module may be one that we lack, and its
    shadow tables come with their rows from elsewhere.
    """
    if is_virtual(definition):
        with surgery(connection):
            connection.execute(
                "INSERT INTO main.sqlite_master VALUES ('table', ?1, ?1, 0, ?2)", (definition.name, definition.sql)
            )
    else:
        connection.execute(definition.sql)


def garbled(definitions: list[Definition]) -> list[Definition]:
    """The definitions that do not parse. One that only depends on such a definition is not among them."""
    ordered = sorted(definitions, key=lambda d: CREATION_ORDER.index(d.type) if d.type in CREATION_ORDER else 0)
    # Table by table: SQLite takes longer over each definition, the more it has already.
    by_table: dict[str, list[Definition]] = {}
    for definition in ordered:
        by_table.setdefault(definition.table.lower(), []).append(definition)
    found = []
    for group in by_table.values():
        with closing(open_memory()) as memory:
            found += [definition for definition in group if not _parses(memory, definition)]
    return found


def _parses(memory: Connection, definition: Definition) -> bool:
    tokens = sqltext.tokenize(definition.sql)
    one_statement = definition.type == "trigger" or sqltext.find(tokens, ";") is None
    if not (definition.type in CREATION_ORDER and tokens and tokens[0].word == "CREATE" and one_statement):
        return False
    try:
        memory.execute(definition.sql)
    except SqliteError as error:
        excused = any(reason in str(error) for reason in ("no such table", "already exists"))
        return excused or classify(error) is Fault.UNSUPPORTED
    except ValueError:  # a NUL in the text
        return False
    return True


@dataclass(frozen=True)
class Shape:
    """How to address and copy a table's rows."""

    columns: list[str]
    """The stored ones: generated columns cannot be written."""
    primary_key: list[str]
    rowid: str | None
    """A name that reaches the rowid, or None in a WITHOUT ROWID table."""

    @classmethod
    def of(cls, connection: Connection, table: str, database: str = "main") -> "Shape":
        info = rows(connection, f"PRAGMA {database}.table_xinfo({quote(table)})")
        keys = [row for row in sorted(info, key=lambda row: row[5]) if row[5]]
        listed = rows(connection, f"PRAGMA {database}.table_list({quote(table)})")
        key_is_indexed = any(
            row[3] == "pk" for row in rows(connection, f"PRAGMA {database}.index_list({quote(table)})")
        )
        if listed and listed[0][4]:
            rowid = None
        elif len(keys) == 1 and not key_is_indexed:
            rowid = keys[0][1]
        else:
            taken = {row[1].lower() for row in info}
            rowid = next((name for name in ("rowid", "_rowid_", "oid") if name not in taken), None)
        return cls([row[1] for row in info if not row[6]], [row[1] for row in keys], rowid)

    @property
    def hidden_rowid(self) -> bool:
        return self.rowid is not None and self.rowid not in self.columns

    @property
    def key(self) -> list[str]:
        """What identifies a row."""
        return [self.rowid] if self.rowid else self.primary_key

    @property
    def everything(self) -> list[str]:
        """What a faithful copy of a row carries."""
        return [*self.key, *self.columns] if self.hidden_rowid else self.columns


def name_list(names: Iterable[str], alias: str = "") -> str:
    return ", ".join(f"{alias}.{quote(name)}" if alias else quote(name) for name in names)
