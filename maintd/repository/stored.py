"""One repository as it lies on a remote."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from maintd.repository.copy import ENCRYPTED, RemoteFile, gathered
from maintd.repository.encryption import LockedError
from maintd.repository.identity import Identity
from maintd.repository.rclone import Entry


@dataclass
class Stored:
    address: str
    key: str
    """Names it on that remote, for `--host` and `Identity.follows`."""
    name: str
    """The database's."""
    identity: Identity | None
    """None if it is not to be had: see `locked`."""
    files: list[RemoteFile] = field(default_factory=list)
    last_at: datetime | None = None
    """When it was last written to."""
    locked: LockedError | None = None

    def take(self, file: RemoteFile, entry: Entry) -> None:
        self.files.append(file)
        self.last_at = max(self.last_at or entry.modified_at, entry.modified_at)

    @property
    def ended_at(self) -> datetime | None:
        """The remote's times may be coarse or wrong, so the copies' own count too."""
        times = [copy.taken_at for copy in gathered(self.files)]
        return max(filter(None, [self.last_at, *times]), default=None)

    def fits(self, wanted: str) -> bool:
        """`wanted` is as `--host` takes it: HOST, with `@INSTALLATION` or `:PATH`, or this repository's key."""
        if wanted.strip() == self.key:
            return True
        machine, _, folder = wanted.strip().partition(":")
        host, _, installation = machine.partition("@")
        return (
            self.identity is not None
            and self.identity.host.casefold() == host.casefold()
            and installation in ("", self.identity.installation)
            and Path(self.identity.path).is_relative_to(folder or "/")
        )


def remote_file(folder: str, path: str, entry: Entry) -> RemoteFile:
    return RemoteFile(path.removesuffix(ENCRYPTED), f"{folder}/{path}", entry.size_bytes)
