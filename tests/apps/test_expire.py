import json
import time
from dataclasses import replace

import pytest

from maintd.config import display, load
from maintd.config.discovery import known
from maintd.config.settings import ExpireRule
from maintd.rows import expire
from maintd.sqlite import pacer
from tests.support import managed, stores
from tests.support.app import App
from tests.support.cli import maintd
from tests.support.managed import DAY, At

NEW = int(time.time())
OLD = NEW - 400 * DAY
CHATS = f"CREATE TABLE chat (id INTEGER PRIMARY KEY, at, pinned); INSERT INTO chat VALUES (1, {OLD}, 0), (2, {NEW}, 0);"
RULE = ExpireRule("chat", "at", "s", 90 * DAY)


@pytest.fixture
def app(tmp_path):
    with App(tmp_path / "app.db") as holder:
        holder.script("PRAGMA journal_mode=WAL")
        yield holder


@pytest.fixture
def prune(app, tmp_path, make_target):
    def run(*rules, **options):
        result = managed.run(make_target(tmp_path / "app.db", expire=rules or (RULE,)), "prune", **options)["prune"]
        assert app.sql("PRAGMA foreign_key_check") == []
        return result

    return run


def ids(app, table="chat"):
    return [row[0] for row in app.sql(f"SELECT * FROM {table} ORDER BY 1")]


@pytest.mark.parametrize(
    ("key", "chats", "children"),
    [
        ("ON DELETE CASCADE", [2], [(2,)]),
        ("NOT NULL", [2], [(2,)]),
        ("", [1, 2], [(1,), (2,)]),
        ("ON DELETE SET NULL", [2], [(None,), (2,)]),
        ("ON DELETE RESTRICT", [1, 2], [(1,), (2,)]),
        ("ON DELETE SET NULL NOT NULL", [1, 2], [(1,), (2,)]),
    ],
)
def test_each_kind_of_key(app, prune, key, chats, children):
    app.script(f"{CHATS} CREATE TABLE child (chat REFERENCES chat {key}); INSERT INTO child VALUES (1), (2)")
    prune()
    assert (ids(app), app.sql("SELECT * FROM child")) == (chats, children)


@pytest.mark.parametrize(
    ("setting", "key", "chats", "children"),
    [
        ("spare", "NOT NULL", [1, 2], [(1,), (2,)]),
        ("spare", "ON DELETE CASCADE", [2], [(2,)]),
        ("cascade", "", [2], [(2,)]),
        ("cascade", "ON DELETE RESTRICT", [1, 2], [(1,), (2,)]),
        ("unlink", "", [2], [(None,), (2,)]),
        ("unlink", "NOT NULL", [2], [(2,)]),
    ],
)
def test_the_references_setting_decides_for_keys_without_an_action(app, prune, setting, key, chats, children):
    app.script(f"{CHATS} CREATE TABLE child (chat REFERENCES chat {key}); INSERT INTO child VALUES (1), (2)")
    prune(replace(RULE, references=setting))
    assert (ids(app), app.sql("SELECT * FROM child")) == (chats, children)


def test_a_chain_stays_with_a_word_on_the_setting_until_that_unlinks_it(app, prune):
    app.script(f"""CREATE TABLE chat (id INTEGER PRIMARY KEY, at, previous REFERENCES chat);
        INSERT INTO chat VALUES (1, {OLD}, NULL), (2, {OLD}, 1), (3, {NEW}, 2), (4, {NEW}, 3)""")
    assert all(words in prune().summary for words in ("chat.previous", 'references = "unlink"'))
    assert "references" not in prune(replace(RULE, references="unlink")).summary
    assert app.sql("SELECT id, previous FROM chat") == [(3, None), (4, 3)]


@pytest.mark.parametrize(
    ("count", "at", "words"),
    [(2, NEW - 978_307_200, "Apple"), (100, OLD, "all 100 dated rows")],
    ids=["apple-epoch", "all-old"],
)
def test_a_rule_that_would_empty_its_table_waits_to_be_confirmed(app, prune, count, at, words):
    app.script(f"""CREATE TABLE chat (id INTEGER PRIMARY KEY, at);
        WITH n (i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < {count}) INSERT INTO chat SELECT i, {at} FROM n""")
    result = prune()
    assert (result.status, words in result.summary, len(ids(app))) == ("deferred", True, count)
    prune(replace(RULE, keep_where="false"))
    assert ids(app) == []


