"""`log`, and the rows of `diff`."""

import re
import shlex
import time

import pytest

from maintd.past import log, timeline
from maintd.points import append
from tests.support import managed
from tests.support.app import App

TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\S*"


def counts(change):
    return {table["name"]: (table["added"], table["changed"], table["removed"]) for table in change["tables"]}


def bodies(found):
    return [version["row"] and version["row"]["body"] for version in found["versions"]]


def test_routine_is_folded_the_unusual_is_marked_and_every_time_pastes_back(notes):
    notes.keep()
    for number in range(4):
        notes.keep(f"INSERT INTO notes (body) VALUES ('more'); UPDATE notes SET topic = 'edit {number}' WHERE id = 1")
    notes.keep("UPDATE notes SET body = ''")
    notes.keep("UPDATE notes SET body = 'again' WHERE id = 2")
    changes = notes.log()["changes"]
    assert [counts(change)["notes"] for change in changes] == [*[(1, 1, 0)] * 4, (0, 54, 0), (0, 1, 0)]
    assert [change["unusual"] for change in changes if change["unusual"]] == [["mass edit: 54 of 54 rows of notes"]]

    shown = notes.run("log").out
    assert "notes: 4 added, 4 changed (4 changes)" in shown and "changes)" not in notes.run("log", "--all").out
    blank = "SELECT count(*) FROM notes WHERE body = ''"
    for times in (re.findall(TIME, re.search(r"(?m)^!.*", shown)[0]), [changes[4]["before"], changes[4]["at"]]):
        assert [notes.rows(at, blank) for at in times] == [[(0,)], [(54,)]]
    command = shlex.split(re.search(r"maintd (diff .*) --db", shown)[1])
    assert 'notes:1  changed  body: "note n1" -> ""' in notes.run(*command).out
    assert [change["at"] for change in notes.log("--since", changes[4]["at"])["changes"]] == [changes[5]["at"]]


def test_what_the_application_always_does_is_routine(notes, monkeypatch):
    monkeypatch.setattr(log, "_HABIT", 3)
    notes.keep("CREATE TABLE gauges (n); INSERT INTO gauges VALUES (1), (2), (3)")
    for _ in range(3):
        notes.keep("UPDATE gauges SET n = n + 1")
    notes.keep("DELETE FROM gauges")
    assert [change["unusual"] for change in notes.log()["changes"]] == [
        [],
        [],
        [],
        ["mass deletion: 3 of 3 rows of gauges"],
    ]


def test_a_new_chain_a_vacuum_and_a_replace_change_no_more_than_they_do(notes, monkeypatch):
    monkeypatch.setattr(log, "_ROWS_AT_ONCE", 7)
    notes.keep("CREATE TABLE tags (name TEXT PRIMARY KEY, n); INSERT INTO tags VALUES ('a', 1), ('b', 2), ('c', 3)")
    notes.keep("DELETE FROM tags WHERE name = 'a'; REPLACE INTO tags VALUES ('b', 5); VACUUM")
    monkeypatch.setattr(append.ChainEnd, "wants_base", True)
    notes.keep("DELETE FROM notes WHERE id = 3; UPDATE notes SET body = 'edited' WHERE id = 4")
    notes.keep("DROP TABLE tags; ALTER TABLE notes ADD price REAL DEFAULT 3")
    changes = notes.log()["changes"]
    assert [counts(change) for change in changes] == [{"tags": (0, 1, 1)}, {"notes": (0, 1, 1)}, {"tags": (0, 0, 2)}]
    assert [change["schema_changed"] for change in changes] == [False, False, True]
    assert changes[2]["unusual"] == ["schema changed: notes", "schema removed: tags"]
    assert bodies(notes.log("notes:4")) == ["note n4", "edited"]
    assert [version["row"] for version in notes.log("tags:b")["versions"]] == [
        {"name": "b", "n": 2},
        {"name": "b", "n": 5},
        None,
    ]
    notes.keep("UPDATE notes SET price = 4 WHERE id = 6")
    time.sleep(1)  # a chain's name has only the second
    (short,) = notes.log("notes:5", "--since", "latest")["versions"]
    assert repr(short["row"]["price"]) == "3.0", "its record ends before that column"
    assert repr(notes.log("notes:6")["versions"][-1]["row"]["price"]) == "4.0", "it is stored as an integer"


