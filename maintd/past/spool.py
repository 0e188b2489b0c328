"""A long answer, kept out of memory until all of it is known to be right."""

import marshal
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maintd.base import files

_LENGTH_BYTES = 8


class Spool:
    """A list of plain values that only grows. Its file has no name, so it outlasts its folder and leaves no trace."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it is closed with this object)
        weakref.finalize(self, self._file.close)
        self._count = 0
        self._room_bytes = 0

    def append(self, item: Any) -> None:
        data = marshal.dumps(item)
        if len(data) > self._room_bytes:
            self._room_bytes = len(data) + files.FLUSH_BYTES
            files.need_space(self._folder, self._room_bytes, "the answer")
        self._room_bytes -= self._file.write(len(data).to_bytes(_LENGTH_BYTES)) + self._file.write(data)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        """Once all is appended, and one reader at a time."""
        self._file.seek(0)
        for _ in range(self._count):
            length = int.from_bytes(self._file.read(_LENGTH_BYTES))
            yield marshal.loads(self._file.read(length))
