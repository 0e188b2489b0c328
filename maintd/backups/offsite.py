"""Copies on an rclone remote: sent once verified, read back, and rotated like the local ones.

We delete only what the ledger lists, and the ledger lies among the local backups. So a machine that has
lost those, or never had them, cannot erase what the remote holds, however many backups it goes on to take.
"""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from maintd import files, units
from maintd.backups import catalog, container, offsite_points
from maintd.backups.catalog import Backup, Kind
from maintd.backups.rclone import Remote
from maintd.backups.rotation import rotate
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BadCopyError, BusyError, MaintdError
from maintd.model import JobResult, Status, now
from maintd.visit import Visit

KINDS: tuple[Kind, ...] = ("backup", "archive")
UNCHECKED = -1


@dataclass(frozen=True)
class RemoteCopy:
    name: str
    place: str
    """Its path on the remote."""
    size_bytes: int
    serial: int
    created_at: datetime
    good: bool = True


def remote_of(target: Target, control: Control) -> Remote:
    assert target.backup.offsite
    return Remote(target.backup.offsite, control)


def _folder(target: Target, kind: Kind) -> str:
    return f"{target.name}/archives" if kind == "archive" else target.name


def _describe(folder: str, name: str, size_bytes: int) -> RemoteCopy | None:
    with suppress(ValueError):
        if parts := catalog.NAME.fullmatch(name):
            created_at = datetime.strptime(parts["stamp"], catalog.STAMP).replace(tzinfo=UTC)
            return RemoteCopy(name, f"{folder}/{name}", size_bytes, int(parts["serial"]), created_at)
    return None


def copies(target: Target, control: Control, kind: Kind = "backup") -> list[RemoteCopy]:
    """Newest first, by the clock: serial numbers start again on a new machine."""
    if not target.backup.offsite:
        return []
    folder = _folder(target, kind)
    found = (_describe(folder, name, size) for name, size in remote_of(target, control).sizes(folder).items())
    return sorted(filter(None, found), key=lambda copy: (copy.created_at, copy.serial), reverse=True)


def fetch(visit: Visit, copy: RemoteCopy) -> Path:
    """Download to a file that ends with the visit. Unpacking it is what verifies it."""
    path = visit.scratch(copy.name)
    files.need_space(path.parent, copy.size_bytes, f"fetching {copy.name}")
    visit.control.step("fetching", copy.size_bytes)
    path.unlink(missing_ok=True)
    with files.create(path) as file:
        for chunk in remote_of(visit.target, visit.control).read(copy.place):
            if file.tell() + len(chunk) > copy.size_bytes:
                raise BadCopyError(f"The off-site {copy.name} is larger than the remote lists it.")
            file.write(chunk)
            visit.control.advance(len(chunk))
    return path


def run(visit: Visit) -> JobResult:
    """Needs neither the database nor its run lock."""
    target = visit.target
    if not target.backup.offsite:
        return JobResult(status=Status.SKIPPED, summary="backup.offsite is not set.")
    if visit.dry_run:
        return JobResult(summary=f"Would copy new backups and archives to {remote_of(target, visit.control)}.")
    if not any(copy.good and copy.ours for kind in KINDS for copy in catalog.backups(target, kind)):
        return JobResult(status=Status.SKIPPED, summary="There is no good backup to copy yet.")
    lock = files.try_lock(target.backup_dir / f".{target.name}.offsite-lock", like=target.path)
    if lock is None:
        raise BusyError("Another maintd is copying these backups off-site.", "Try again when it has finished.")
    try:
        return _Shipment(target, visit.control).send()
    finally:
        os.close(lock)