@pytest.mark.parametrize(
    "zone", [".123456789 +0000 UTC", ".5 +0200 CEST m=+12.5", " -0500 EST", "+0200", "+02", " UTC"]
)
def test_times_as_other_languages_print_them(app, prune, zone):
    app.sql("CREATE TABLE chat (id INTEGER PRIMARY KEY, at)")
    app.sql(
        "INSERT INTO chat VALUES (1, datetime('now', '-92 days') || ?1), (2, datetime('now', '-88 days') || ?1)", zone
    )
    prune(replace(RULE, unit="iso"))
    assert ids(app) == [2]


@pytest.mark.parametrize(
    "index",
    [
        "CREATE VIEW v AS SELECT * FROM chat; CREATE VIRTUAL TABLE f USING fts5(at, content=v, content_rowid=id)",
        "CREATE VIRTUAL TABLE f USING fts4(at, content=chat)",
        "CREATE VIRTUAL TABLE f USING fts5(at, content=''); "
        "CREATE TRIGGER i AFTER INSERT ON chat BEGIN INSERT INTO f (rowid, at) VALUES (new.id, new.at); END",
    ],
)
def test_a_rule_that_would_break_an_index_is_refused_and_the_others_go_on(app, prune, index):
    app.script(f"{CHATS} CREATE TABLE other AS SELECT * FROM chat; {index}")
    assert "would break" in prune(RULE, replace(RULE, table="other"), expect=2).summary
    assert (ids(app), ids(app, "other")) == ([1, 2], [2])


def test_odd_names_and_keys_and_what_is_archived(app, prune, tmp_path):
    app.script("""
        CREATE TABLE "order" ("group" TEXT COLLATE NOCASE, n BLOB, "last used", PRIMARY KEY ("group", n)) WITHOUT ROWID;
        CREATE TABLE "line item" (id TEXT PRIMARY KEY, g NOT NULL, n NOT NULL, FOREIGN KEY (g, n) REFERENCES "order");
        CREATE TABLE note (item REFERENCES "line item" (id) ON DELETE CASCADE, text);
        INSERT INTO "order" VALUES ('a', x'00', '2020-01-01T10:00:00Z'), ('a', x'01', datetime()), ('b', 1, NULL);
        INSERT INTO "line item" VALUES ('old', 'A', x'00'), ('new', 'a', x'01');
        INSERT INTO note VALUES ('old', 'a dunnart'), ('new', 'stays');
    """)
    rule = ExpireRule("ORDER", "Last Used", "iso", 90 * DAY)
    planned = prune(rule, dry_run=True).figures["deleted"]
    assert prune(rule).figures["deleted"] == planned == {"order": 1, "line item": 1, "note": 1}
    assert ids(app, '"line item"') == ids(app, "note") == ["new"]
    where = ("--db", tmp_path / "app.db")
    assert {entry["id"] for entry in maintd("archive", "list", "--json", *where).json["entries"]} == set(planned)
    assert [hit["id"] for hit in maintd("archive", "search", "dunnart", "--json", *where).json["hits"]] == ["note"]
    assert json.loads(maintd("archive", "export", "order", *where).out)["n"] == {"base64": "AA=="}


@pytest.mark.parametrize("action", ["CASCADE", "NO ACTION", "RESTRICT"])
def test_a_kept_descendant_spares_its_ancestors(app, prune, action):
    app.script(f"""
        CREATE TABLE chat (id INTEGER PRIMARY KEY, at, pinned, parent REFERENCES chat ON DELETE {action});
        INSERT INTO chat VALUES (1, {OLD}, 0, NULL), (2, {OLD}, 0, 1), (3, {NEW}, 0, 2), (4, {OLD}, 0, 1),
            (5, {OLD}, 0, NULL), (6, {OLD}, 1, 5), (7, {OLD}, NULL, NULL), (8, {OLD}, 0, 7), (9, {OLD}, 0, 9);
    """)
    assert prune(replace(RULE, keep_where="chat.pinned = 1 -- why")).figures["spared"] == {
        "keep_where": 1,
        "referenced": 3,
    }
    assert ids(app) == [1, 2, 3, 5, 6]


