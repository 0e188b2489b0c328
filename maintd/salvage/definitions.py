"""Deciding what the schema is: what the file says where it parses, and what is lent where it does not."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from maintd import apps
from maintd.apps.base import App
from maintd.apps.layout import less_unreproducible
from maintd.errors import AttentionError
from maintd.model import Definition
from maintd.salvage.hints import Hints
from maintd.salvage.models import Model
from maintd.salvage.record_layout import Table
from maintd.sqlite import sqltext, standins
from maintd.sqlite.connection import Connection, open_memory, quote, transaction, value
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.pages.master import Master
from maintd.sqlite.pages.record import Record
from maintd.sqlite.pages.survey import Survey
from maintd.sqlite.pages.tree import Tree
from maintd.sqlite.schema import OURS, Schema, garbled, is_virtual

Lenders = Callable[[], Iterator[Schema]]
"""Other copies of the schema, the best first. Asking for the later ones is costly."""
LEND = "Run `maintd repair --schema-from DB`, where DB is another database of the same application and version."
MAX_COLUMNS = 2000


@dataclass
class Catalog:
    schema: Schema
    app: App
    tables: list[Table] = field(default_factory=list)
    """Those whose rows are salvaged."""
    shadows: list[Table] = field(default_factory=list)
    """Those that are left out, because their search index is built anew."""
    created: list[Definition] = field(default_factory=list)
    """The tables and indexes of the new store."""
    roots: dict[str, int] = field(default_factory=dict)
    """Of every b-tree that the file names, by lower-cased name."""
    borrowed: set[str] = field(default_factory=set)
    dropped: list[Definition] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    models: dict[str, Model] = field(default_factory=dict)
    """Of `tables`, by name."""
    searches: list[SearchIndex] = field(default_factory=list)


def settle(
    master: Master, lenders: Lenders, survey: Survey, *, add_absent: bool, hints: Hints | None = None
) -> Catalog:
    """`add_absent` is for a schema that has lost rows: it takes over whatever only a lender has."""
    hints = hints or Hints()
    own, bad, roots = _own(master)
    absent = _absent(Schema(own), master, lenders, add_absent)
    whole = Schema([*own, *absent])
    app = apps.detect(whole)
    catalog = Catalog(whole, app, roots=roots, borrowed={d.name.lower() for d in absent if d.type != "trigger"})

    definitions = []
    for definition in whole.definitions:
        if definition in bad and (lent := _lent(definition, lenders)):
            catalog.borrowed.add(lent.name.lower())
            definitions.append(lent)
        elif definition not in bad or (definition.type == "table" and roots.get(definition.name.lower())):
            definitions.append(definition)
        else:
            catalog.dropped.append(definition)
    catalog.schema = Schema(definitions)
    searches = app.indexes(catalog.schema.plus(app.lost_definitions(catalog.schema)))
    catalog.searches = less_unreproducible(searches, hints.unreproducible)
    left_out = _left_out(catalog.searches, app)

    indexes = _by_table(catalog.schema.of_type("index"))
    for definition in catalog.schema.tables:
        name, is_shadow = definition.name, definition.name.lower() in left_out
        with closing(open_memory()) as memory:
            if not _add_table(catalog, memory, definition, definition not in bad, is_shadow, survey):
                continue
            made = []
            for index in indexes.pop(name.lower(), []):
                if _create(memory, index):
                    made.append(index)
                else:
                    _drop(catalog, index)
            table = Table.of(memory, name, master.encoding or "UTF-8", breached=name in hints.breaches)
            (catalog.shadows if is_shadow else catalog.tables).append(table)
            if not is_shadow:
                catalog.models[name] = Model.of(memory, catalog.created[-1], made)
                catalog.created += made
    for index in (index for group in indexes.values() for index in group):
        _drop(catalog, index)

    restored = Schema(app.lost_definitions(catalog.schema))
    for definition in catalog.dropped:
        if definition.type == "table" and definition.name.lower() not in left_out and definition.name not in restored:
            raise _gone(definition.name)
    return catalog


def _own(master: Master) -> tuple[list[Definition], set[Definition], dict[str, int]]:
    """One definition for each name, preferring the first that parses."""
    application = Schema(row.definition for row in master.rows).definitions
    bad = set(garbled(application))
    bad |= {
        row.definition
        for row in master.rows
        if not row.definition.sql and not row.definition.name.startswith(("sqlite_", OURS))
    }
    chosen: dict[tuple[bool, str], Definition] = {}
    roots: dict[str, int] = {}
    for row in master.rows:
        definition, name = row.definition, row.definition.name.lower()
        key = (definition.type == "trigger", name)
        if key not in chosen or (chosen[key] in bad and definition not in bad):
            chosen[key] = definition
            if row.root_page and definition.type in ("table", "index"):
                roots[name] = row.root_page
    # Schema would overlook a definition with no text at all.
    own = [Definition(d.type, d.name, d.table, "?") if d in bad and not d.sql else d for d in chosen.values()]
    return own, bad | {definition for definition in own if definition.sql == "?"}, roots


def _by_table(definitions: list[Definition]) -> dict[str, list[Definition]]:
    """SQLite reads its whole schema at every CREATE, so each table is tried in a database of its own."""
    groups = defaultdict(list)
    for definition in definitions:
        groups[definition.table.lower()].append(definition)
    return groups


def _absent(own: Schema, master: Master, lenders: Lenders, everything: bool) -> list[Definition]:
    """Lent definitions of what the file has no row for."""
    found: list[Definition] = []
    if everything:
        lender = next((schema for schema in lenders() if schema.definitions), Schema([]))
        found = [definition for definition in lender.definitions if not own.counterpart(definition)]
    present = own.plus(found)
    indexed = (row.definition.table for row in master.rows if row.definition.type == "index")
    for name in dict.fromkeys(indexed):
        if name not in present and not name.startswith(OURS):
            lent = next(filter(None, (schema.get(name) for schema in lenders())), None)
            if lent is None:
                raise _gone(name)
            found.append(lent)
    # A virtual table has no b-tree, so its shadow tables are all that shows that its row is missing.
    for table in filter(is_virtual, next(lenders()).definitions):
        if table.name not in present and any(f"{table.name}_{part}" in own for part in ("data", "segdir", "node")):
            found.append(table)
    return found


def _lent(definition: Definition, lenders: Lenders) -> Definition | None:
    for schema in lenders():
        lent = schema.counterpart(definition)
        if lent and lent.type == definition.type and not (lent.type == "table" and _reordered(definition, lent)):
            return lent
    return None


def _reordered(remains: Definition, lent: Definition) -> bool:
    """Whether what is left of a definition has some column in another place. Values would then change columns."""
    ours, theirs = _column_names(remains.sql), _column_names(lent.sql)
    return any(name in theirs and theirs.index(name) != at for at, name in enumerate(ours[: len(theirs)]) if name)


def _column_names(sql: str) -> list[str]:
    tokens = sqltext.tokenize(sql)
    opening = sqltext.find(tokens, "(")
    items = [] if opening is None else sqltext.arguments(tokens, opening)
    constraints = ("CONSTRAINT", "PRIMARY", "UNIQUE", "CHECK", "FOREIGN")
    names = ["" if item[0].word in constraints else item[0].name.lower() for item in items]
    if names and (len(items[-1]) == 1 or not names[-1]):  # a lone word at the end may be cut short
        names.pop()
    return names


def _left_out(searches: list[SearchIndex], app: App) -> set[str]:
    """The shadow tables that can be filled again. Those of any other index are data."""
    return {
        shadow.lower()
        for index in searches
        if index.rebuildable and (index.reproducible or app.stock)
        for shadow, part in zip(index.shadows, index.parts, strict=True)
        if part != "content" or index.derived
    }


def _add_table(
    catalog: Catalog, memory: Connection, definition: Definition, parses: bool, left_out: bool, survey: Survey
) -> bool:
    name = definition.name
    if not (parses and _create(memory, definition)):
        if not left_out:
            raise _gone(name)
        catalog.schema = catalog.schema.minus([definition])
        return False
    if not left_out:
        if name.lower() in catalog.borrowed and (root := catalog.roots.get(name.lower())):
            definition = _widen(catalog, memory, definition, root, survey)
        catalog.created.append(definition)
    return True


def _widen(catalog: Catalog, memory: Connection, definition: Definition, root: int, survey: Survey) -> Definition:
    """Give a lent definition room for the columns that were added after it, whose names are gone."""
    table = Table.of(memory, definition.name, "UTF-8")
    width = widest = len(table.fields)
    aside = Survey(survey.image, survey.control)
    for page in filter(None, map(survey.image.page, aside.walk(Tree(root, table.has_rowids)).pages)):
        for record in filter(None, (aside.outline(page, cell) for cell in page.cells)):
            if widest < len(record.kinds) < MAX_COLUMNS and table.fits(Record(record.kinds[:width], [])):
                widest = len(record.kinds)
    if widest == width:
        return definition
    for number in range(width + 1, widest + 1):
        strict = value(memory, "SELECT strict FROM pragma_table_list(?)", table.name)
        memory.execute(f"ALTER TABLE {quote(table.name)} ADD COLUMN salvaged_{number}{' ANY' if strict else ''}")
    sql = value(memory, "SELECT sql FROM sqlite_master WHERE type = 'table' AND name = ?", table.name)
    wider = Definition("table", definition.name, definition.table, sql)
    catalog.schema = Schema(wider if d == definition else d for d in catalog.schema.definitions)
    catalog.doubts.append(
        f"{table.name} has {widest - width} more columns than the definition on hand, kept as salvaged_{width + 1} "
        "and up (`--schema-from` with a newer database would name them)"
    )
    return wider


def _create(memory: Connection, definition: Definition) -> bool:
    try:
        with transaction(memory):
            standins.execute(memory, definition.sql, lenient=True)
            query = "SELECT 1 FROM sqlite_master WHERE type = ? AND name = ? COLLATE NOCASE"
            if not value(memory, query, definition.type, definition.name):
                raise ValueError("it defines something else")
    except (SqliteError, ValueError):
        return False
    return True


def _drop(catalog: Catalog, definition: Definition) -> None:
    catalog.schema = catalog.schema.minus([definition])
    catalog.dropped.append(definition)


def _gone(table: str) -> AttentionError:
    # The name comes from a damaged page, and may be anything.
    named = f"table {table}" if table.isidentifier() and len(table) < 64 else "a table"
    return AttentionError(f"The definition of {named} is destroyed, and maintd has no copy that matches.", LEND)
