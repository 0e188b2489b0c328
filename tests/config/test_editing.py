"""The user's file keeps its comments, order and meaning through every change."""

import re

import pytest

from maintd.config import editing, load
from maintd.errors import UsageError

SPLIT = """# top
backup.keep_last = 9 # nine

# about a
[[database]]
path = "/a.db"
# inside a
stop_command = ["sh", '''
[prune]
''']
start_command = ["true"]
[database.prune]
older_than = "never"

# about prune
[prune]
archive = false

# about b
[[database]]
path = "/b.db" # the shop
# end"""
LAYOUTS = {
    "split": SPLIT,
    "inline": '# top\ndatabase = [{path = "/a.db"}, {path = "/b.db"}]\nbackup = { keep_last = 9 }\n',
    "section": '[backup] # mine\nkeep_last = 9\n\n# a\n[[ database ]]\npath = "/a.db"\n[[database]]\npath = "/b.db"',
    "own section": 'backup.keep_last=9\n[[database]]\npath="/a.db"\n[[database]]\npath="/b.db"\nbackup.keep_daily=1\n',
}


@pytest.mark.parametrize("text", LAYOUTS.values(), ids=LAYOUTS)
def test_every_change_keeps_the_rest(configure, text):
    file = configure(text)
    with editing.changing(load()) as settings:
        settings.add_database({"path": "/c.db", "name": "c"})
        settings.set_in_database(1, "name", "shop")
        settings.set_in_database(0, "prune.sources", {"a b": "1d"})
        settings.set_in_database(1, "backup.keep_monthly", 2)
        settings.set_in_database(1, "expire", [{"table": "t", "column": "c", "unit": "s", "older_than": "1d"}])
        settings.set_in_database(1, "upkeep", False)
        settings.remove_database(0)
        settings.set("backup", "offsite", "cloud:x")
    found = [(t.name, t.backup.keep_last, t.backup.offsite, bool(t.prune.older_than_s)) for t in load().targets]
    assert found == [("shop", 9, "cloud:x", True), ("c", 9, "cloud:x", True)]
    assert [(t.backup.keep_monthly, len(t.expire), t.upkeep) for t in load().targets] == [(2, 1, False), (0, 0, True)]
    assert re.findall("#.*", file.read_text()) == re.findall("#.*", text)


@pytest.mark.parametrize("text", ["", "[database]\npath = '/a.db'", "[prune.sources]\ncron = '1d'", "database = []"])
def test_a_file_with_little_in_it(configure, text):
    configure(text)
    before = len(load().targets)
    with editing.changing(load()) as settings:
        settings.add_database({"path": "/c.db"})
        settings.set("prune", "archive", False)
    assert [target.prune.archive for target in load().targets] == [False] * (before + 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_linked_file_from_another_editor(configure, home, encoding):
    real, link = home / "dotfiles.toml", configure("")
    real.write_bytes("# café\r\ndiscover = false".encode(encoding))
    real.chmod(0o640)
    link.unlink()
    link.symlink_to(real)
    with editing.changing(load()) as settings:
        settings.add_database({"path": "/c.db"})
    assert real.read_bytes().decode() == '# café\r\ndiscover = false\r\n\r\n[[database]]\r\npath = "/c.db"\r\n'
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("text", "said"), [('database.path = "/a.db"', "cannot edit safely"), ("[[database]]\npath='/a'\nname='c'", "two")]
)
def test_a_change_that_would_spoil_the_file_is_not_made(configure, text, said):
    file = configure(text)
    with pytest.raises(UsageError, match=said), editing.changing(load()) as settings:
        settings.add_database({"path": "/c.db", "name": "c"})
    assert file.read_text() == text
