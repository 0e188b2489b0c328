"""Showing an image to SQLite, so that sound tables are copied at its speed and the file is never touched."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import apsw

from maintd.sqlite import raw
from maintd.sqlite.connection import Connection
from maintd.sqlite.pages.image import Image
from maintd.sqlite.pages.master import ENCODINGS
from maintd.sqlite.schema import tolerating

SCHEMA_FORMAT = 4


class _File:
    """The methods that SQLite calls on an immutable database."""

    def __init__(self, image: Image, encoding: str) -> None:
        self._image = image
        size = image.page_size
        header = bytearray(raw.HEADER_BYTES)
        header[:24] = raw.MAGIC + (size % 65_535).to_bytes(2) + bytes([1, 1, size - image.usable, 64, 32, 32])
        # The format decides whether DESC in an index counts.
        header[44:48] = (image.field(44) or SCHEMA_FORMAT).to_bytes(4)
        header[56:60] = (ENCODINGS.index(encoding) + 1).to_bytes(4)
        self._first = bytes(header) + image.data(1)[raw.HEADER_BYTES :]

    def xRead(self, amount: int, offset: int) -> bytes:
        index, at = divmod(offset, self._image.page_size)
        return (self._image.data(index + 1) if index else self._first)[at : at + amount]

    def xFileSize(self) -> int:
        return self._image.page_count * self._image.page_size

    def xFileControl(self, operation: int, pointer: int) -> bool:
        return False

    def xDeviceCharacteristics(self) -> int:
        return apsw.SQLITE_IOCAP_IMMUTABLE

    def xSectorSize(self) -> int:
        return self._image.page_size

    def xClose(self) -> None:
        """The image belongs to whoever opened it."""


class _FileSystem(apsw.VFS):
    def __init__(self, name: str, file: _File) -> None:
        super().__init__(name, "")
        self._file = file

    def xOpen(self, name: Any, flags: list[int]) -> Any:
        flags[1] = apsw.SQLITE_OPEN_READONLY
        return self._file


@contextmanager
def mounted(connection: Connection, image: Image, encoding: str, name: str) -> Iterator[bool]:
    """Attach the image read-only, skipping definitions that do not parse. Yields whether SQLite took it."""
    system = f"maintd-{uuid.uuid4().hex}"
    file_system = _FileSystem(system, _File(image, encoding))
    with ExitStack() as stack:
        stack.callback(file_system.unregister)
        stack.enter_context(tolerating(connection))
        try:
            connection.execute(f"ATTACH ? AS {name}", (f"file:/{system}?vfs={system}&mode=ro&immutable=1",))
        except (apsw.CorruptError, apsw.NotADBError, apsw.SQLError, UnicodeDecodeError):  # it may quote any bytes
            attached = False
        else:
            attached = True
            stack.callback(connection.execute, f"DETACH {name}")
        yield attached
