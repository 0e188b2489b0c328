"""The side file: whatever was read and could not go into the new store, for a person to look through."""

import base64
import json
import math
from pathlib import Path
from typing import BinaryIO

from maintd.base import files
from maintd.sqlite.pages.record import TEXT, Record, Value


class Rejects:
    def __init__(self, path: Path, encoding: str) -> None:
        self._path = path
        self._encoding = encoding
        self._file: BinaryIO | None = None

    def add(self, table: str | None, rowid: int | None, page: int, reason: str, record: Record | None) -> None:
        line: dict[str, object] = {"table": table, "rowid": rowid, "page": page, "reason": reason}
        if record:
            line["values"] = [self._shown(*field) for field in zip(record.kinds, record.values, strict=False)]
            if record.rest:
                line["cut_value"] = self._shown(record.kinds[len(record.values)], record.rest)
        if self._file is None:
            self._path.unlink(missing_ok=True)
            self._file = files.create(self._path)
        self._file.write(json.dumps(line).encode() + b"\n")

    def _shown(self, kind: str, value: Value) -> object:
        if isinstance(value, float) and not math.isfinite(value):
            return {"real": repr(value)}
        if not isinstance(value, bytes):
            return value
        if kind == TEXT:
            return value.decode(self._encoding, "backslashreplace")
        return {"base64": base64.b64encode(value).decode()}

    def close(self) -> None:
        if self._file:
            self._file.close()
            files.sync(self._path)
