"""The application's other files, as rows of a plain SQLite file. These tables are a stored format.

A list has only `files`, and names the packs that hold the contents. A pack has only `contents` and `chunks`.
What a restore has replaced is kept in one bundle that has both.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from maintd.base import files
from maintd.sqlite import raw
from maintd.sqlite.connection import Connection, open_frozen, open_scratch, rows, transaction, value

APPLICATION_ID = b"mdFL"
CHUNK_BYTES = 1 << 20
_TABLES = """
CREATE TABLE files (
    name BLOB PRIMARY KEY, type TEXT, mode INTEGER, modified_ns INTEGER, size_bytes INTEGER, link BLOB, pack TEXT,
    content INTEGER, digest BLOB, stamp TEXT, secret INTEGER, login INTEGER, unsaved TEXT
) WITHOUT ROWID;
CREATE TABLE contents (id INTEGER PRIMARY KEY, name BLOB, is_database INTEGER);
CREATE TABLE chunks (content INTEGER, number INTEGER, data BLOB, PRIMARY KEY (content, number));
"""


class Entry(msgspec.Struct, frozen=True):
    """One row of `files`."""

    name: str
    """Relative to the application's folder."""
    type: Literal["file", "database", "folder", "link", "absent"]
    """It was absent until a restore wrote it."""
    mode: int = 0
    modified_ns: int = 0
    size_bytes: int = 0
    link: str = ""
    pack: str = ""
    """The name of the copy that has its content. Empty if that is in the same bundle."""
    content: int = 0
    """Its id in `contents`, or 0 for none."""
    digest: bytes = b""
    """Made with a key that stays on the machine, so that it lets nobody guess at a password."""
    stamp: str = ""
    """While the file's stamp is this one, it has not changed."""
    secret: bool = False
    login: bool = False
    unsaved: str = ""
    """Why it could not be saved. Any content is then from an earlier time."""


def is_bundle(plain: Path) -> bool:
    return raw.Header.of(plain).data[68:72] == APPLICATION_ID


class Writer:
    """A new bundle. It is whole once it has been closed."""

    def __init__(self, plain: Path) -> None:
        raw.remove(plain)
        self.plain = plain
        self.size_bytes = 0
        self._is_closed = False
        self._connection = open_scratch(plain, f"PRAGMA application_id={int.from_bytes(APPLICATION_ID)}")
        rows(self._connection, f"PRAGMA journal_mode=OFF; BEGIN; {_TABLES}")

    def add_content(self, name: str, chunks: Iterable[bytes], *, is_database: bool) -> int:
        """Returns its id."""
        insert = "INSERT INTO contents (name, is_database) VALUES (?, ?) RETURNING id"
        content: int = value(self._connection, insert, os.fsencode(name), is_database)
        self.size_bytes += _put_chunks(self._connection, content, chunks)
        return content

    def add_entries(self, entries: Iterable[Entry]) -> None:
        marks = ", ".join("?" * len(Entry.__struct_fields__))
        self._connection.executemany(f"INSERT INTO files VALUES ({marks})", map(_as_row, entries))

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            with closing(self._connection):
                self._connection.execute("COMMIT")


def _as_row(entry: Entry) -> tuple[object, ...]:
    """A name need not be UTF-8."""
    encoded = msgspec.structs.replace(entry, name=os.fsencode(entry.name), link=os.fsencode(entry.link))
    return msgspec.structs.astuple(encoded)


def _put_chunks(connection: Connection, content: int, chunks: Iterable[bytes]) -> int:
    size_bytes = 0
    for number, chunk in enumerate(chunks):
        connection.execute("INSERT INTO chunks VALUES (?, ?, ?)", (content, number, chunk))
        size_bytes += len(chunk)
    return size_bytes


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def entries(plain: Path) -> list[Entry]:
    """A folder comes before what is in it."""
    with closing(open_frozen(plain)) as connection:
        found = [Entry(*row) for row in connection.execute("SELECT * FROM files ORDER BY name")]
    return [msgspec.structs.replace(one, name=os.fsdecode(one.name), link=os.fsdecode(one.link)) for one in found]


def has_content(connection: Connection, content: int) -> bool:
    """`forget` may have taken it out."""
    return bool(value(connection, "SELECT 1 FROM contents WHERE id = ?", content))


def read_content(connection: Connection, content: int) -> Iterator[bytes]:
    for (data,) in connection.execute("SELECT data FROM chunks WHERE content = ? ORDER BY number", (content,)):
        yield data


def _unpacked(connection: Connection, file: Path) -> Iterator[tuple[int, str, bool]]:
    for content, name, is_database in rows(connection, "SELECT id, name, is_database FROM contents"):
        raw.remove(file)
        with files.create(file) as out:
            out.writelines(read_content(connection, content))
        yield content, os.fsdecode(name), bool(is_database)
    raw.remove(file)


def each_file(plain: Path, file: Path) -> Iterator[tuple[str, Path, bool]]:
    """Unpack each content to `file` in turn. Yields its name, that file, and whether it is a database."""
    with closing(open_frozen(plain)) as connection:
        for _, name, is_database in _unpacked(connection, file):
            yield name, file, is_database


def rewrite(plain: Path, file: Path, change: Callable[[str, Path, bool], bool]) -> bool:
    """Let `change` edit or delete what `each_file` would yield, and say whether it did. No old bytes are left."""
    changed = False
    with closing(open_scratch(plain)) as connection:
        with transaction(connection):
            for content, name, is_database in _unpacked(connection, file):
                if not change(name, file, is_database):
                    continue
                changed = True
                connection.execute("DELETE FROM chunks WHERE content = ?", (content,))
                if file.exists():
                    with file.open("rb") as opened:
                        _put_chunks(connection, content, chunks_of(opened))
                else:
                    connection.execute("DELETE FROM contents WHERE id = ?", (content,))
        if changed:
            connection.execute("VACUUM")
    return changed


def drop_names(plain: Path, unwanted: Callable[[str], bool]) -> bool:
    """Take files off a list, and say whether there were any."""
    names = [(os.fsencode(entry.name),) for entry in entries(plain) if unwanted(entry.name)]
    if names:
        with closing(open_scratch(plain)) as connection:
            with transaction(connection):
                connection.executemany("DELETE FROM files WHERE name = ?", names)
            connection.execute("VACUUM")
    return bool(names)
