"""Features with a virtual table: search indexes, however they are fed, and R-trees. Each takes a Builder."""

from tests.schemas.application import Name


def _content(b, columns="id INTEGER PRIMARY KEY, body TEXT"):
    table = b.name("docs")
    b.run(f"CREATE TABLE {table} ({columns})")
    return table


def _fill(b, table, key="rowid"):
    b.insert(f"{table} ({key}, body)", ((n, f"{b.text(8)} n{n}") for n in b.ids()))


def _search(b, module, arguments):
    index = b.name("search")
    b.run(f"CREATE VIRTUAL TABLE {index} USING {module}({arguments})")
    for words in ("walrus", "seal", "éclair", "round"):
        b.query(f"search for {words}", f"SELECT rowid FROM {index} WHERE {index} MATCH '{words}'")
    if module == "fts5":
        b.ranking("ranking", f"SELECT rowid, rank FROM {index} WHERE {index} MATCH 'walrus OR tusk' ORDER BY rank, 1")
        b.check("index check", f"INSERT INTO {index} ({index}) VALUES ('integrity-check')")
    return index


def _must_match_content(b, index):
    b.check("index check against content", f"INSERT INTO {index} ({index}, rank) VALUES ('integrity-check', 1)")


def _settings(b, index):
    if b.pick(True, False):
        b.run(f"INSERT INTO {index} ({index}, rank) VALUES ('rank', 'bm25(9.0)'), ('automerge', 8), ('pgsz', 200)")


def _options(b):
    return b.pick("", "", ", prefix='2 3'", ", tokenize='porter unicode61'", ", detail=column", ", columnsize=0")


def _triggers(b, table, index, *, key="id", columns=("body",), when="1"):
    def values(row):
        return ", ".join(f"{row}.{column}" for column in (key, *columns))

    def action(into, row, first=""):
        if when == "1":
            return f"INSERT INTO {index} ({into}) VALUES ({first}{values(row)});"
        return f"INSERT INTO {index} ({into}) SELECT {first}{values(row)} WHERE {when.format(row)};"

    names = ", ".join(("rowid", *columns))
    add, remove = action(names, "new"), action(f"{index}, {names}", "old", "'delete', ")
    for event, body in (("INSERT", add), ("DELETE", remove), ("UPDATE", remove + add)):
        b.run(f"CREATE TRIGGER {b.name(event.lower())} AFTER {event} ON {table} BEGIN {body} END")


def index_plainly(b, table, key="id", options=""):
    index = _search(b, "fts5", f"body, content={table.literal}, content_rowid={key}{options}")
    _settings(b, index)
    _triggers(b, table, index, key=key)
    _must_match_content(b, index)
    return index


def fts5_inline(b):
    index = _search(b, "fts5", "body, extra UNINDEXED" + _options(b))
    _settings(b, index)
    _fill(b, index)
    b.edits(index)
    b.query("text", f"SELECT rowid, * FROM {index}")


def fts5_external(b):
    columns, key = b.pick(("id INTEGER PRIMARY KEY, body TEXT", "id"), ("body TEXT", "rowid"))
    table = _content(b, columns)
    index = index_plainly(b, table, key, _options(b))
    _fill(b, table)
    b.edits(table)
    if b.pick(True, False):  # it counts one more if it fires after the index's own trigger
        log = b.log("earlier")
        b.run(
            f"CREATE TRIGGER {b.name('counted')} AFTER INSERT ON {table} BEGIN "
            f"INSERT INTO {log} SELECT count(*) FROM {index} WHERE {index} MATCH 'walrus'; END",
        )


def fts5_trigram(b):
    table = _content(b)
    index = index_plainly(b, table, options=", tokenize='trigram'")
    _fill(b, table)
    if b.pick(True, False):
        b.insert(f"{table} (body)", [("\0walrus behind",), ("tusk\0walrus behind",)])
    b.edits(table)
    b.query("search for a part", f"SELECT rowid FROM {index} WHERE {index} MATCH 'alru'")


def fts5_over_real(b):
    table = _content(b, "id INTEGER PRIMARY KEY, body TEXT, price REAL")
    index = _search(b, "fts5", f"body, price, content={table.literal}, content_rowid=id")
    _triggers(b, table, index, columns=("body", "price"))
    _must_match_content(b, index)
    b.insert(table, ((n, b.text(), n / 7) for n in b.ids()))
    b.edits(table)


def fts5_filtered(b):
    table = _content(b, "id INTEGER PRIMARY KEY, body TEXT, trashed INTEGER NOT NULL DEFAULT 0")
    index = _search(b, "fts5", f"body, content={table.literal}, content_rowid=id")
    _triggers(b, table, index, when="NOT {}.trashed")
    _fill(b, table)
    b.run(f"UPDATE {table} SET trashed = 1 WHERE id % {b.pick(3, 10, 1000)} = 0")
    b.edits(table)
    b.writes(f"UPDATE {table} SET trashed = 1 WHERE id % 11 = :n")


