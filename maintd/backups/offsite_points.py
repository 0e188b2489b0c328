"""Points on the rclone remote: each chain's sealed files, under `NAME/points/CHAIN/`, sent in batches and read back.

As with backups, we delete only what the ledger lists, and the ledger lies among the local points.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import islice
from pathlib import Path

import msgspec

from maintd import files
from maintd.backups import lag, provenance, timeline
from maintd.backups.rclone import ALIAS, NotFoundError, Remote
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BadCopyError, BusyError, MaintdError
from maintd.points import Chain, PointLog, describe
from maintd.points.chain import SEALED
from maintd.visit import Visit

_NOTHING = -1


class RemoteChains(Remote):
    def __init__(self, target: Target, control: Control) -> None:
        assert target.backup.offsite
        super().__init__(target.backup.offsite, control)
        self._folder = f"{target.name}/points"

    def listed(self) -> list[Chain]:
        """Newest first, by the clock: serial numbers start again on a new machine."""
        try:
            listing = self._do("lsjson", "--dirs-only", "--no-modtime", "--no-mimetype", f"{ALIAS}:{self._folder}")
        except NotFoundError:
            return []
        chains = filter(None, (Chain.at(Path(entry["Name"])) for entry in json.loads(listing)))
        return sorted(chains, key=lambda chain: (chain.started_at, chain.serial), reverse=True)

    def segments(self, chain: Chain) -> dict[str, int]:
        sizes = self.sizes(f"{self._folder}/{chain.path.name}")
        return {name: size for name, size in sizes.items() if name.endswith(SEALED)}

    def put(self, chain: Chain, segments: list[Path]) -> None:
        with tempfile.NamedTemporaryFile("w") as names:
            names.write("".join(f"{segment.name}\n" for segment in segments))
            names.flush()
            words = (f"--files-from-raw={names.name}", "--no-traverse", str(chain.path), self._at(chain.path.name))
            self._do("copy", "--ignore-times", *words)
            self._do("check", "--download", "--one-way", *words)

    def get(self, chain: Chain, folder: Path) -> None:
        self._do("copy", f"--include=/*{SEALED}", "--transfers=16", self._at(chain.path.name), str(folder))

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


def fetched(visit: Visit, moment: datetime | None) -> Iterator[Chain]:
    """The chains that began by `moment`, newest first. Each is downloaded as it is asked for, to the work folder."""
    for chain in chains(visit.target, visit.control):
        if moment is None or chain.started_at <= moment:
            remote, folder = RemoteChains(visit.target, visit.control), visit.scratch(chain.path.name)
            shutil.rmtree(folder, ignore_errors=True)
            files.need_space(folder, sum(remote.segments(chain).values()), "fetching the points")
            visit.control.step("fetching the points")
            remote.get(chain, files.make_folder(folder))
            if not _is_anothers(visit.target, here := replace(chain, path=folder)):
                yield here


def _is_anothers(target: Target, chain: Chain) -> bool:
    """The remote's folder goes by name alone."""
    with suppress(BadCopyError):  # for the search to report
        return any(provenance.is_anothers(target, describe(base).source) for base in islice(chain.points(), 1))
    return False


def send(target: Target, control: Control, *, thorough: bool = False) -> int:
    """Send the points that have not left yet, and return their size. With nothing new, the remote is not asked.

    `thorough` asks it what it has, and sends again what it has lost.
    """
    log, local = timeline.log_of(target), lag.read(target, "local")
    if not log.chains():
        return 0
    if (lock := files.try_lock(log.side_file("offsite-lock"), like=target.path)) is None:
        raise BusyError("Another maintd is sending these points off-site.", "Try again when it has finished.")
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
            reached, sealed = self._ledger.chains.get(chain.path.name, _NOTHING), chain.sealed_files()
            there = self._remote.segments(chain) if thorough and reached != _NOTHING else None
            waiting = [
                file
                for file in sealed
                if int(file.stem) > reached or (there is not None and there.get(file.name) != files.size_of(file))
            ]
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
