"""Points on the rclone remote: each chain's sealed files, under `NAME/points/CHAIN/`, sent in batches and read back.

As with backups, we delete only what the ledger lists, and the ledger lies among the local points.
"""

import hashlib
import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from maintd.base import files
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BadCopyError, BusyError, MaintdError
from maintd.points import Chain, PointLog
from maintd.points.chain import SEALED
from maintd.repository import encryption, lag, timeline
from maintd.repository.rclone import ALIAS, NotFoundError, Remote, sha256_of
from maintd.visit import Visit

_NOTHING = -1
_ENCRYPTED = SEALED + encryption.SUFFIX
_SENDING, _RECEIPTS = "sending", "offsite-digests"
"""In a local chain's folder."""


class RemoteChains(Remote):
    def __init__(self, target: Target, control: Control) -> None:
        assert target.backup.offsite
        super().__init__(target.backup.offsite, control)
        self._folder = f"{target.name}/points"
        self._public_keys = target.backup.encrypt_to

    def listed(self) -> list[Chain]:
        """Newest first, by the clock: serial numbers start again on a new machine."""
        chains = filter(None, (Chain.at(Path(name)) for name in self.folders(self._folder)))
        return sorted(chains, key=lambda chain: (chain.started_at, chain.serial), reverse=True)

    def stored(self, chain: Chain) -> dict[str, int]:
        """Its files, named as the remote has them."""
        sizes = self.sizes(f"{self._folder}/{chain.path.name}")
        return {name: size for name, size in sorted(sizes.items()) if name.endswith((SEALED, _ENCRYPTED))}

    def segments(self, chain: Chain) -> dict[str, int]:
        """Its files, named as they are here."""
        return {name.removesuffix(encryption.SUFFIX): size for name, size in self.stored(chain).items()}

    def put(self, chain: Chain, segments: list[Path]) -> None:
        """The one way out for points, so that none leaves unencrypted that should not."""
        if not self._public_keys:
            self._put(chain, chain.path, segments)
            return
        folder = chain.path / _SENDING
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)
        try:
            files.hand_over(folder, chain.path)
            sealed = [folder / (segment.name + encryption.SUFFIX) for segment in segments]
            for segment, file in zip(segments, sealed, strict=True):
                encryption.encrypt(segment, file, self._public_keys, self._control)
            self._put(chain, folder, sealed)
            with suppress(FileExistsError):
                files.create(chain.path / _RECEIPTS).close()
            with (chain.path / _RECEIPTS).open("a") as receipts:
                # Each line begins with its newline, so that a torn one spoils no other.
                receipts.writelines(f"\n{file.name} {files.size_of(file)} {sha256_of(file)}" for file in sealed)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _put(self, chain: Chain, folder: Path, sending: list[Path]) -> None:
        with tempfile.NamedTemporaryFile("w") as names:
            names.write("".join(f"{file.name}\n" for file in sending))
            names.flush()
            words = (f"--files-from-raw={names.name}", "--no-traverse", str(folder), self._at(chain.path.name))
            self._do("copy", "--ignore-times", *words)
            self._do("check", "--download", "--one-way", *words)

    def get(self, chain: Chain, folder: Path, only: str = f"*{SEALED}") -> None:
        """Download and decrypt."""
        self.download(chain, folder, only)
        for sealed in sorted(folder.glob(f"*{_ENCRYPTED}")):
            try:
                encryption.decrypt(sealed, sealed.with_suffix(""), f"point chain {chain.path.name}", self._control)
            except BadCopyError:
                sealed.with_suffix("").touch(0o600)  # its reader then reports damage, and not an early end
            sealed.unlink()

    def download(self, chain: Chain, folder: Path, only: str = f"*{SEALED}") -> None:
        patterns = (f"--include=/{only}", f"--include=/{only}{encryption.SUFFIX}")
        self._do("copy", *patterns, "--transfers=16", self._at(chain.path.name), str(folder))

    def remove(self, name: str) -> None:
        with suppress(NotFoundError):
            self._do("purge", self._at(name))

    def _at(self, name: str) -> str:
        return f"{ALIAS}:{self._folder}/{name}"

    def _do(self, *words: str) -> bytes:
        return b"".join(self._run(*words))


def chains(target: Target, control: Control) -> list[Chain]:
    """Newest first. Their paths are only names."""
    return RemoteChains(target, control).listed() if target.backup.offsite else []


def fetch(visit: Visit, chain: Chain, folder: Path | None = None) -> Chain:
    """Download and decrypt to `folder`, which is emptied first, or else to the work folder."""
    remote, folder = RemoteChains(visit.target, visit.control), folder or visit.scratch(chain.path.name)
    stored = remote.stored(chain)
    if any(name.endswith(_ENCRYPTED) for name in stored):
        encryption.require_identities(visit.control, f"point chain {chain.path.name}")
    shutil.rmtree(folder, ignore_errors=True)
    files.need_space(folder, sum(stored.values()), "fetching the points")
    visit.control.step("fetching the points")
    files.make_folder(folder)
    if stored:
        remote.get(chain, folder)
    return replace(chain, path=folder)


def send(target: Target, control: Control, *, thorough: bool = False) -> int:
    """Send the points that have not left yet, and return their size. With nothing new, the remote is not asked.

    `thorough` asks it what it has, and sends again what it has lost.
    """
    log, local = timeline.log_of(target), lag.read(target, "local")
    if not log.chains():
        return 0
    lock = _lock(log)
    try:
        sent_bytes = _Batch(target, log, control).send(thorough)
    except MaintdError as error:
        control.check()
        lag.fell_behind(target, "offsite", error)
        raise
    finally:
        os.close(lock)
    if local and local.current_at:
        lag.caught_up(target, "offsite", local.current_at)
    return sent_bytes


