"""Copies on an rclone remote: sent once verified, read back, and rotated like the local ones.

We delete only what the ledger lists, and the ledger lies among the local backups. So a machine that has
lost those, or never had them, cannot erase what the remote holds, however many backups it goes on to take.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from maintd.base import files, units
from maintd.base.clock import now
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BadCopyError, BusyError, MaintdError
from maintd.model import JobResult, Status
from maintd.repository import catalog, container, encryption, offsite_ledger, offsite_points, pins, provenance
from maintd.repository.catalog import Backup, Kind
from maintd.repository.offsite_ledger import Ledger, Receipt
from maintd.repository.rclone import NotFoundError, Remote, sha256_of
from maintd.repository.rotation import rotate
from maintd.visit import Visit

KINDS: tuple[Kind, ...] = ("backup", "archive")
UNCHECKED = offsite_ledger.UNCHECKED
_NAME = re.compile(rf"(?P<name>{catalog.NAME.pattern})(\.(?P<tag>[0-9a-f]{{8}}){re.escape(encryption.SUFFIX)})?")


@dataclass(frozen=True)
class RemoteCopy:
    name: str
    """As a local copy has it."""
    place: str
    """Its path on the remote."""
    size_bytes: int
    serial: int
    created_at: datetime
    good: bool = True
    tag: str | None = None
    """Whose it is, if it is encrypted: see `provenance.tag`."""

    @property
    def encrypted(self) -> bool:
        return self.tag is not None


class _ChangedError(MaintdError):
    """What was read back is not what was sent."""


def remote_of(target: Target, control: Control) -> Remote:
    assert target.backup.offsite
    return Remote(target.backup.offsite, control)


def _folder(target: Target, kind: Kind) -> str:
    return f"{target.name}/archives" if kind == "archive" else target.name


def _describe(folder: str, name: str, size_bytes: int) -> RemoteCopy | None:
    with suppress(ValueError):
        if parts := _NAME.fullmatch(name):
            created_at = datetime.strptime(parts["stamp"], catalog.STAMP).replace(tzinfo=UTC)
            serial = int(parts["serial"])
            return RemoteCopy(parts["name"], f"{folder}/{name}", size_bytes, serial, created_at, tag=parts["tag"])
    return None


def copies(target: Target, control: Control, kind: Kind = "backup") -> list[RemoteCopy]:
    """Newest first, by the clock: serial numbers start again on a new machine."""
    if not target.backup.offsite:
        return []
    folder = _folder(target, kind)
    found = (_describe(folder, name, size) for name, size in remote_of(target, control).sizes(folder).items())
    return sorted(filter(None, found), key=lambda copy: (copy.created_at, copy.serial), reverse=True)


def sent(target: Target) -> list[datetime]:
    """When each backup was taken that the ledger says has arrived, oldest first. The remote is not asked."""
    places = (place.rpartition("/") for place, size in Ledger(target).sizes.items() if size != UNCHECKED)
    found = (_describe(folder, name, 0) for folder, _, name in places if folder == _folder(target, "backup"))
    return sorted(copy.created_at for copy in found if copy)


def fetch(visit: Visit, copy: RemoteCopy, path: Path | None = None) -> Path:
    """Download and decrypt to `path`, or to a file that ends with the visit. Unpacking it is what verifies it."""
    path = path or visit.scratch(copy.name)
    if not copy.encrypted:
        _download(visit, copy, path)
        return path
    encryption.require_identities(visit.control, copy.name)
    sealed = path.with_name(path.name + encryption.SUFFIX)
    try:
        _download(visit, copy, sealed)
        visit.control.step("decrypting")
        encryption.decrypt(sealed, path, copy.name, visit.control)
    finally:
        sealed.unlink(missing_ok=True)
    return path


def _download(visit: Visit, copy: RemoteCopy, path: Path) -> None:
    files.need_space(path.parent, copy.size_bytes, f"fetching {copy.name}")
    visit.control.step("fetching", copy.size_bytes)
    path.unlink(missing_ok=True)
    with files.create(path) as file:
        for chunk in remote_of(visit.target, visit.control).read(copy.place):
            if file.tell() + len(chunk) > copy.size_bytes:
                raise BadCopyError(f"The off-site {copy.name} is larger than the remote lists it.")
            file.write(chunk)
            visit.control.advance(len(chunk))


def is_intact(visit: Visit, copy: RemoteCopy, path: Path | None = None) -> bool | None:
    """Reads every byte, and needs no secret. None for an encrypted copy that this installation did not send."""
    path = path or visit.scratch(copy.name)
    try:
        if copy.encrypted:
            receipt = Ledger(visit.target).receipts.get(copy.place)
            visit.control.step("reading back", copy.size_bytes)
            return remote_of(visit.target, visit.control).sha256(copy.place) == receipt.sha256 if receipt else None
        container.unpack(fetch(visit, copy, path), None, visit.control)
    except (BadCopyError, NotFoundError):
        return False
    finally:
        path.unlink(missing_ok=True)
    return True


def is_twin(local: Backup, copy: RemoteCopy) -> bool:
    """As far as its name shows."""
    tag = local.manifest and provenance.tag(provenance.maker(local.manifest))
    return local.path.name == copy.name and (not copy.encrypted or tag in (None, copy.tag))


def is_current(target: Target, local: Backup, copy: RemoteCopy) -> bool:
    """Whether an encrypted copy was made of the local file as that is now."""
    receipt = Ledger(target).receipts.get(copy.place)
    return receipt is not None and receipt.plain_sha256 == sha256_of(local.path)


def lock_file(target: Target) -> Path:
    return target.backup_dir / f".{target.name}.offsite-lock"


@contextmanager
def locked(target: Target) -> Iterator[None]:
    lock = files.try_lock(lock_file(target), like=target.path)
    if lock is None:
        raise BusyError("Another maintd is copying these backups off-site.", "Try again when it has finished.")
    try:
        yield
    finally:
        os.close(lock)


def send_again(target: Target, control: Control, local: Backup, replacing: RemoteCopy | None = None) -> RemoteCopy:
    """Verify a local copy, send it and read it back. The caller holds `locked`."""
    return _upload(target, control, Ledger(target), local, replacing)


def _upload(target: Target, control: Control, ledger: Ledger, local: Backup, old: RemoteCopy | None) -> RemoteCopy:
    """The one way out for a backup or archive, so that none leaves unencrypted that should not."""
    keys, remote = target.backup.encrypt_to, remote_of(target, control)
    if old and old.encrypted and not keys:
        raise MaintdError(f"The off-site {old.name} is encrypted, and backup.encrypt_to is not set.", "Set it again.")
    manifest = container.unpack(local.path, None, control)
    name = local.path.name + (f".{provenance.tag(provenance.maker(manifest))}{encryption.SUFFIX}" if keys else "")
    copy = _describe(_folder(target, manifest.kind), name, 0)
    assert copy
    sealed = target.backup_dir / f".{target.name}.offsite-sending"
    try:
        file, plain_digest = local.path, sha256_of(local.path)
        if keys:
            control.step("encrypting")
            encryption.encrypt(local.path, file := sealed, keys, control)
        digest, size_bytes = sha256_of(file) if keys else plain_digest, files.size_of(file)
        ledger.note(copy.place, UNCHECKED)
        control.step("sending off-site")
        remote.write(file, copy.place)
    finally:
        sealed.unlink(missing_ok=True)
    control.step("reading back", size_bytes)
    if remote.sha256(copy.place) != digest:
        remote.delete(copy.place)
        raise _ChangedError(f"{copy.name} came back from the remote changed, and was removed there.")
    ledger.note(copy.place, size_bytes, Receipt(digest, plain_digest) if keys else None)
    if old and old.place != copy.place and old.place in ledger.sizes:
        with suppress(NotFoundError):
            remote.delete(old.place)
        ledger.drop(old.place)
    return replace(copy, size_bytes=size_bytes)


def run(visit: Visit) -> JobResult:
    """Needs neither the database nor its run lock."""
    target = visit.target
    if not target.backup.offsite:
        return JobResult(status=Status.SKIPPED, summary="backup.offsite is not set.")
    if visit.dry_run:
        return JobResult(summary=f"Would copy new backups and archives to {remote_of(target, visit.control)}.")
    catalog.require_disk(target)
    if not any(copy.good and copy.ours for kind in KINDS for copy in catalog.backups(target, kind)):
        return JobResult(status=Status.SKIPPED, summary="There is no good backup to copy yet.")
    with locked(target):
        return _Shipment(target, visit.control).send()


class _Shipment:
    def __init__(self, target: Target, control: Control) -> None:
        self._target = target
        self._control = control
        self._remote = remote_of(target, control)
        self._ledger = Ledger(target)
        self._unencrypted = 0
        self._figures = dict.fromkeys(("sent", "sent_bytes", "kept", "rotated", "inherited"), 0)
        self._troubles: list[str] = []

    def send(self) -> JobResult:
        for kind in KINDS:
            self._send_all(kind)
        with suppress(BusyError):  # the daemon is sending them
            offsite_points.send(self._target, self._control, thorough=True)
        self._control.check()
        if self._troubles:
            raise MaintdError(" ".join(self._troubles[:3]))
        sent, size, kept, rotated, inherited = self._figures.values()
        summary = f"Sent and read back {units.count(sent, 'file')} ({units.size(size)}); {kept} kept on {self._remote}"
        summary += f", {rotated} rotated away" if rotated else ""
        summary += f"; {inherited} from an earlier installation left alone." if inherited else "."
        if self._target.backup.encrypt_to and self._unencrypted:
            summary += f" Earlier and still unencrypted there: {units.count(self._unencrypted, 'file')}."
        return JobResult(summary=summary, figures=dict(self._figures))

    def _send_all(self, kind: Kind) -> None:
        folder, sizes = _folder(self._target, kind), self._ledger.sizes
        here = {copy.path.name: copy for copy in catalog.backups(self._target, kind) if copy.ours}
        there = self._there(kind, here)
        checked = {name: copy for name, copy in there.items() if sizes.get(copy.place) == copy.size_bytes}
        waiting = [
            copy
            for name, local in here.items()
            if local.good and name not in checked and (copy := _describe(folder, name, local.size_bytes))
        ]
        newest = max(checked.values(), key=lambda copy: copy.serial, default=None)
        if newest and newest.name not in here and any(copy.serial <= newest.serial for copy in waiting):
            # The numbering has started again: the folder was emptied, and only the ledger was overlooked.
            for name in checked.keys() - here.keys():
                self._ledger.drop(checked.pop(name).place)
        unwanted = self._unwanted(kind, [*checked.values(), *waiting], here)
        for copy in waiting:
            if copy not in unwanted and (arrived := self._send(here[copy.name], there.get(copy.name))):
                checked[copy.name] = there[copy.name] = arrived
        # Decided again, so that only copies which have arrived can take an older one's place.
        for copy in self._unwanted(kind, list(checked.values()), here):
            self._remote.delete(copy.place)
            del checked[copy.name], there[copy.name]
            self._ledger.drop(copy.place)
            self._figures["rotated"] += 1
        self._figures["kept"] += len(checked)
        self._figures["inherited"] += sum(copy.place not in sizes for copy in there.values())
        self._unencrypted += sum(not copy.encrypted for copy in there.values())

    def _there(self, kind: Kind, here: dict[str, Backup]) -> dict[str, RemoteCopy]:
        """By name. Of a plain and an encrypted one, that which the ledger lists."""
        found: dict[str, RemoteCopy] = {}
        for copy in copies(self._target, self._control, kind):
            if copy.name in here:
                may_be_ours = is_twin(here[copy.name], copy)
            else:  # a database of the same name may share the folder and the ledger: what it keeps here stays there
                may_be_ours = not (catalog.folder(self._target, kind) / copy.name).exists()
            if may_be_ours and (copy.place in self._ledger.sizes or copy.name not in found):
                found[copy.name] = copy
        return found

    def _unwanted(self, kind: Kind, ours: list[RemoteCopy], here: dict[str, Backup]) -> list[RemoteCopy]:
        if kind == "backup":
            ordered = sorted(ours, key=lambda copy: (copy.serial, copy.created_at), reverse=True)
            return rotate(ordered, self._target.backup, lambda copy: pins.reason(self._target, copy.name)).remove
        # Prune expires the local archive first, and only when it trusts the clock.
        limit = self._target.prune.keep_archives_s
        gone = [copy for copy in ours if copy.name not in here]
        return [copy for copy in gone if limit is not None and (now() - copy.created_at).total_seconds() > limit]

    def _send(self, local: Backup, there: RemoteCopy | None) -> RemoteCopy | None:
        foreign = there is not None and there.place not in self._ledger.sizes
        try:
            if there and foreign and not there.encrypted:
                copy = self._adopt(local, there)
            elif there and foreign and not self._target.backup.encrypt_to:
                return None  # it is there already, and must not be given away
            else:
                copy = _upload(self._target, self._control, self._ledger, local, there)
        except FileNotFoundError:  # rotated away by a run that began meanwhile
            return None
        except (BadCopyError, _ChangedError) as error:
            if isinstance(error, BadCopyError):
                local.set_verdict(error.cause)
            self._troubles.append(str(error))
            return None
        self._figures["sent"] += 1
        self._figures["sent_bytes"] += copy.size_bytes
        return copy

    def _adopt(self, local: Backup, there: RemoteCopy) -> RemoteCopy:
        container.unpack(local.path, None, self._control)
        self._control.step("reading back", there.size_bytes)
        if self._remote.sha256(there.place) != sha256_of(local.path):
            raise _ChangedError(f"The remote has another {there.name}. Give each machine its own backup.offsite.")
        self._ledger.note(there.place, there.size_bytes)
        return there