def test_backups_take_their_place_among_the_points(notes, monkeypatch):
    def edit(body, job):
        return notes.keep(f"UPDATE notes SET body = '{body}' WHERE id = 2", job)

    first = edit("one", "backup")
    assert notes.log()["changes"] == []
    for body, job in (("two", "backup"), ("three", "capture"), ("four", "backup"), ("three", "capture")):
        edit(body, job)
    notes.keep("INSERT INTO notes (body) VALUES ('new'); UPDATE notes SET body = 'five' WHERE id = 2")
    edit("six", "backup")
    versions = notes.log("notes:2")
    assert bodies(versions)[-2:] == ["five", "six"] and bodies(versions)[:4] == ["one", "two", "three", "four"]
    for version in versions["versions"]:
        assert notes.rows(version["at"], "SELECT body FROM notes WHERE id = 2") == [(version["row"]["body"],)]
    assert [change["at"] for change in notes.log()["changes"]] == [
        version["at"] for version in versions["versions"][1:]
    ]

    monkeypatch.setattr(timeline, "_QUICK_BYTES", 0)
    quick = notes.log("notes:2")
    assert (bodies(quick), quick["backups_not_read"]) == (["three", "five", "six"], 3)
    assert "3 backups. --backups reads all" in notes.run("log").out
    assert "--backups also reads 3 large backups" in notes.refusal("log", "notes:99")
    assert "Nothing is kept from before" in notes.run("log", "--since", "300 days ago").out
    assert bodies(notes.log("notes:2", "--since", first))[:2] == ["one", "two"]
    assert notes.log("notes:2", "--backups") == versions


def test_nothing_from_before_a_backup_is_shown_since_that_backup(notes):
    notes.keep()
    time.sleep(1)  # a chain's name has only the second
    backup = notes.keep("DELETE FROM notes WHERE id > 10", "backup")
    notes.keep("UPDATE notes SET body = 'edited' WHERE id = 1")
    assert [counts(change) for change in notes.log("--since", backup)["changes"]] == [{"notes": (0, 1, 0)}]


@pytest.mark.parametrize("is_kept_before", [True, False])
def test_a_row_that_is_only_written_again_with_an_added_column_has_not_changed(notes, is_kept_before):
    if is_kept_before:
        notes.keep()
    notes.keep("ALTER TABLE notes ADD mood DEFAULT 'fine'")
    notes.keep("UPDATE notes SET mood = iif(id = 7, 'sad', mood), topic = iif(id = 8, 'other', topic)")
    assert counts(notes.log()["changes"][-1]) == {"notes": (0, 2, 0)}


def test_damage_is_named_and_the_rest_is_shown(notes, tmp_path):
    notes.keep()
    notes.keep("DELETE FROM notes WHERE id = 1")
    notes.keep("UPDATE notes SET body = hex(randomblob(500)) WHERE id = 2")
    (segment,) = tmp_path.rglob("*.open")
    data = bytearray(segment.read_bytes())
    data[-50] ^= 1
    segment.write_bytes(data)
    found = notes.log(expect=1)
    assert [counts(change) for change in found["changes"]] == [{"notes": (0, 0, 1)}]
    assert "is damaged" in found["unreadable"][0]


