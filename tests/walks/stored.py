"""maintd's files, read as the manual says that anybody can: with zstd and SQLite."""

import re
import sqlite3
import sys
from contextlib import closing, suppress

from tests.walks.state import State

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_SERIAL = re.compile(r"Z-(\d+)")
_FRAME_START = re.compile(re.escape(b"\x28\xb5\x2f\xfd"))


def backups(data_home):
    """By name, oldest first."""
    return _by_serial(data_home.glob("maintd/*/*.db.zst"))


def archives(data_home):
    return _by_serial(data_home.glob("maintd/*/archives/*.db.zst"))


def _by_serial(files):
    return {file.name: file for file in sorted(files, key=lambda file: int(_SERIAL.search(file.name)[1]))}


def state_in(file):
    image = bytearray(zstd.ZstdDecompressor().decompress(file.read_bytes()))
    image[18:20] = b"\1\1"  # a database in memory cannot be in WAL mode
    with closing(sqlite3.connect(":memory:")) as db:
        db.deserialize(image)
        return State.read(db)


def holding(folder, words):
    """The files that have one of the words, plainly or in any zstd frame.

    Only the end of each is looked for, since a search index leaves out the start that a word shares with another.
    """
    endings = re.compile(b"|".join(word[-8:].encode() for word in words))
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return [str(file.relative_to(folder)) for file in files if any(map(endings.search, _layers(file.read_bytes())))]


def _layers(data):
    yield data
    for start in _FRAME_START.finditer(data):
        with suppress(zstd.ZstdError):
            yield zstd.ZstdDecompressor().decompress(data[start.start() :])
