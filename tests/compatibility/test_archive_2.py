"""An archive whose tables are plain copies, with the keys as the rule took them. Never regenerate it: add a folder."""

from pathlib import Path

from tests.support import app
from tests.support.cli import maintd

SCHEMA = """
    CREATE TABLE chat (id TEXT PRIMARY KEY, at);
    CREATE TABLE line (chat NOT NULL REFERENCES chat, text, size AS (length(text)) STORED);
"""


def test_its_rows_come_back(tmp_path):
    app.script(path := tmp_path / "app.db", SCHEMA)
    maintd("restore", Path(__file__).with_name("archive-2") / "archive.db.zst", "--session", "chat:old", "--db", path)
    assert app.sql(path, "SELECT line.rowid, * FROM chat, line") == [(7, "old", 1_700_000_000, "old", "walrus", 6)]