class _Shipment:
    def __init__(self, target: Target, control: Control) -> None:
        self._target = target
        self._control = control
        self._remote = remote_of(target, control)
        self._ledger_file = target.backup_dir / f".{target.name}.offsite.json"
        self._ledger: dict[str, int] = {}
        """What we have sent, by place: its size once it has been read back, and UNCHECKED until then."""
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeError):
            self._ledger = msgspec.json.decode(self._ledger_file.read_bytes(), type=dict[str, int])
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
        return JobResult(summary=summary, figures=dict(self._figures))

    def _send_all(self, kind: Kind) -> None:
        folder = _folder(self._target, kind)
        there = {copy.name: copy for copy in copies(self._target, self._control, kind)}
        here = {copy.path.name: copy for copy in catalog.backups(self._target, kind) if copy.ours}
        # A database of the same name may share the folder, and so the ledger. What it keeps here it keeps there.
        there = {
            n: copy for n, copy in there.items() if n in here or not (catalog.folder(self._target, kind) / n).exists()
        }
        checked = {name: copy for name, copy in there.items() if self._ledger.get(copy.place) == copy.size_bytes}
        waiting = [
            copy
            for name, local in here.items()
            if local.good and name not in checked and (copy := _describe(folder, name, local.size_bytes))
        ]
        newest = max(checked.values(), key=lambda copy: copy.serial, default=None)
        if newest and newest.name not in here and any(copy.serial <= newest.serial for copy in waiting):
            # The numbering has started again: the folder was emptied, and only the ledger was overlooked.
            for name in checked.keys() - here.keys():
                del self._ledger[checked.pop(name).place]
            self._save()
        unwanted = self._unwanted(kind, [*checked.values(), *waiting], here)
        for copy in waiting:
            if copy not in unwanted and self._send(here[copy.name], copy, exists=copy.name in there):
                checked[copy.name] = there[copy.name] = copy
        # Decided again, so that only copies which have arrived can take an older one's place.
        for copy in self._unwanted(kind, list(checked.values()), here):
            self._remote.delete(copy.place)
            del checked[copy.name], there[copy.name], self._ledger[copy.place]
            self._save()
            self._figures["rotated"] += 1
        self._figures["kept"] += len(checked)
        self._figures["inherited"] += sum(copy.place not in self._ledger for copy in there.values())

    def _unwanted(self, kind: Kind, ours: list[RemoteCopy], here: dict[str, Backup]) -> list[RemoteCopy]:
        if kind == "backup":
            ordered = sorted(ours, key=lambda copy: (copy.serial, copy.created_at), reverse=True)
            return rotate(ordered, self._target.backup).remove
        # Prune expires the local archive first, and only when it trusts the clock.
        limit = self._target.prune.keep_archives_s
        gone = [copy for copy in ours if copy.name not in here]
        return [copy for copy in gone if limit is not None and (now() - copy.created_at).total_seconds() > limit]

    def _send(self, local: Backup, copy: RemoteCopy, *, exists: bool) -> bool:
        try:
            container.unpack(local.path, None, self._control)
            with local.path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
        except FileNotFoundError:  # rotated away by a run that began meanwhile
            return False
        except BadCopyError as error:
            local.set_verdict(error.cause)
            self._troubles.append(str(error))
            return False
        foreign = exists and copy.place not in self._ledger
        if not foreign:
            self._ledger[copy.place] = UNCHECKED
            self._save()
            self._control.step("sending off-site")
            self._remote.write(local.path, copy.place)
        self._control.step("reading back", copy.size_bytes)
        arrived = hashlib.sha256()
        for chunk in self._remote.read(copy.place):
            arrived.update(chunk)
            self._control.advance(len(chunk))
        if arrived.digest() == digest:
            self._ledger[copy.place] = copy.size_bytes
            self._save()
            self._figures["sent"] += 1
            self._figures["sent_bytes"] += copy.size_bytes
            return True
        if foreign:
            self._troubles.append(f"The remote has another {copy.name}. Give each machine its own backup.offsite.")
        else:
            self._remote.delete(copy.place)
            self._troubles.append(f"{copy.name} came back from the remote changed, and was removed there.")
        return False

    def _save(self) -> None:
        files.publish(self._ledger_file, msgspec.json.encode(self._ledger), like=self._target.path)
