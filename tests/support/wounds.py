"""Damage to one chosen place of a closed database."""

from tests.schemas.damage import pages
from tests.support import app


def _places(path, name):
    """The file's bytes, and where the pages of that table or index lie: in key order, with the root last."""
    app.sql(path, "PRAGMA wal_checkpoint(TRUNCATE)")
    root = app.value(path, "SELECT rootpage FROM sqlite_master WHERE name = ?", name)
    size, data = app.value(path, "PRAGMA page_size"), bytearray(path.read_bytes())
    return data, [((number - 1) * size, number * size) for number, _ in pages(data, size, root)]


def zero_page(path, name, which=0):
    data, places = _places(path, name)
    start, end = places[which]
    data[start:end] = bytes(end - start)
    path.write_bytes(data)


def alter_row(path, table, old, new):
    """Change bytes in the table's own pages, behind the back of SQLite and so of every index."""
    data, places = _places(path, table)
    (at,) = [at for place in places if (at := data.find(old, *place)) >= 0]
    data[at : at + len(old)] = new
    path.write_bytes(data)


def numbers(count):
    """SQL for a table of `n` from 1 to `count`."""
    return f"(WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < {count}) SELECT n FROM c)"


def notes(count=600, key="INTEGER PRIMARY KEY"):
    return f"""
        CREATE TABLE notes (id {key}, tag, body);
        CREATE INDEX notes_by_tag ON notes (tag);
        INSERT INTO notes SELECT n, 'tag' || n || 'x', 'note ' || n || ' about walruses' FROM {numbers(count)};"""
