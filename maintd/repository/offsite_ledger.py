"""What this installation has sent to the remote. It lies among the local backups, and is lost with them."""

from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from maintd.base import files
from maintd.config.settings import Target

UNCHECKED = -1
_T = TypeVar("_T")


class Receipt(msgspec.Struct, frozen=True):
    """For an encrypted copy, which cannot be compared with its local twin."""

    sha256: str
    plain_sha256: str


class Ledger:
    def __init__(self, target: Target) -> None:
        self._like = target.path
        self._sizes_file = target.backup_dir / f".{target.name}.offsite.json"
        self._receipts_file = target.backup_dir / f".{target.name}.offsite-digests.json"
        self.sizes = _read(self._sizes_file, dict[str, int])
        """By place: its size once it has been read back, and UNCHECKED until then."""
        self.receipts = _read(self._receipts_file, dict[str, Receipt])

    def note(self, place: str, size_bytes: int, receipt: Receipt | None = None) -> None:
        self._set_receipt(place, receipt)
        self.sizes[place] = size_bytes
        files.publish(self._sizes_file, msgspec.json.encode(self.sizes), like=self._like)

    def drop(self, place: str) -> None:
        self.sizes.pop(place, None)
        files.publish(self._sizes_file, msgspec.json.encode(self.sizes), like=self._like)
        self._set_receipt(place, None)

    def _set_receipt(self, place: str, receipt: Receipt | None) -> None:
        if receipt:
            self.receipts[place] = receipt
        elif not self.receipts.pop(place, None):
            return
        files.publish(self._receipts_file, msgspec.json.encode(self.receipts), like=self._like)


def _read(file: Path, shape: type[dict[str, _T]]) -> dict[str, _T]:
    with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(file.read_bytes(), type=shape)
    return {}