def test_a_row_is_named_by_whatever_key_it_has(notes):
    assert "stores a point" in notes.refusal("log")
    notes.keep("""
        CREATE TABLE "a:b" (body, kind TEXT, place INTEGER, PRIMARY KEY (place, kind)) WITHOUT ROWID;
        INSERT INTO "a:b" VALUES ('composite', 'x, y', 7), ('other', 'x', 7);
        CREATE TABLE users (name TEXT COLLATE NOCASE PRIMARY KEY, body); INSERT INTO users VALUES ('Ada:1', 'caseless');
        CREATE TABLE files (id BLOB PRIMARY KEY, body); INSERT INTO files VALUES (x'00ff', CAST(x'61ff' AS TEXT));
        CREATE TABLE codes (id TEXT PRIMARY KEY, body); INSERT INTO codes VALUES ('007', 'text'), ('7', 'not it');
        CREATE TABLE bare (body); INSERT INTO bare VALUES ('first'), ('second');
    """)
    names = {
        '"a:b":7, "x, y"': "composite",
        "USERS:ada:1": "caseless",
        "files:00FF": "a\ufffd",
        "codes:007": "text",
        "bare: 2": "second",
    }
    for job in ("capture", "backup"):
        notes.keep(job=job)
        assert {name: bodies(notes.log(name)) for name in names} == {name: [body] for name, body in names.items()}
    assert "Did you mean `notes`?" in notes.refusal("log", "note:1")
    assert "Its key is place,kind" in notes.refusal("log", '"a:b":7')
    assert "notes has no row 99999999999999999999" in notes.refusal("log", "notes:99999999999999999999")
    assert "TABLE:KEY" in notes.refusal("log", "notes")


def test_a_conversation_is_followed_to_its_removal_and_no_text_forges_a_line(empty, database):
    hermes, forged = database(empty), "x\n! 2020-01-01 00:00:00  forged\x1b[2J"
    with App(empty) as app:
        managed.add_session(app, "plans-1", 1, texts=["one"], title=forged)
        managed.add_session(app, "plans-2", 1, texts=["other"])
        start = hermes.keep()
        managed.add_message(app, "plans-1", forged)
        hermes.keep("UPDATE messages SET content = 'edited' WHERE content = 'one'")
    hermes.keep("DELETE FROM messages WHERE session_id = 'plans-1'; DELETE FROM sessions WHERE id = 'plans-1'")
    versions = hermes.log("--session", "plans-1")["versions"]
    texts = [version["row"] and version["row"]["content"] for version in versions if version["table"] == "messages"]
    assert texts == ["one", "edited", forged, None, None]
    assert hermes.log("--session", forged)["versions"] == versions
    assert "fits 2 sessions" in hermes.refusal("log", "--session", "plans")
    assert "no session 'nothing'" in hermes.refusal("log", "--session", "nothing")
    assert hermes.log()["changes"][-1]["unusual"] == [f"1 conversation removed: plans-1 ({forged})"]
    for command in (["log"], ["log", "--session", "plans-1"], ["diff", "--rows", start]):
        shown = hermes.run(*command).out
        assert "forged" in shown and "\x1b" not in shown and "\n! 2020" not in shown


def test_a_prune_is_not_taken_for_an_accident(store, database):
    hermes = database(store)
    hermes.keep()
    hermes.run("run-now", "prune")
    hermes.keep()
    shown = hermes.run("log").out
    assert "(maintd ran prune)" in shown and "conversations removed" in shown and "revert" not in shown


def test_diff_shows_rows_before_and_after(notes):
    before = notes.keep("CREATE TABLE loose (id TEXT PRIMARY KEY, n); INSERT INTO loose VALUES (NULL, 1), (NULL, 2)")
    notes.keep("""
        UPDATE notes SET body = x'00' WHERE id = 1; DELETE FROM notes WHERE id > 1;
        INSERT INTO notes VALUES (99, 'new', 1);
        DELETE FROM loose WHERE n = 1; ALTER TABLE loose ADD more; CREATE TABLE fresh AS SELECT 7 AS n
    """)
    (found,) = notes.run("diff", "--rows", before, "--json").json["databases"]
    assert counts(found) == {"fresh": (1, 0, 0), "loose": (0, 0, 1), "notes": (1, 1, 49)}
    rows = {(row["table"], row["key"]): (row["before"], row["after"]) for row in found["rows"]}
    assert len(rows) == 53
    assert rows["fresh", "1"] == (None, {"rowid": 1, "n": 7})
    assert rows["loose", "None"] == ({"id": None, "n": 1}, None)
    assert [row["body"] for row in rows["notes", "1"]] == ["note n1", {"base64": "AA=="}]
    shown = notes.run("diff", "--rows", "--table", "NOTES", before, "latest").out
    assert "and 31 more in notes" in shown and "fresh:1" not in shown
    assert "The tables are" in notes.refusal("diff", "--table", "nothing", before)
