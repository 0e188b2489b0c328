"""A repository's mirror on a remote, to which a copy is only files.

All that is sent is read back. Only what we sent is removed, only by `keep`, and only once what takes its place has
arrived. A file that is lost here is never a reason to remove it there. Nothing here needs the run lock.
"""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from maintd.base import files
from maintd.config.settings import Access
from maintd.errors import BadCopyError, MaintdError
from maintd.repository import container, identity, keep, remotes
from maintd.repository.copy import (
    ENCRYPTED,
    KINDS,
    PACKS,
    SENT,
    Copy,
    Kind,
    RemoteFile,
    gathered,
    in_batches,
    newest_first,
    owner_of,
)
from maintd.repository.folder import Folder, keys_digest
from maintd.repository.rclone import ChangedError
from maintd.repository.sent import Sent, SentLog
from maintd.repository.stored import Stored, remote_file
from maintd.repository.transfer import Transfer
from maintd.scratch import Scratch


@dataclass
class Shipment:
    sent: list[Copy] = field(default_factory=list)
    sent_bytes: int = 0
    removed: list[Copy] = field(default_factory=list)
    troubles: list[str] = field(default_factory=list)
    """Why something was not sent, or is still readable there."""
    refusal: str | None = None
    """Why the remote keeps what is due to go. That is how a locked bucket is meant to work."""