def test_a_cycle_of_keys(app, prune):
    app.script(f"""
        CREATE TABLE chat (id INTEGER PRIMARY KEY, at, last REFERENCES message);
        CREATE TABLE message (id INTEGER PRIMARY KEY, chat NOT NULL REFERENCES chat);
        INSERT INTO chat VALUES (1, {OLD}, 10), (2, {NEW}, 20); INSERT INTO message VALUES (10, 1), (20, 2);
    """)
    prune()
    assert (ids(app), ids(app, "message")) == ([2], [20])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"unit": "ms"}, 'look like unit = "s"'),
        ({"unit": "iso"}, "implausible"),
        ({"table": "chats"}, "'chats'"),
        ({"column": "when"}, "'when'"),
        ({"keep_where": '"pined" = 1'}, "pined"),
        ({"keep_where": "0); DELETE FROM chat; SELECT (1"}, "not one expression"),
        ({"keep_where": "0) OR (1"}, "not one expression"),
        ({"keep_where": "pinned = ?"}, "keep_where"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(app, prune, change, words):
    app.script(CHATS)
    assert words in prune(replace(RULE, **change), expect=2).summary
    assert ids(app) == [1, 2]


@pytest.mark.parametrize(
    "write",
    [f"UPDATE chat SET at = {NEW} WHERE id = 1", "INSERT INTO child VALUES (1, 'late')", "UPDATE child SET t = 2"],
)
def test_what_changed_since_the_backup_stays(app, prune, write):
    app.script(f"""{CHATS} INSERT INTO chat VALUES (3, {OLD}, 0);
        CREATE TABLE child (chat REFERENCES chat ON DELETE CASCADE, t); INSERT INTO child VALUES (1, 1)""")
    assert prune(control=At("pruning", lambda: app.sql(write))).figures["spared"] == {"changed_since_backup": 1}
    assert ids(app) == [1, 2]


LARGE = f"""{CHATS}
    CREATE TABLE part (id INTEGER PRIMARY KEY, chat REFERENCES chat ON DELETE CASCADE, data);
    WITH n (i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 30) INSERT INTO part SELECT i, 1, zeroblob(1e5) FROM n;
"""


@pytest.mark.parametrize("revived", [False, True])
def test_a_large_row_goes_in_pieces_and_returns_if_it_is_used(app, prune, monkeypatch, revived):
    app.script(LARGE)
    seen = []

    def between_slices(self):
        seen.append(len(ids(app, "part")))
        if revived and seen[-1] < 20:
            app.sql("UPDATE chat SET at = ?", NEW)

    monkeypatch.setattr(pacer, "WORK_S", 0)
    monkeypatch.setattr(pacer.Pacer, "rest", between_slices)
    prune()
    assert max(abs(a - b) for a, b in zip(seen, seen[1:], strict=False)) * 1e5 < 2 * expire.STEP_BYTES  # noqa: RUF007
    assert (ids(app), len(ids(app, "part"))) == (([1, 2], 30) if revived else ([2], 0))


@pytest.mark.parametrize(("index", "steps"), [("", [3, 2, 1]), ("CREATE INDEX i ON child (chat)", [3, 1])])
def test_steps_shrink_where_a_key_has_no_index(app, prune, monkeypatch, index, steps):
    app.script(f"""{CHATS} INSERT INTO chat VALUES (3, {OLD}, 0); CREATE TABLE child (chat REFERENCES chat);
        WITH n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5e4) INSERT INTO child SELECT 2 FROM n;
        {index}""")
    seen = {}
    monkeypatch.setattr(pacer, "WORK_S", 0)
    monkeypatch.setattr(pacer.Pacer, "rest", lambda self: seen.setdefault(len(ids(app))))
    prune()
    assert list(seen) == steps


def test_a_large_row_that_its_own_deletion_would_revive_is_left_whole(app, prune):
    app.script(f"{LARGE} CREATE TRIGGER touch AFTER DELETE ON part BEGIN UPDATE chat SET at = {NEW}; END")
    assert prune().figures["spared"] == {"too_large_to_split": 1}
    assert len(ids(app, "part")) == 30


def test_search_indexes_stay_in_step_by_the_applications_nul_rule(app, prune):
    app.script("""
        CREATE TABLE chat (id INTEGER PRIMARY KEY, at, text);
        CREATE VIRTUAL TABLE found USING fts5(text, content=chat, content_rowid=id, tokenize=trigram);
        CREATE TRIGGER i AFTER INSERT ON chat BEGIN INSERT INTO found (rowid, text) VALUES (new.id, new.text); END;
    """)
    for row in ((1, OLD, "before\0and a long way after"), (2, NEW, "before")):
        app.sql("INSERT INTO chat VALUES (?, ?, ?)", *row)
    assert "would break" in prune(expect=2).summary
    app.script("""CREATE TRIGGER d AFTER DELETE ON chat BEGIN
        INSERT INTO found (found, rowid, text) VALUES ('delete', old.id, old.text); END""")
    prune()
    app.sql("INSERT INTO found (found, rank) VALUES ('integrity-check', 1)")
    assert app.sql("SELECT rowid FROM found('before')") == [(2,)]


def test_in_a_hermes_store_rules_cover_the_other_tables(make_store, make_target):
    store = make_store(stores.NEWER, sessions=0, messages=0)
    with App(store) as hermes:
        managed.add_session(hermes, "old", 100)
        hermes.sql("INSERT INTO gateway_heartbeats VALUES ('b', 1, ?1, ?1)", OLD)
    managed.run(make_target(store, expire=(ExpireRule("Sessions", "started_at", "s", DAY),)), "prune", expect=2)
    target = make_target(store, expire=(ExpireRule("gateway_heartbeats", "last_heartbeat", "s", DAY),))
    assert managed.run(target)["prune"].figures["deleted"] == {"sessions": 1, "messages": 1, "gateway_heartbeats": 1}


@pytest.mark.parametrize(
    ("name", "table", "columns", "old", "new", "key"),
    [
        ("opencode", "session", "time_updated", OLD * 1000, NEW * 1000, "ON DELETE CASCADE"),
        ("goose", "sessions", "updated_at", "'2020-01-01 10:00:00'", "datetime()", "NOT NULL"),
        ("open-webui", "chat", "updated_at, pinned, archived, share_id", OLD, NEW, "ON DELETE CASCADE"),
        ("crush", "sessions", "updated_at", OLD, NEW, "ON DELETE CASCADE"),
    ],
)
def test_the_rules_that_add_offers(app, prune, configure, name, table, columns, old, new, key):
    rules = [rule for rule in known.applications()[name].expire if rule["table"] == table]
    example = configure(display.database_entry({"path": "/app.db", "expire": rules}))
    app.script(f"""
        CREATE TABLE {table} (id TEXT PRIMARY KEY, {columns});
        CREATE TABLE said (owner REFERENCES {table} (id) {key});
        INSERT INTO {table} (id, {columns.split(",")[0]}) VALUES ('old', {old}), ('new', {new});
        INSERT INTO said VALUES ('old'), ('new');
    """)
    (target,) = load(example).targets
    prune(*target.expire)
    assert ids(app, table) == ids(app, "said") == ["new"]


def test_a_time_may_be_an_expression(app, prune):
    app.script(f"""
        CREATE TABLE event (id INTEGER PRIMARY KEY, data);
        INSERT INTO event VALUES (1, '{{"time": {OLD}}}'), (2, '{{"time": {NEW}}}'), (3, '{{}}');
    """)
    assert "not one expression" in prune(ExpireRule("event", "(1)) OR ((1)", "s", DAY), expect=2).summary
    prune(ExpireRule("event", "(data ->> '$.time')", "s", DAY))
    assert ids(app, "event") == [2, 3]


@pytest.mark.parametrize("test", ["chat = old.id", "(OLD.rowid == [part].Chat)"])
def test_rows_that_a_trigger_deletes_go_into_the_archive_and_come_back(app, prune, tmp_path, test):
    app.script(f"""{CHATS} CREATE TABLE part (chat, body); INSERT INTO part VALUES (1, 'kestrel'), (2, 'hello');
        CREATE TRIGGER tidy AFTER DELETE ON chat BEGIN DELETE FROM part WHERE {test}; END""")
    assert prune().figures["deleted"] == {"chat": 1, "part": 1}
    maintd("restore", "--session", "chat:1", "--db", tmp_path / "app.db")
    assert app.sql("SELECT * FROM part") == [(1, "kestrel"), (2, "hello")]


@pytest.mark.parametrize(
    "triggers",
    [
        "AFTER DELETE ON chat BEGIN DELETE FROM part WHERE chat <= old.id; END",
        "AFTER DELETE ON chat BEGIN DELETE FROM part WHERE chat = old.id OR chat IS NULL; END",
        "AFTER DELETE ON chat WHEN old.pinned BEGIN DELETE FROM part WHERE chat = old.id; END",
        """AFTER DELETE ON chat BEGIN UPDATE part SET chat = NULL WHERE chat = old.id; END;
        CREATE TRIGGER sweep AFTER UPDATE ON part BEGIN DELETE FROM part WHERE chat IS NULL; END""",
    ],
)
def test_a_rule_is_left_out_if_a_trigger_would_delete_what_the_archive_lacks(app, prune, triggers):
    app.script(f"{CHATS} CREATE TABLE part (chat); INSERT INTO part VALUES (1); CREATE TRIGGER tidy {triggers}")
    assert "would delete rows of part" in prune().figures["left_out"]["chat"]
    assert (ids(app), ids(app, "part")) == ([1, 2], [1])