def _feed(b, table, index, source, where="1"):
    """The application's own code keeps the index in step."""
    _fill(b, table)
    b.run(f"INSERT INTO {index} (rowid, body) SELECT id, body FROM {source} WHERE {where}")
    b.writes(
        f"INSERT INTO {table} (id, body) VALUES (1000 + 12 * :n, 'walrus of round ' || :n)",
        f"INSERT INTO {index} (rowid, body) SELECT id, body FROM {source} WHERE id = 1000 + 12 * :n",
        f"INSERT INTO {index} ({index}, rowid, body) SELECT 'delete', id, body FROM {source} "
        f"WHERE id % 19 = :n AND {where}",
        f"DELETE FROM {table} WHERE id % 19 = :n",
    )


def fts5_fed(b):
    table = _content(b)
    index = _search(b, "fts5", f"body, content={table.literal}, content_rowid=id")
    _settings(b, index)
    _feed(b, table, index, table, b.pick("1", "id % 4 = 0", "id % 3 = 0"))


def fts5_through_view(b):
    table, view = _content(b), b.name("readable")
    body = b.pick("body", "body || ' seal'", "body || ' ' || mirror(body)")
    b.run(f"CREATE VIEW {view} AS SELECT id, {body} AS body FROM {table}")
    _feed(b, table, _search(b, "fts5", f"body, content={view.literal}, content_rowid=id"), view)


def fts5_contentless(b):
    table, index = _content(b), _search(b, "fts5", "body, content=''")
    _settings(b, index)
    if b.pick(True, False):
        _feed(b, table, index, table)
    else:
        _triggers(b, table, index)
        _fill(b, table)
        b.edits(table)


def _older_search(b, module, arguments):
    index = _search(b, module, arguments)
    b.check("index check", f"INSERT INTO {index} ({index}) VALUES ('integrity-check')")
    return index


def _older_inline(b, module, arguments):
    index = _older_search(b, module, arguments)
    _fill(b, index)
    b.edits(index)
    b.query("text", f"SELECT rowid, * FROM {index}")
    return index


def fts3(b):
    _older_inline(b, "fts3", b.pick("body", "body, tokenize=porter"))


def fts4(b):
    index = _older_inline(b, "fts4", b.pick("body", "body, prefix=2", "body, tokenize=unicode61", "body, order=desc"))
    b.run(f"INSERT INTO {index} ({index}) VALUES ('automerge=4')")
    b.query("settings", f"SELECT value FROM {Name(index.plain + '_stat')} WHERE id = 2")


def fts4_compressed(b):
    _older_inline(b, "fts4", "body, compress=mirror, uncompress=mirror")


def fts4_external(b):
    table = _content(b)
    index = _older_search(b, "fts4", f"body, content={table.literal}")
    add = f"INSERT INTO {index} (docid, body) VALUES (new.id, new.body);"
    remove = f"DELETE FROM {index} WHERE docid = old.id;"
    events = {"AFTER INSERT": add, "AFTER UPDATE": add, "BEFORE UPDATE": remove, "BEFORE DELETE": remove}
    for n, (event, body) in enumerate(events.items()):
        b.run(f"CREATE TRIGGER {b.name(f'sync{n}')} {event} ON {table} BEGIN {body} END")
    _fill(b, table)
    b.edits(table)


def rtree(b):
    """Its ids are the rowids of a table with no declared key."""
    table, tree = _content(b, "body TEXT"), b.name("spots")
    module, extra = b.pick(("rtree", ""), ("rtree_i32", ""), ("rtree", ", +label"))
    b.run(f"CREATE VIRTUAL TABLE {tree} USING {module}(id, west, east, south, north{extra})")
    _fill(b, table)
    into = f"INSERT INTO {tree} (id, west, east, south, north)"
    b.run(f"{into} SELECT rowid, rowid / 3.0, rowid + 1, rowid % 9, 10 FROM {table}")
    if extra:
        b.run(f"UPDATE {tree} SET label = 'spot ' || id")
    b.writes(f"{into} VALUES (1000 + :n, :n, :n + 1, 0, 1)", f"DELETE FROM {tree} WHERE id % 19 = :n")
    b.query("entries", f"SELECT * FROM {tree}")
    b.query("window", f"SELECT id FROM {tree} WHERE west > 5 AND south < 6")
    b.check("rtreecheck", f"SELECT nullif(rtreecheck({tree.literal}), 'ok')")


FEATURES = (
    fts5_inline,
    fts5_external,
    fts5_trigram,
    fts5_over_real,
    fts5_filtered,
    fts5_fed,
    fts5_through_view,
    fts5_contentless,
    fts3,
    fts4,
    fts4_compressed,
    fts4_external,
    rtree,
)
