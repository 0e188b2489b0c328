import sys
from unittest import mock

import pytest
import structlog

from maintd import cli
from maintd.base import umask
from maintd.base.clock import now
from maintd.cli import output
from maintd.daemon import signals
from tests.support.app import script
from tests.support.cli import CRASH_SIGNS, Outcome

NOTES = """
    CREATE TABLE notes (id INTEGER PRIMARY KEY, body TEXT, topic);
    CREATE INDEX by_topic ON notes (topic);
    CREATE VIRTUAL TABLE search USING fts5(body, content=notes, content_rowid=id);
    CREATE TRIGGER added AFTER INSERT ON notes BEGIN INSERT INTO search (rowid, body) VALUES (new.id, new.body); END;
    CREATE TRIGGER removed AFTER DELETE ON notes
        BEGIN INSERT INTO search (search, rowid, body) VALUES ('delete', old.id, old.body); END;
    CREATE TRIGGER edited AFTER UPDATE ON notes BEGIN
        INSERT INTO search (search, rowid, body) VALUES ('delete', old.id, old.body);
        INSERT INTO search (rowid, body) VALUES (new.id, new.body); END;
    WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 50)
    INSERT INTO notes SELECT i, 'note n' || i, i % 5 FROM n;
"""


class Database:
    """Runs commands on one database, in the test's own process."""

    def __init__(self, path, capsys):
        self.path, self._capsys = path, capsys

    def run(self, *args, expect=0):
        self._capsys.readouterr()
        logging = structlog.get_config()
        with (
            mock.patch.object(sys, "argv", ["maintd", *map(str, args), "--db", str(self.path)]),
            mock.patch.object(signals, "stop_or_exit"),
            mock.patch.object(output, "_printed_document", False),
            mock.patch.object(umask, "restrict"),
            pytest.raises(SystemExit) as ended,
        ):
            cli.main()
        structlog.configure(**logging)
        outcome = Outcome(ended.value.code, *self._capsys.readouterr())
        assert outcome.code == expect and not any(sign in outcome.err for sign in CRASH_SIGNS), outcome
        return outcome

    def keep(self, statements="", job="capture"):
        """Returns a time that picks the state after them, or the backup's file."""
        script(self.path, statements)
        figures = self.run("run-now", job, "--json").jobs[job]["figures"]
        return figures["file"] if job == "backup" else now().isoformat()

    def rows(self, at, query):
        return [tuple(row.values()) for row in self.run("sql", "--at", at, query, "--json").json["rows"]]

    def log(self, *args, expect=0):
        return self.run("log", *args, "--json", expect=expect).json["databases"][0]

    def refusal(self, *args):
        error = self.run(*args, "--json", expect=2).json["error"]
        return f"{error['cause']} {error['next_step']}"


@pytest.fixture
def database(capsys):
    return lambda path: Database(path, capsys)


@pytest.fixture
def notes(tmp_path, database):
    """Fifty notes with an ordinary index and a search index, and no copy yet."""
    script(tmp_path / "notes.db", NOTES)
    return database(tmp_path / "notes.db")