class Mirror:
    def __init__(self, folder: Folder, scratch: Scratch) -> None:
        self.transfer = Transfer(folder.target, folder.control, scratch)
        self.remote = self.transfer.remote
        self.sources: list[Stored] = []
        """The other repositories there that `listed` found to be this database's."""
        self._folder = folder
        self._target = folder.target
        self._scratch = scratch
        self._log: SentLog | None = None

    @property
    def log(self) -> SentLog:
        if self._log is None:
            self._log = SentLog.of(self._folder.folder, self.remote.address)
        return self._log

    @property
    def _there(self) -> str:
        """Our folder on the remote."""
        own = self._folder.identity
        assert own
        return own.folder

    @contextmanager
    def locked(self, patience_s: float = 60) -> Iterator[None]:
        """Hold it for whatever writes to the remote."""
        lock, busy = self._folder.prepare() / ".mirror.lock", "Another maintd is sending these copies off-site."
        with files.locked(lock, busy, patience_s=patience_s, sleep=self._folder.control.sleep):
            self._log = None
            yield

    def sent(self) -> list[Copy]:
        """What the log says has arrived, newest first. The remote is not asked."""
        entries = [entry for entry in self.log.entries.values() if entry.state == "there"]
        return newest_first(gathered(self._best_first([RemoteFile(e.name, e.place, e.size_bytes) for e in entries])))

    def listed(self) -> list[Copy]:
        """What the remote has of this database, newest first. Raises UsageError where only a person can tell."""
        self.transfer.require_mounted()
        own, target = self._folder.identity, self._target
        ours = self._own_files() if own else []
        skipped = {own.folder, *(file.place for file in ours)} if own and ours else set()
        if own and ours and target.access.host and Stored("", own.folder, own.name, own).fits(target.access.host):
            target = replace(target, access=Access(target.access.secret_keys))
        self.sources = remotes.belonging(self.transfer, target, own, skipped)
        copies = {} if target.access.host else {copy.key: copy for copy in gathered(ours)}
        for source in self.sources:
            for copy in gathered(self._best_first(source.files), inherited=source.key):
                twin = copies.get(copy.key)
                copies[copy.key] = replace(twin, offsite=twin.offsite + copy.offsite) if twin else copy
        return newest_first(copies.values())

    def _own_files(self, also: Collection[str] = ()) -> list[RemoteFile]:
        """All in our folder, and what we sent to others. `also` are more places at which to look."""
        there, places = self._there, {*self.log.entries, *also}
        found = [remote_file(there, path, entry) for path, entry in self.remote.files(there).items()]
        for folder in sorted({place.partition("/")[0] for place in places} - {there}):
            for path, entry in self.remote.files(folder).items():
                if (place := f"{folder}/{path}") in places:
                    name = self.log.entries[place].name if place in self.log.entries else path
                    found.append(RemoteFile(name, place, entry.size_bytes))
        return self._best_first(found)

    def _best_first(self, found: list[RemoteFile]) -> list[RemoteFile]:
        """Of two with one name, that which was sent last and has arrived."""
        order = {place: at for at, (place, entry) in enumerate(self.log.entries.items()) if entry.state == "there"}
        return sorted(found, key=lambda file: -order.get(file.place, -1))

    def fetch(self, copy: Copy, into: Path) -> Copy:
        """Download and decrypt it, to its own path under `into`. Opening it is what verifies it."""
        self.transfer.require_mounted()
        best = {file.name: file for file in reversed(copy.offsite)}
        digests = {place: entry.sha256 for place, entry in self.log.entries.items()}
        self.transfer.fetch(best.values(), into, digests)
        if not (into / copy.key).exists():
            raise BadCopyError(f"The remote has lost {copy.name}.")
        return replace(copy, path=into / copy.key, problem=None)

    def damaged(self, copy: Copy) -> list[str] | None:
        """Read every byte, and name the files that are not as they were sent. It needs no secret.

        None if we did not send all of it, so that only opening it can tell.
        """
        known = [self.log.entries.get(file.place) for file in copy.offsite]
        if not all(entry and entry.sha256 for entry in known):
            return None
        downloaded = self.transfer.download(copy.offsite)
        return [
            file.name
            for file in copy.offsite
            if file not in downloaded or files.sha256_of(downloaded[file]) != self.log.entries[file.place].sha256
        ]

    def send(self, kinds: Collection[Kind] = SENT, *, thorough: bool) -> Shipment:
        """Under `locked`. With nothing new the remote is not asked, unless `thorough` has it say what it has lost."""
        shipment = Shipment()
        if thorough or not self.log.file.exists():
            self.reconcile()
        # The backlog goes first: while the remote is down, sealing at every try would leave a small file for each.
        self._send_waiting(kinds, shipment, look_first=not thorough)
        if "points" in kinds:
            self._folder.points.seal(self._folder.control)
            self._send_waiting(["points"], shipment, look_first=not thorough)
        if thorough or any(copy.kind == "points" and len(copy.offsite) == 0 for copy in shipment.sent):
            self._remove_due(kinds, shipment)
        return shipment

    def reconcile(self) -> None:
        """Under `locked`: make the log true of the remote."""
        self.transfer.require_allowed()
        log, is_new = self.log, not self.log.file.exists()
        elsewhere = {place: e for other in (log.others() if is_new else ()) for place, e in other.entries.items()}
        there = {file.place: file for file in self._own_files(elsewhere)}
        if is_new and not there:
            self.remote.create()
        log.note(e for place, e in elsewhere.items() if place in there and there[place].size_bytes == e.size_bytes)
        self._require_no_clone([file for file in there.values() if file.place.startswith(f"{self._there}/")])
        lost = [
            entry
            for entry in log.entries.values()
            if entry.state == "there"
            and (entry.place not in there or there[entry.place].size_bytes != entry.size_bytes)
        ]
        log.note([msgspec.structs.replace(entry, state="lost") for entry in lost])

    def _require_no_clone(self, found: list[RemoteFile]) -> bool:
        """A machine that was cloned shares our id. Whichever meets a file that it did not send takes a new one."""
        if not any(owner_of(file.name) and file.place not in self.log.entries for file in found):
            return True
        self._folder.take_new_id()
        self.log.drop(list(self.log.entries))
        return False

    def _send_waiting(self, kinds: Collection[Kind], shipment: Shipment, *, look_first: bool) -> None:
        waiting = self._waiting(kinds)
        if waiting and look_first:
            names = [name + suffix for _, sources in waiting for name in sources for suffix in ("", ENCRYPTED)]
            self.transfer.require_allowed()
            there = self.remote.files(self._there, only=names)
            if not self._require_no_clone([remote_file(self._there, path, entry) for path, entry in there.items()]):
                waiting = self._waiting(kinds)
        own = self._folder.folder / identity.FILE
        if (waiting or not look_first) and not self._is_current(identity.FILE, own):
            self.put_small(identity.FILE, own.read_bytes())
        for batch in in_batches(copy for copy, _ in waiting):
            self._send_together({copy: sources for copy, sources in waiting if copy in batch}, shipment)

    def _send_together(self, batch: dict[Copy, dict[str, Path]], shipment: Shipment) -> None:
        try:
            for copy, sources in batch.items():
                self._require_sound(copy, sources)
            shipment.sent_bytes += self.put(dict(pair for sources in batch.values() for pair in sources.items()))
            shipment.sent += batch
        except (FileNotFoundError, BadCopyError, ChangedError) as error:
            for copy, sources in batch.items():
                if len(batch) > 1:
                    self._send_together({copy: sources}, shipment)
                elif not isinstance(error, FileNotFoundError):  # or else a run that began meanwhile has removed it
                    shipment.troubles.append(f"{copy.name} was not sent. {error.cause}")

    def _waiting(self, kinds: Collection[Kind]) -> list[tuple[Copy, dict[str, Path]]]:
        """The copies of which the remote lacks something, with those files. None that would at once be due to go."""
        noted, arrived = self._folder.notes(), {copy.key: copy for copy in self.sent()}
        waiting = []
        # The database comes first, and a list of files after the packs that it names.
        for copy in sorted(self._folder.local(*kinds), key=lambda copy: (copy.kind == "files", copy.kind in PACKS)):
            if KINDS[copy.kind].secret and not self.transfer.encrypts:
                continue
            if copy.good and not copy.inherited and not noted.of(copy.key).inherited:
                sources = {name: file for name, file in copy.files().items() if not self._is_current(name, file)}
                twin = arrived.get(copy.key)
                waiting += [(replace(copy, offsite=twin.offsite if twin else ()), sources)] if sources else []
        if all(copy.offsite for copy, _ in waiting):
            return waiting
        staying = self.reasons([*(arrived | {copy.key: copy for copy, _ in waiting}).values()])
        return [(copy, sources) for copy, sources in waiting if copy in staying]

    def _is_current(self, name: str, file: Path) -> bool:
        """Whether our folder there has this file as it is now, and under the present keys."""
        place, keys = f"{self._there}/{name}", keys_digest(self._target)
        entry = self.log.entries.get(place + ENCRYPTED) or (None if keys else self.log.entries.get(place))
        if entry is None or entry.state != "there" or keys not in ("", entry.keys):
            return False
        if (owner := owner_of(name)) and KINDS[owner[0]].parts:
            return True
        with suppress(FileNotFoundError):
            return entry.modified_ns == file.stat().st_mtime_ns or entry.plain_sha256 == files.sha256_of(file)
        return True

    def _require_sound(self, copy: Copy, sources: dict[str, Path]) -> None:
        control = self._folder.control
        try:
            if copy.kind == "points":
                for _ in copy.chain.frames(min(int(file.stem) for file in sources.values())):
                    control.check()
            else:
                container.unpack(copy.file, None, control)
        except BadCopyError as error:
            if copy.kind != "points":
                self._folder.set_verdict(copy, error.cause)
                raise
            if self._folder.verify_chain(copy):  # which looks again, under the capture's lock
                raise

    def put(self, sources: dict[str, Path], folder: str | None = None) -> int:
        """Under `locked`: send files, to our folder or another, and return their size there."""
        there, log = folder or self._there, self.log
        places = {f"{there}/{name}{self.transfer.suffix}": name for name in sources}
        sealed = [name for name in sources if f"{there}/{name}{ENCRYPTED}" in log.entries and owner_of(name)]
        if sealed and not self.transfer.suffix:
            raise MaintdError(
                f"The off-site {sealed[0]} is encrypted, and backup.encrypt_to is not set.", "Set it again."
            )
        is_ours = there == self._there
        log.note(Sent(place, name, "sending") for place, name in places.items() if is_ours and place not in log.entries)
        try:
            sent = self.transfer.send(sources, there)
        except ChangedError:
            with suppress(MaintdError):  # or a new machine would take it for the newest
                self.delete([place for place in places if place in log.entries and log.entries[place].state != "there"])
            raise
        log.note(entry for entry in sent if entry.place in log.entries)
        return sum(entry.size_bytes for entry in sent)

    def replace(self, copy: Copy, sources: dict[str, Path]) -> None:
        """Under `locked`: put good or rewritten files in the place of an off-site copy's, wherever those lie."""
        old = [file for file in copy.offsite if file.name in sources]
        if (sealed := next((file for file in old if file.encrypted), None)) and not self.transfer.suffix:
            raise MaintdError(
                f"The off-site {sealed.name} is encrypted, and backup.encrypt_to is not set.", "Set it again."
            )
        folders = {file.place.partition("/")[0] for file in old}
        is_ours = not old or self._there in folders or any(file.place in self.log.entries for file in old)
        folder = self._there if is_ours else min(folders)
        self.put(sources, folder)
        new = {f"{folder}/{name}{self.transfer.suffix}" for name in sources}
        self.delete([file.place for file in old if file.place not in new])

    def put_small(self, name: str, data: bytes) -> None:
        """Under `locked`: put a file that is no copy into our folder, in place of any earlier one of that name."""
        file = self._scratch(name)
        file.write_bytes(data)
        self.put({name: file})
        other = f"{self._there}/{name}{'' if self.transfer.suffix else ENCRYPTED}"
        if other in self.log.entries:
            with suppress(MaintdError):  # it is tried again with what is due to go
                self.delete([other])

    def delete(self, places: Collection[str]) -> None:
        """Under `locked`."""
        if places:
            self.remote.delete(places)
            self.log.drop(places)

    def reasons(self, copies: list[Copy]) -> keep.Reasons:
        """Why each of some copies stays on the remote, of those that do."""
        noted = self._folder.observe(record=False)
        manifests = {copy.key: copy.manifest for copy in self._folder.local("files")}  # they name the packs
        copies = [replace(copy, manifest=manifests[copy.key]) if copy.key in manifests else copy for copy in copies]
        return keep.keep(newest_first(copies), keep.rules_of(self._target), noted, self._folder.situation(noted))

    def _remove_due(self, kinds: Collection[Kind], shipment: Shipment) -> None:
        unfinished = {copy.key for copy, _ in self._waiting(SENT)}
        arrived = [copy for copy in self.sent() if copy.key not in unfinished]
        staying = self.reasons(arrived)
        due = [copy for copy in arrived if copy.kind in kinds and copy not in staying]
        superseded = self._superseded()
        keys = {copy.key for copy in due}
        places = [e.place for e in self.log.entries.values() if e.name in keys or e.name.rpartition("/")[0] in keys]
        folders = {place.partition("/")[0] for place in (*places, *superseded)}
        try:
            self.delete([*places, *superseded])
        except MaintdError as error:
            self._folder.control.check()
            shipment.refusal = error.cause
            readable = [place for place in superseded if not place.endswith(ENCRYPTED)]
            if readable and self.transfer.suffix:
                shipment.troubles.append(f"The unencrypted {readable[0]} could not be removed. {error.cause}")
            return
        shipment.removed += due
        if any(KINDS[copy.kind].parts for copy in due) or superseded:
            for folder in folders:
                self.remote.remove_empty(folder)

    def _superseded(self) -> list[str]:
        """The places of files that have since arrived in a better one, and of uploads that were never finished."""
        entries, suffix = self.log.entries, self.transfer.suffix
        found = []
        for entry in entries.values():
            best = entries.get(f"{self._there}/{entry.name}{suffix}")
            is_abandoned = entry.state == "sending" and not (self._folder.folder / entry.name).exists()
            if is_abandoned or (best and best is not entry and best.state == "there"):
                found.append(entry.place)
        return found


def discard(fetched: Copy) -> None:
    """Delete a copy that `fetch` has put in a work folder."""
    if fetched.file.is_dir():
        shutil.rmtree(fetched.file)
    else:
        fetched.file.unlink(missing_ok=True)