def damaged(visit: Visit, chain: Chain, folder: Path | None = None) -> list[Path]:
    """The files of a local chain that were sent, and that the remote has lost or changed. It needs no secret."""
    remote, folder = RemoteChains(visit.target, visit.control), folder or visit.scratch("read-back")
    reached = _Batch(visit.target, timeline.log_of(visit.target), visit.control).reached(chain)
    receipts = _receipts(chain)

    def is_intact(file: Path) -> bool:
        if (sealed := folder / (file.name + encryption.SUFFIX)).exists():
            return sealed.name in receipts and receipts[sealed.name][1] == sha256_of(sealed)
        return (folder / file.name).exists() and sha256_of(folder / file.name) == sha256_of(file)

    shutil.rmtree(folder, ignore_errors=True)
    try:
        if there := remote.stored(chain):
            files.need_space(folder, sum(there.values()), "reading the points back")
            visit.control.step("reading the points back")
            remote.download(chain, files.make_folder(folder))
        return [file for file in chain.sealed_files() if int(file.stem) <= reached and not is_intact(file)]
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def send_again(target: Target, control: Control, chain: Chain, segments: list[Path]) -> None:
    """Raises BadCopyError, and sends nothing, if the local chain is damaged."""
    lock = _lock(timeline.log_of(target))
    try:
        for _ in chain.frames():
            control.check()
        if not target.backup.encrypt_to and _receipts(chain):
            raise MaintdError("The off-site points are encrypted, and backup.encrypt_to is not set.", "Set it again.")
        RemoteChains(target, control).put(chain, segments)
    finally:
        os.close(lock)


def _lock(log: PointLog) -> int:
    if (lock := files.try_lock(log.side_file("offsite-lock"), like=log.database)) is None:
        raise BusyError("Another maintd is sending these points off-site.", "Try again when it has finished.")
    return lock


def _receipts(chain: Chain) -> dict[str, tuple[int, str]]:
    """The size and SHA-256 of each encrypted file, as it was last sent."""
    with suppress(FileNotFoundError):
        lines = re.findall(r"(?m)^(\S+) (\d+) ([0-9a-f]{64})$", (chain.path / _RECEIPTS).read_text(errors="replace"))
        return {name: (int(size), digest) for name, size, digest in lines}
    return {}


class _Ledger(msgspec.Struct):
    remote: str = ""
    """A digest of the address and the database's name."""
    chains: dict[str, int] = {}
    """The last segment of each that has been read back."""


class _Batch:
    def __init__(self, target: Target, log: PointLog, control: Control) -> None:
        self._log = log
        self._control = control
        self._remote = RemoteChains(target, control)
        self._file = log.side_file("offsite.json")
        self._ledger = _Ledger(hashlib.sha256(os.fsencode(f"{target.backup.offsite}/{target.name}")).hexdigest())
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeError):
            stored = msgspec.json.decode(self._file.read_bytes(), type=_Ledger)
            if stored.remote == self._ledger.remote:
                self._ledger = stored

    def send(self, thorough: bool) -> int:
        # The backlog goes first: while the remote is down, sealing at every try would leave a small file for each.
        sent_bytes = self._send_sealed(thorough)
        self._log.seal(self._control)
        sent_bytes += self._send_sealed(thorough=False)
        self._expire()
        return sent_bytes

    def _send_sealed(self, thorough: bool) -> int:
        sent_bytes = 0
        for chain in reversed(self._log.chains()):
            if chain.fetched_mark.exists():
                continue
            reached, sealed = self._ledger.chains.get(chain.path.name, _NOTHING), chain.sealed_files()
            lost = self._lost(chain, sealed) if thorough and reached != _NOTHING else set()
            waiting = [file for file in sealed if int(file.stem) > reached or file in lost]
            if waiting and not chain.problem and self._is_whole(chain, int(waiting[0].stem)):
                if chain.path.name not in self._ledger.chains:
                    self._ledger.chains[chain.path.name] = _NOTHING
                    self._save()
                self._control.step("sending points off-site")
                self._remote.put(chain, waiting)
                self._ledger.chains[chain.path.name] = int(sealed[-1].stem)
                self._save()
                sent_bytes += sum(map(files.size_of, waiting))
        return sent_bytes

    def _lost(self, chain: Chain, sealed: list[Path]) -> set[Path]:
        there, receipts = self._remote.stored(chain), _receipts(chain)

        def is_there(file: Path) -> bool:
            if (name := file.name + encryption.SUFFIX) in there:
                return name not in receipts or receipts[name][0] == there[name]
            return there.get(file.name) == files.size_of(file)

        return {file for file in sealed if not is_there(file)}

    def reached(self, chain: Chain) -> int:
        return self._ledger.chains.get(chain.path.name, _NOTHING)

    def _is_whole(self, chain: Chain, first: int) -> bool:
        try:
            for _ in chain.frames(first):
                self._control.check()
        except BadCopyError:
            return self._log.verify(self._control).get(chain, "expired") is None  # which looks again, under the lock
        return True

    def _expire(self) -> None:
        """What has expired here goes there too, once a later chain has arrived."""
        here = self._log.chains()
        arrived = [chain for chain in here if self._ledger.chains.get(chain.path.name, _NOTHING) != _NOTHING]
        if not arrived:
            return
        for name in self._ledger.chains.keys() - {chain.path.name for chain in here}:
            # If the numbering has started again, the folder was emptied and only the ledger overlooked.
            if (gone := Chain.at(Path(name))) and gone.serial < here[0].serial:
                self._remote.remove(name)
            del self._ledger.chains[name]
            self._save()

    def _save(self) -> None:
        files.publish(self._file, msgspec.json.encode(self._ledger), like=self._log.database)
