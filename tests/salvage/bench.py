"""Making small databases, hurting them page by page, and reading the result exactly."""

import json
import shutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import apsw

from maintd.control import Control
from maintd.salvage import SalvageReport, salvage
from maintd.sqlite import standins
from maintd.sqlite.connection import quote
from maintd.sqlite.schema import Schema, Shape


def connect(path):
    """Deleted rows stay in the file, as they do with most builds of SQLite."""
    connection = apsw.Connection(str(path))
    connection.execute("PRAGMA secure_delete=OFF; PRAGMA synchronous=OFF")
    return closing(connection)


def run(path, script):
    with connect(path) as connection:
        return list(connection.execute(script))


def frozen(path):
    flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
    return closing(apsw.Connection(f"{path.as_uri()}?immutable=1", flags=flags))


def numbers(count):
    return f"(WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count}) SELECT i FROM n)"


def rows(path):
    """Every row of every table but Hermes's search indexes, with its rowid, its types and its text as bytes."""
    found = {}
    with frozen(path) as connection:
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage AND name NOT LIKE 'messages_fts%'"
        for (table,) in list(connection.execute(query)):
            shape = Shape.of(connection, table)
            columns = map(quote, shape.columns if table == "sqlite_sequence" else shape.everything)
            exact = ", ".join(f"iif(typeof({c}) = 'text', CAST({c} AS BLOB), {c}), typeof({c})" for c in columns)
            found[table] = set(connection.execute(f"SELECT {exact} FROM {quote(table)} NOT INDEXED"))
    return found


def schema(path):
    with frozen(path) as connection:
        return Schema.read(connection).definitions


def pragma(path, name):
    with frozen(path) as connection:
        return connection.execute(f"PRAGMA {name}").get


def pages(path, name, kind="leaf"):
    """A tree's pages of one kind (leaf, internal or overflow), in key order."""
    with frozen(path) as connection:
        query = "SELECT pageno FROM dbstat WHERE name = ? AND pagetype = ? ORDER BY path"
        return [number for (number,) in connection.execute(query, (name, kind))]


def schema_pages(path):
    return {number for kind in ("leaf", "internal", "overflow") for number in pages(path, "sqlite_schema", kind)}


def changed_pages(before, after, size):
    return {at // size + 1 for at in range(0, len(before), size) if before[at : at + size] != after[at : at + size]}


class File:
    def __init__(self, path):
        self.path = path
        self.page_size = pragma(path, "page_size")

    def read(self, number):
        with self.path.open("rb") as file:
            file.seek((number - 1) * self.page_size)
            return file.read(self.page_size)

    def write(self, number, data, at=0):
        with self.path.open("r+b") as file:
            file.seek((number - 1) * self.page_size + at)
            file.write(data)

    def zero(self, *numbers):
        for number in numbers:
            self.write(number, bytes(self.page_size))


@dataclass
class Result:
    report: SalvageReport
    out: Path
    rejects: list
    backups_asked: int

    @property
    def rows(self):
        return rows(self.out)


def complaints(path):
    """What SQLite has against the pages and indexes. A row may break a constraint, as it did before."""
    with frozen(path) as connection:
        standins.lend_collations(connection, lenient=True)
        connection.execute("PRAGMA ignore_check_constraints=ON")
        said = [text for (text,) in connection.execute("PRAGMA integrity_check")]
    return [text for text in said if text != "ok" and not text.startswith("NULL value")]


def snapshot(path, name="intact.db"):
    return Path(shutil.copy(path, path.with_name(name)))


def rescue(path, known=(), backup=None, control=None, hints=None, judge=None):
    """Salvage, and hold it to what it promises whatever the damage."""
    folder = path.with_name("salvaged")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    out, side_file, asked = folder / "out.db", folder / "rejects.jsonl", []

    def evidence():
        return {file.name: hash(file.read_bytes()) for file in path.parent.glob(f"{path.name}*")}

    before = evidence()
    try:
        report = salvage(
            path,
            out,
            known=known,
            backup=lambda: asked.append(1) or backup,
            rejects=side_file,
            control=control or Control(),
            hints=hints,
        )
    except BaseException:
        assert not out.exists()
        raise
    finally:
        assert evidence() == before
        assert set(folder.iterdir()) <= {out, side_file}
    if out.exists():
        assert (judge or complaints)(out) == []
    rejects = [json.loads(line) for line in side_file.read_bytes().splitlines()] if side_file.exists() else []
    assert len(rejects) == report.unplaced + sum(table.rejected for table in report.tables.values())
    assert len(asked) <= 1
    assert report.summary()
    return Result(report, out, rejects, len(asked))
