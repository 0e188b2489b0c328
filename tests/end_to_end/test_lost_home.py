"""From the README alone, in a terminal: lose the whole home, and get two profiles back from an encrypted S3 remote."""

import re
import shlex
import shutil
from pathlib import Path

from maintd.config import load
from tests.support import managed, remotes, stores
from tests.support.app import App
from tests.support.cli import in_terminal

README = (Path(__file__).parents[2] / "README.md").read_text()
TALK = """
    hermes.create_session({0!r}, "cli")
    hermes.append_message({0!r}, "user", {1!r})
"""


def line_of_readme(start):
    return re.search(rf"(?m)^{re.escape(start)}[^#\n]*", README)[0].strip()


def type_in(line, answers=""):
    shown = " ".join(re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", in_terminal(*shlex.split(line)[1:], typed=answers)).split())
    assert remotes.SECRET not in shown
    return shown


def talk(store, session, text):
    store.parent.mkdir(parents=True, exist_ok=True)
    with App(store) as app:
        app.open_hermes().python(TALK.format(session, text))


def sessions_that_mention(store, word):
    with App(store) as app:
        return app.open_hermes().python(f"result = [hit['session_id'] for hit in hermes.search_messages({word!r})]")


def test_two_profiles_come_back(home, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    monkeypatch.chdir(tmp_path)
    main, office = home / ".hermes" / "state.db", home / ".hermes" / "profiles" / "office" / "state.db"
    talk(main, "diary", "the walrus sang")
    talk(office, "contract", "the terms are agreed")
    with App(office) as app:
        managed.add_session(app, "old-invoice", 100, texts=["the boiler was paid for"])

    with remotes.serving("s3", tmp_path / "served") as served:
        for option in served.address.removeprefix(":").removesuffix(":bucket/copies").split(","):
            name, _, said = option.rpartition("=")  # as `rclone config` would store them
            monkeypatch.setenv(f"RCLONE_CONFIG_REMOTE_{(name or 'type').upper()}", said.strip("'"))
        sheet = type_in(line_of_readme("maintd config offsite"), "y\n")
        public_key = re.search(r"age1\w+", sheet)[0]
        Path("sheet.txt").write_text(re.search(r"AGE-SECRET-KEY-\w+", sheet)[0])
        type_in("maintd run-now prune")
        talk(main, "late", "said after the last backup")
        type_in("maintd run-now capture")
        before = {store: stores.contents(store) for store in (main, office)}
        sent = [file for file in (tmp_path / "served").rglob("*") if file.is_file()]
        assert {file.read_bytes()[:21] for file in sent} == {b"age-encryption.org/v1"}

        shutil.rmtree(home)
        home.mkdir()
        shown = type_in(line_of_readme("maintd restore --all"), "y\n")

        assert all(words in shown for words in ("Go ahead? [y/N]", "hermes-office", "settings are in"))
        assert load().backup.encrypt_to == (public_key,)
        assert {store: stores.contents(store) for store in before} == before
        assert sessions_that_mention(main, "backup") == ["late"]
        found = type_in("maintd find boiler")
        type_in(re.search(r"maintd restore --session \S+ --db [^\s`]+", found)[0])
        assert sessions_that_mention(office, "boiler") == ["old-invoice"]
        type_in("maintd run-now backup")  # which would refuse a store whose history seemed to have gone backwards
