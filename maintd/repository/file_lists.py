"""Finding the saved files of a moment, and the packs that hold their contents."""

import hmac
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from maintd.errors import BadCopyError, MaintdError
from maintd.repository import bundle
from maintd.repository.bundle import Entry
from maintd.repository.copy import PACKS, Copy, in_batches
from maintd.repository.repository import Repository, with_twin

_DIGEST_BYTES = 16


@dataclass(frozen=True)
class FileList:
    copy: Copy
    entries: list[Entry]

    @property
    def inside(self) -> str:
        """Where in the application's folder the database's own folder lay."""
        return self.copy.manifest.inside if self.copy.manifest else ""


class Digest:
    """Of one file's content, under the repository's own key."""

    def __init__(self, key: str) -> None:
        self._state = hmac.new(key.encode(), digestmod="sha256")
        self.size_bytes = 0

    def passing(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._state.update(chunk)
            self.size_bytes += len(chunk)
            yield chunk

    def of(self, chunks: Iterable[bytes]) -> bytes:
        for _ in self.passing(chunks):
            pass
        return self.value

    @property
    def value(self) -> bytes:
        return self._state.digest()[:_DIGEST_BYTES]


def digest_key(repository: Repository) -> str:
    with repository.changing_notes() as noted:
        noted.digest_key = noted.digest_key or secrets.token_hex(16)
        return noted.digest_key


def opened(repository: Repository, copies: Iterable[Copy]) -> Iterator[FileList]:
    """Those of some lists that can be read. The others go to `repository.unreadable`."""
    for copy in copies:
        if found := repository.first_good(with_twin(copy), repository.scratch("list.db")):
            yield FileList(found.copy, bundle.entries(found.plain))


def up_to(repository: Repository, copies: list[Copy], limit: Copy | datetime | None) -> Iterator[FileList]:
    """The lists that were taken with a backup or before it, or at or before a moment, newest first."""
    if isinstance(limit, Copy):
        if limit.kind in ("backup", "files") and any(copy.inherited == limit.inherited for copy in copies):
            own = [copy for copy in copies if copy.inherited == limit.inherited and copy.serial <= limit.serial]
            return opened(repository, own)
        limit = limit.taken_at
    early = [copy for copy in copies if limit is None or copy.taken_at <= limit]
    # An off-site name has only the second.
    return (found for found in opened(repository, early) if limit is None or found.copy.taken_at <= limit)


class Packs:
    """The remote is asked only for a pack that is not known to be here or there."""

    def __init__(self, repository: Repository, names: Iterable[str]) -> None:
        """`names` are those that will be opened, in that order."""
        self._repository = repository
        self._unfetched = list(names)
        is_remote = repository.target.access.only_offsite
        self._known = {} if is_remote else {copy.name: copy for copy in repository.known(*PACKS)}

    def open(self, name: str) -> Path | None:
        """Its plain file, until the next is opened. None if it is nowhere. Raises if it cannot be read."""
        repository = self._repository
        if name not in self._known:
            self._known |= {copy.name: copy for copy in repository.copies(*PACKS, offsite=True)}
        if name not in self._known:
            return None
        if name in self._unfetched and not self._known[name].path:
            self._fetch_from(name)
        if found := repository.first_good(with_twin(self._known[name]), repository.scratch("pack.db")):
            return found.plain
        raise BadCopyError(repository.unreadable[name])

    def _fetch_from(self, name: str) -> None:
        """It and the next few at one go. Whatever goes wrong is met again as each is opened."""
        coming = (self._known.get(other) for other in self._unfetched[self._unfetched.index(name) :])
        batch = in_batches(copy for copy in coming if copy and not copy.path)[0]
        self._unfetched = [other for other in self._unfetched if all(other != copy.name for copy in batch)]
        with suppress(MaintdError):
            self._repository.fetched(replace(batch[0], offsite=tuple(file for copy in batch for file in copy.offsite)))
