"""`maintd find`, and the commands that it prints, pasted."""

import shlex
import shutil

import pytest

from maintd import runner
from maintd.config.settings import BackupSettings
from maintd.control import Control
from maintd.past import finding
from tests.support import copies, managed, points, remotes
from tests.support.app import App, script, sql
from tests.support.cli import in_terminal, maintd
from tests.support.managed import add_session


def find(target, text, remote=False):
    return runner.consult(target, Control(), lambda visit: finding.find(visit, text, 20, remote=remote))


def paste(command, *more):
    return maintd(*shlex.split(command)[1:], *more)


def places(match):
    return [place.kind for place in match.copies]


@pytest.mark.parametrize("job", ["backup", "capture"])
def test_the_wrong_conversation_is_deleted_found_by_a_word_and_resumed(home, tmp_path, job):
    store, config = home / "my chats" / "state.db", tmp_path / "other.toml"
    store.parent.mkdir()
    config.write_text(f'backup.dir = "{tmp_path}/copies"\n[[database]]\npath = "{store}"')
    with App(store).open_hermes() as app:
        app.python("hermes.create_session('other', 'cli'); hermes.append_message('other', 'user', 'hello')")
        maintd("run-now", job, "--config", config)
        app.python("""
            hermes.create_session('c4f1', 'cli')
            hermes.set_session_title('c4f1', 'Heating')
            hermes.append_message('c4f1', 'user', 'the boiler is a Kestrel')
            hermes.append_message('c4f1', 'assistant', 'noted')
            hermes.create_session('task', 'cli', parent_session_id='c4f1', model_config={'_delegate_from': 'c4f1'})
            hermes.append_message('task', 'user', 'find its manual')
        """)
        maintd("run-now", job, "--config", config)
        app.python("hermes.delete_session('c4f1')")
        assert app.sql("SELECT id FROM sessions") == [("other",)]
        maintd("run-now", job, "--config", config)

        seen = in_terminal("find", "a", "KESTREL", "--config", config)
        assert all(word in seen for word in ("c4f1", "Heating", "the boiler is a Kestrel", "Only in"))
        in_terminal(*shlex.split(seen.partition("To get it back: ")[2].splitlines()[0])[1:])
        assert app.python("result = [m['content'] for m in hermes.get_messages('task')]") == ["find its manual"]
        assert "c4f1" in app.python("result = [session['id'] for session in hermes.list_sessions_rich()]")
        resumed = app.python("""
            hermes.append_message('c4f1', 'user', 'and the pump?')
            result = [message['content'] for message in hermes.get_messages_as_conversation('c4f1')]
        """)
        assert resumed == ["the boiler is a Kestrel", "noted", "and the pump?"]
        assert app.python("result = hermes.search_messages('kestrel')[0]['session_id']") == "c4f1"
    again = maintd("find", "kestrel", "--config", config)
    assert "To get it back" not in again.out and again.err == ""
    assert not [file for file in (home / ".local").rglob("*") if file.is_file() and b"Kestrel" in file.read_bytes()]


def test_text_stays_text(hermes, empty, make_target):
    target = make_target(empty)
    add_session(hermes, "odd", 1, texts=['100% it\'s "a_b" (x)', "Grüße,\nÉMILE"], title="Été")
    add_session(hermes, "20260301_c4f1", 1, texts=["100 percent aXb"])
    calls = r"""[{"function": {"arguments": "{\"command\": \"echo \\\"Zo\\u00eb\\\"\"}"}}]"""
    hermes.sql("UPDATE messages SET tool_calls = ? WHERE id = 1", calls)
    for text in ("100%", "a_b", "IT'S \"A", "(x)", "GRÜSSE, e\u0301mile", " été ", 'echo "zoë"'):
        assert [match.id for match in find(target, text).matches] == ["odd"], text
    assert [match.id for match in find(target, "C4F1").matches] == ["20260301_c4f1"]
    assert find(target, "a.b").matches == []
    maintd("find", " ", expect=2)


def test_rows_of_another_database(tmp_path, make_target):
    target = make_target(tmp_path / "notes.db")
    tags = "CREATE TABLE tags (a, b, PRIMARY KEY (a, b)) WITHOUT ROWID; CREATE INDEX by_b ON tags (b);"
    points.capture(target, f"{points.NOTES} {tags} UPDATE notes SET body = 'a quokka' WHERE id IN (3, 7)")
    managed.run(target, "backup")
    points.capture(target, "DELETE FROM notes WHERE id = 7; INSERT INTO tags VALUES (1, CAST('Quokka' AS BLOB))")
    points.capture(target, "DELETE FROM tags; ALTER TABLE notes ADD COLUMN later")
    found = {(match.id, match.row[0]): match for match in find(target, "quokka").matches}
    assert {key: places(match) for key, match in found.items()} == {
        ("notes", "7"): ["points", "backup"],
        ("tags", "1"): ["points"],
        ("notes", "3"): ["live", "points", "backup"],
    }
    assert [match.lost for match in found.values()] == [True, True, False]
    paste(found["notes", "7"].commands[0], "--yes")
    assert sql(target.path, "SELECT id FROM notes WHERE body = 'a quokka'") == [(3,), (7,)]


def test_what_cannot_be_read_is_named_and_the_rest_is_searched(empty, make_target):
    target = make_target(empty)
    with App(empty) as app:
        add_session(app, "old", 100, texts=["a wombat"])
    managed.run(target, "prune")
    copies.backups(target)[0].path.write_bytes(b"rotten")
    found = find(target, "wombat")
    assert (places(found.matches[0]), len(found.unreadable), found.exit_code) == (["archive"], 1, 1)
    script(empty, "PRAGMA wal_checkpoint(TRUNCATE)")
    empty.write_bytes(empty.read_bytes()[:100] + bytes(20_000))
    assert "old" in maintd("find", "wombat", expect=3).out
    maintd("status", expect=3)
    points.lose(empty)
    assert (find(target, "wombat").total, find(target, "wombat").exit_code) == (1, 3)


def test_the_remote_is_not_denied(empty, make_target, tmp_path, monkeypatch, configure):
    remotes.put_on_path(monkeypatch)
    (remote := tmp_path / "remote").mkdir()
    configure(f'backup.offsite = "{remote}"')
    target = make_target(empty, backup=BackupSettings(offsite=str(remote)))
    with App(empty) as app:
        add_session(app, "old", 100, texts=["a wombat"])
    points.capture(target)
    managed.run(target, "prune")
    assert find(target, "wombat").remote is None
    shutil.rmtree(copies.folder(target))
    found = find(target, "wombat")
    assert not found.matches and all(f"1 {kind}" in found.remote for kind in ("backup", "archive", "point chain"))
    assert "--offsite" in maintd("archive", "search", "wombat").out
    (match,) = find(target, "wombat", remote=True).matches
    assert places(match) == ["points", "backup", "archive"]
    paste(match.commands[0])
    assert sql(empty, "SELECT content FROM messages") == [("a wombat",)]
