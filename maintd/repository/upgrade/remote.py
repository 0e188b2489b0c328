"""A remote's folder that has no `repository.json` reads as one repository for each host and path. It is never moved."""

import os
import re
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from maintd.config import discovery
from maintd.errors import BadCopyError
from maintd.points.chain import describe
from maintd.repository import container
from maintd.repository.copy import ENCRYPTED, SUFFIX, Copy, RemoteFile, gathered, newest_first
from maintd.repository.encryption import LockedError
from maintd.repository.identity import Identity
from maintd.repository.rclone import Entry, RefusedError
from maintd.repository.stored import Stored
from maintd.repository.transfer import Transfer
from maintd.repository.upgrade import Maker, remote_key, tag

_TAGGED = re.compile(rf"(.+{re.escape(SUFFIX)})\.([0-9a-f]{{8}}){re.escape(ENCRYPTED)}")
_TAIL_BYTES = (1 << 18, container.MAX_MANIFEST_BYTES + container.TRAILER.size)


def folder_of(key: str) -> str:
    return re.sub(r"\+[0-9a-f]{8}$", "", key)


def repositories_in(transfer: Transfer, folder: Stored, entries: dict[str, Entry]) -> list[Stored]:
    """`folder` has only its key and name, and `entries` are its files."""
    listed: dict[RemoteFile, Entry] = {}
    for path, entry in entries.items():
        name = tagged[1] if (tagged := _TAGGED.fullmatch(path)) else path.removesuffix(ENCRYPTED)
        listed[RemoteFile(name, f"{folder.key}/{path}", entry.size_bytes)] = entry
    reading, copies = _Reading(transfer), newest_first(gathered(listed))
    series: dict[str | None, list[Copy]] = defaultdict(list)
    for copy in sorted(copies, key=lambda copy: copy.kind == "points"):
        for file in copy.offsite if copy.kind != "points" else copy.offsite[:1]:  # two makers may have used one name
            part = copy if copy.kind == "points" else replace(copy, offsite=(file,))
            series[reading.tag_of(part)].append(part)
    unknown = series.pop(None, [])
    if unknown and len(series) <= 1:  # damaged, cold or locked, and nobody else's
        series[next(iter(series), "0" * 8)] += unknown

    found = []
    for its_tag, its_copies in series.items():
        assert its_tag
        stored = Stored(folder.address, remote_key(folder.key, its_tag), folder.name, None)
        if maker := reading.makers.get(its_tag):
            stored.identity = _identity(stored, maker, its_copies)
        else:
            stored.locked = reading.locked
        for file in (file for copy in its_copies for file in copy.offsite):
            stored.take(file, listed[file])
        found.append(stored)
    for later in found:
        if later.identity:
            later.identity.follows = [one.key for one in found if _goes_on_as(one, later)]
    return found


def _identity(stored: Stored, maker: Maker, copies: list[Copy]) -> Identity:
    host, path = maker
    folder = Path(path).parent
    is_profile = Path(path).name == discovery.STORE and folder.parent.name == "profiles"
    root = folder.parents[1] if is_profile else folder
    return Identity(
        id=stored.key,
        folder=folder_of(stored.key),
        created_at=min(copy.taken_at for copy in copies),
        name=stored.name,
        path=path,
        host=host,
        home=str(root.parent) if root.name == ".hermes" else "",
    )


def _goes_on_as(earlier: Stored, later: Stored) -> bool:
    """As when a container is made again under another name, and keeps its files.

    Only an installation itself rotates backups away, so one that has none left went on under a new host name.
    """
    if earlier is later or not (earlier.identity and later.identity) or earlier.identity.path != later.identity.path:
        return False
    theirs, ours = ([copy for copy in gathered(one.files) if copy.kind == "backup"] for one in (earlier, later))
    if not (theirs and ours):
        return bool(ours)
    last, first = max(theirs, key=lambda copy: copy.serial), min(ours, key=lambda copy: copy.serial)
    return last.serial < first.serial and last.taken_at <= first.taken_at


class _Reading:
    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self.makers: dict[str, Maker] = {}
        """By tag."""
        self.locked: LockedError | None = None
        self._unopened: set[str | None] = set()

    def tag_of(self, copy: Copy) -> str | None:
        """None if it cannot be told."""
        file = copy.offsite[0]
        its_tag = tagged[2] if (tagged := _TAGGED.fullmatch(file.place)) else None
        if copy.kind == "points":
            fitting = [
                t for t, (_, path) in self.makers.items() if copy.name.endswith(xxh3_64_hexdigest(os.fsencode(path)))
            ]
            its_tag = fitting[0] if len(fitting) == 1 and len(self.makers) == 1 else None
        if its_tag in self.makers or (file.encrypted and its_tag in self._unopened):
            return its_tag
        work = self._transfer.scratch("maker")
        try:
            maker = self._maker(copy, work)
        except (BadCopyError, RefusedError, FileNotFoundError):
            return its_tag
        except LockedError as error:
            self.locked = self.locked or error
            self._unopened.add(its_tag)
            return its_tag
        finally:
            shutil.rmtree(work, ignore_errors=True)
        self.makers[tag(maker)] = maker
        return tag(maker)

    def _maker(self, copy: Copy, work: Path) -> Maker:
        first, path = min(copy.offsite, key=lambda file: file.name), work / copy.key
        if copy.kind == "points":
            self._transfer.fetch([first], work)
            for base in islice(replace(copy, path=path).chain.points(), 1):
                facts = describe(base)
                return facts.host, facts.source
            raise BadCopyError(f"{copy.name} holds no point.")
        if first.encrypted:
            self._transfer.fetch([first], work)
        else:
            path.parent.mkdir(parents=True, mode=0o700)
            for size_bytes in _TAIL_BYTES:
                path.write_bytes(self._transfer.remote.tail(first.place, min(size_bytes, first.size_bytes)))
                with suppress(BadCopyError):
                    container.read_manifest(path)
                    break
        manifest = container.read_manifest(path)
        return manifest.host, manifest.source
