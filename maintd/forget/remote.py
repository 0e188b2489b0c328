"""Replacing the off-site copies. Call it once the local ones are done, so that nothing old can be sent afterwards.

A copy whose local twin was left is left too: each can still heal the other, and the old one would be sent again.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from shutil import rmtree

from maintd.base import files
from maintd.errors import BadCopyError, BusyError, DeferredError, MaintdError
from maintd.forget import chains, copies
from maintd.forget.task import Task
from maintd.points import Chain, describe
from maintd.repository import catalog, container, encryption, healing, makers, offsite, provenance, timeline
from maintd.repository.catalog import Backup, Kind
from maintd.repository.offsite import RemoteCopy
from maintd.repository.offsite_ledger import Ledger, Receipt
from maintd.repository.offsite_points import RemoteChains
from maintd.repository.rclone import NotFoundError, sha256_of

NAME = "the remote"
_PATIENCE_S = 60.0
_FETCHED = "fetched.db.zst"
"""Not its own name, under which the survey of makers deletes what it has fetched."""
_FURTHER = "It has points that its twin on this machine lacks. Delete that twin, and it will be rewritten by itself."


def erase(task: Task) -> None:
    target = task.visit.target
    healing.clear(target)
    if not target.backup.offsite:
        return
    with task.trying(NAME):
        log, remote = timeline.log_of(target), _Remote(task)
        files.make_folder(log.folder, like=target.path)
        with _locked(task, offsite.lock_file(target)):
            for kind in offsite.KINDS:
                remote.erase_copies(kind)
        with _locked(task, log.side_file("offsite-lock")):
            remote.erase_chains()


@contextmanager
def _locked(task: Task, lock: Path) -> Iterator[None]:
    if (descriptor := files.wait_for_lock(lock, _PATIENCE_S, task.visit.target.path, task.visit.control.sleep)) is None:
        raise BusyError("Another maintd is sending copies there.")
    try:
        yield
    finally:
        os.close(descriptor)


class _Remote:
    def __init__(self, task: Task) -> None:
        self._task, self._visit = task, task.visit
        self._target, self._control = task.visit.target, task.visit.control
        self._remote = RemoteChains(self._target, self._control)

    @cached_property
    def _makers(self) -> tuple[makers.Survey, set[provenance.Maker]]:
        survey = makers.Survey(self._visit)
        return survey, survey.ours()

    def _is_ours(self, maker: provenance.Maker, holds: Callable[[], bool]) -> bool:
        """Another machine's copy is never written to. It is named if it has the conversation, as a clone's would."""
        if provenance.is_anothers(self._target, maker[1]):
            return False
        survey, ours = self._makers
        if survey.includes(ours, maker):
            return True
        if holds():
            raise MaintdError(f"It is a copy of {':'.join(maker)}.", "Erase the conversation on that machine too.")
        return False

    def _require_done(self, local: Path) -> None:
        if {str(local), str(local.parent)} & self._task.left.keys():
            raise DeferredError("Its twin on this machine comes first.")

    def _require_keys(self, encrypted: bool) -> None:
        if encrypted and not self._target.backup.encrypt_to:
            raise MaintdError("It is encrypted, and backup.encrypt_to is not set.", "Set it again.")

    def erase_copies(self, kind: Kind) -> None:
        here, done = catalog.backups(self._target, kind), set()
        folder = f"{self._target.name}/archives" if kind == "archive" else self._target.name
        for copy in offsite.copies(self._target, self._control, kind):
            name = f"off-site {copy.place}"
            with self._task.trying(name):
                twin = self._twin(copy, here)
                if self._send_twin(copy, twin) if twin else self._rewrite(copy):
                    self._task.rewritten.append(name)
                done.add(copy.place)
            for work in (copy.name, _FETCHED):
                self._visit.scratch(work).unlink(missing_ok=True)
        for name in self._remote.sizes(folder):
            if catalog.SUFFIX in name and name.endswith(files.PARTIAL):  # of a killed upload
                place = f"{folder}/{name}"
                original = place.removesuffix(files.PARTIAL)
                with self._task.trying(f"off-site {place}"):
                    if original.endswith((catalog.SUFFIX, encryption.SUFFIX)) and original not in done:
                        raise MaintdError(f"It may be the only whole copy of {original}.", "Give it that name.")
                    self._remote.delete(place)

    def _twin(self, copy: RemoteCopy, here: list[Backup]) -> Backup | None:
        """On a shared remote a plain copy's name alone proves nothing."""
        local = next((local for local in here if offsite.is_twin(local, copy)), None)
        if local is None:
            return None
        self._require_done(local.path)
        if copy.encrypted or copy.place in Ledger(self._target).sizes:
            return local
        theirs = container.read_manifest(offsite.fetch(self._visit, copy))
        return local if local.manifest and local.manifest.created_at == theirs.created_at else None

    def _send_twin(self, copy: RemoteCopy, twin: Backup) -> bool:
        """It needs no secret key. False if the remote has it already."""
        if copy.encrypted and offsite.is_current(self._target, twin, copy):
            return False
        if not copy.encrypted and self._remote.sha256(copy.place) == sha256_of(twin.path):
            return False
        sent = offsite.send_again(self._target, self._control, twin, copy)
        if sent.place != copy.place:  # it is encrypted now
            with suppress(NotFoundError):
                self._remote.delete(copy.place)
        if not twin.ours:  # rotation removes what the ledger lists
            Ledger(self._target).drop(sent.place)
        return True

    def _rewrite(self, copy: RemoteCopy) -> bool:
        """One that only the remote has. It stays encrypted or plain, as it was. False if it needs no change."""
        file = offsite.fetch(self._visit, copy, self._visit.scratch(_FETCHED))
        if not self._is_ours(provenance.maker(container.read_manifest(file)), lambda: copies.holds(self._task, file)):
            return False
        size_bytes, changed = copy.size_bytes, copies.rewrite_packed(self._task, file)
        if changed:
            self._require_keys(copy.encrypted)
            sending = self._visit.scratch("sending") if copy.encrypted else file
            if copy.encrypted:
                encryption.encrypt(file, sending, self._target.backup.encrypt_to, self._control)
            # This may be the only copy there is, so a proven one lies beside it while it is replaced.
            self._send(sending, copy.place + files.PARTIAL)
            self._send(sending, copy.place)
            size_bytes = files.size_of(sending)
        if copy.place in (ledger := Ledger(self._target)).sizes:  # even if unchanged: the last run may have ended here
            receipt = Receipt(self._remote.sha256(copy.place), sha256_of(file)) if copy.encrypted else None
            ledger.note(copy.place, size_bytes, receipt)
        return changed

    def _send(self, file: Path, place: str) -> None:
        self._control.step("sending off-site")
        self._remote.write(file, place)
        if self._remote.sha256(place) != sha256_of(file):
            raise MaintdError("Its replacement came back from the remote changed.")

    def erase_chains(self) -> None:
        here = {chain.path.name: chain for chain in timeline.log_of(self._target).chains()}
        for chain in reversed(self._remote.listed()):
            name = f"off-site {chain.path.name}"
            with self._task.trying(name):
                if same := here.get(chain.path.name):  # which had nothing to erase
                    self._require_done(same.path)
                    if self._goes_further(chain, same) and chains.holds(self._task, self._fetch(chain)):
                        raise MaintdError(_FURTHER)
                elif self._put_successor(chain, here.get(chains.successor(chain).path.name)):
                    self._remote.remove(chain.path.name)
                    self._task.rewritten.append(name)

    def _put_successor(self, chain: Chain, twin: Chain | None) -> bool:
        """True once the remote has one, whole and read back. False if the chain needs none."""
        stored = self._remote.stored(chain)
        encrypted = any(name.endswith(encryption.SUFFIX) for name in stored)
        if twin:
            self._require_done(twin.path)
            if self._goes_further(chain, twin):
                raise MaintdError(_FURTHER)
        elif not stored:
            return False
        elif self._is_superseded(chain):
            return True
        else:
            fetched = self._fetch(chain)
            facts = describe(next(fetched.points()))
            ours = self._is_ours((facts.host, facts.source), lambda: chains.holds(self._task, fetched))
            if not (ours and chains.rewrite(self._task, fetched)):
                return False
            twin = chains.successor(fetched)
        self._require_keys(encrypted)
        self._remote.put(twin, twin.sealed_files())
        return True

    def _goes_further(self, chain: Chain, twin: Chain) -> bool:
        return not self._remote.segments(chain).keys() <= {file.name for file in twin.sealed_files()}

    def _is_superseded(self, chain: Chain) -> bool:
        """A run that was killed as it removed this chain has left any part of it, beside its whole successor."""
        new = chains.successor(chain)
        if self._remote.segments(chain).keys() <= self._remote.segments(new).keys():
            with suppress(BadCopyError):
                return bool(list(self._fetch(new).points()))
        return False

    def _fetch(self, chain: Chain) -> Chain:
        """Into a folder that holds nothing else."""
        fetched = replace(chain, path=self._visit.scratch("remote") / chain.path.name)
        rmtree(fetched.path.parent, ignore_errors=True)
        files.need_space(fetched.path, sum(self._remote.segments(chain).values()), "fetching the points")
        self._remote.get(chain, files.make_folder(fetched.path))
        return fetched
