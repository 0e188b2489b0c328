"""The loop over every copy: each is rewritten on this machine, fetched first if need be, and then sent."""

import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from maintd.config import known
from maintd.errors import DeferredError, MaintdError
from maintd.forget import chains, kinds
from maintd.forget.checking import Search
from maintd.forget.offsite import Offsite, Remote, maker_of
from maintd.forget.task import Task
from maintd.repository import identity, mirror
from maintd.repository.copy import KINDS, Copy
from maintd.repository.encryption import LockedError
from maintd.repository.sent import FOLDER, SentLog

REMOTE = "the remote"
VERSIONS = "the earlier versions of files that the remote keeps"
_EARLIER_RELEASE = "an earlier release"
"""Stands for the address in the log that the upgrade wrote."""
_FURTHER = "It has points that its twin on this machine lacks. Delete that twin, and it will be rewritten by itself."
_UPLOAD = re.compile(r"(.+?)(\.[0-9a-f]{8}\.age|\.age)?(\.[0-9a-z]{8})?\.partial")
"""What rclone leaves of a killed upload, and the place of the copy's file in it."""


def survey(task: Task) -> list[str]:
    """Only reads. Returns the names of the copies that have it, and leaves those that cannot be read in the task."""
    holders = []
    here = task.repository.local()
    for copy in here:
        with task.trying(str(copy.file)):
            if _learn(task, copy):
                holders.append(copy.name)
    if task.visit.target.backup.offsite:
        with task.trying(REMOTE):
            for there in Remote(task.repository).copies():
                if (there.is_ours or there.may_be_ours) and not _twin(there.copy, here):
                    with task.trying(there.name), _fetched(task, there) as fetched:
                        holders += [there.name] if _learn(task, fetched) else []
    return holders


def _learn(task: Task, copy: Copy) -> bool:
    has_rows = sum(task.subject.learn(*reading) for reading in kinds.of(copy).readings(task, copy))
    return bool(has_rows or kinds.has_proof(task, copy))


def _holds(task: Task, copy: Copy) -> bool:
    has_rows = task.subject.count(kinds.of(copy).readings(task, copy))
    return bool(has_rows or kinds.has_proof(task, copy))


@contextmanager
def _fetched(task: Task, there: Offsite) -> Iterator[Copy]:
    fetched = task.repository.fetched(there.copy)
    try:
        yield fetched
    finally:
        with suppress(FileNotFoundError):
            mirror.discard(fetched)


def _twin(there: Copy, here: list[Copy]) -> Copy | None:
    twins = (copy for copy in here if copy.key == there.key or chains.succeeds(copy, there))
    return max(twins, key=lambda copy: copy.name, default=None)


def erase_here(task: Task) -> None:
    repository = task.repository
    with task.trying("the points"), repository.captures_paused():
        repository.look_again()  # a capture that began before the rows went has ended by now
    _require_every_disk(task)
    for kind in KINDS:
        if kind != "points":  # whose rewriter does it, under the capture's lock
            with task.trying(str(repository.folder / KINDS[kind].folder)):
                repository.clear_partials(kind)
    for copy in repository.local():
        with task.trying(str(copy.file)):
            if copy.inherited == "another's":
                if _holds(task, copy):
                    raise MaintdError(copy.problem or "", kinds.DELETE_IT)
            elif copy.file.exists() and (new := kinds.of(copy).rewrite(task, copy)):
                task.rewritten.append(str(new.file))
    for file in sorted(task.visit.target.path.parent.iterdir()):
        if re.fullmatch(rf"{re.escape(task.visit.target.path.name)}(-\w+)?\.orphaned-.+", file.name):
            with task.trying(str(file)):
                kinds.require_unrelated(task, file)


def _require_every_disk(task: Task) -> None:
    """A repository that is missing has been deleted, or lies on a disk that is not mounted."""
    target, own = task.visit.target, task.repository.identity
    for folder in dict.fromkeys([*known.read(target.state_dir).repositories, *(own.earlier if own else ())]):
        with task.trying(folder):
            identity.require_disk(target, Path(folder))


def erase_offsite(task: Task, last_search: Search) -> None:
    """Once the local copies are done, so that nothing old can be sent afterwards."""
    if task.visit.target.backup.offsite:
        with task.trying(REMOTE), task.repository.mirror.locked():
            _ErasingThere(task, last_search).run()
    _name_former_remotes(task)


class _ErasingThere:
    def __init__(self, task: Task, last_search: Search) -> None:
        self._task = task
        self._repository = task.repository
        self._remote = Remote(task.repository)
        self._search = last_search
        self._has_replaced = False

    def run(self) -> None:
        task, repository, left_before = self._task, self._repository, set(self._task.left)
        done = set()
        listed = sorted(self._remote.copies(), key=lambda there: there.copy.name)  # a chain before its successor
        for there in listed:
            with task.trying(there.name):
                if not self._finish_removal(there, listed):
                    self._erase(there)
                done.add(f"{there.folder}/{there.copy.key}")
        for place in self._remote.strays():
            with task.trying(f"off-site {place}"):
                _remove_stray(task, place, done)
        if set(task.left) == left_before:
            _return_borrowed(task)
            with repository.changing_notes() as noted:
                reached = noted.forgotten_on.setdefault(task.subject.name, [])
                reached[:] = sorted({*reached, repository.mirror.log.file.name})
        keeps_versions = repository.mirror.remote.keeps_versions()
        if keeps_versions and self._has_replaced:
            remedy = "Delete them there, as `rclone backend cleanup-hidden` does on S3."
            task.leave(VERSIONS, MaintdError("The files that were replaced can still be fetched.", remedy))
        elif keeps_versions is not False:
            task.not_ours.append(VERSIONS if keeps_versions else "earlier versions of files, if the remote keeps any")

    def _finish_removal(self, there: Offsite, listed: list[Offsite]) -> bool:
        """Of a chain that has lost its first file, since its replacement had arrived."""
        parts = _parts(there.copy)
        for new in (other.copy for other in listed if other.folder == there.folder):
            is_replaced = chains.succeeds(new, there.copy) and parts < _parts(new) and min(_parts(new)) not in parts
            if is_replaced and (there.is_ours or there.may_be_ours):
                self._repository.mirror.delete([file.place for file in there.copy.offsite])
                self._repository.mirror.remote.remove_empty(there.folder)
                return True
        return False

    def _erase(self, there: Offsite) -> None:
        twin = _twin(there.copy, self._repository.local(there.copy.kind))
        # A kill may have torn the upload of one that was borrowed.
        if not (twin and (there.is_ours or (there.may_be_ours and self._repository.notes().of(twin.key).borrowed))):
            twin = self._twin_of_fetched(there, twin)
        if twin:
            self._send(there, twin)

    def _send(self, there: Offsite, twin: Copy) -> None:
        """One whose twin could not be rewritten is left too: each can still heal the other."""
        task, why_left = self._task, self._task.left.get(str(twin.file))
        if why_left and twin.file not in self._search.holding:
            raise DeferredError("Its twin on this machine comes first.")
        if KINDS[twin.kind].parts and not _parts(there.copy) <= {file.name for file in twin.files().values()}:
            with _fetched(task, there) as fetched:
                if _holds(task, fetched):
                    raise MaintdError(_FURTHER)
        elif not self._remote.has_already(there, twin):
            self._has_replaced = True
            self._remote.replace(there, twin)
            task.rewritten.append(there.name)
        if why_left:
            raise MaintdError(why_left)

    def _twin_of_fetched(self, there: Offsite, twin: Copy | None) -> Copy | None:
        """None if it stays as it is. Another machine's always does: it is named if it has the text, like a clone's."""
        try:
            with _fetched(self._task, there) as fetched:
                maker = maker_of(fetched)
                if there.is_ours or (there.may_be_ours and maker == socket.gethostname()):
                    return twin or self._borrow(fetched)
                if _holds(self._task, fetched):
                    raise MaintdError(f"It is a copy made by {maker}.", "Erase it on that machine too.")
        except LockedError:
            if there.is_ours or there.may_be_ours:
                raise
            self._task.not_ours.append(f"off-site {there.folder}, which is another machine's and encrypted")
        return None

    def _borrow(self, fetched: Copy) -> Copy | None:
        """Rewrite a copy that only the remote has, and keep it here meanwhile: a killed upload can tear it."""
        repository = self._repository
        if (new := kinds.of(fetched).rewrite(self._task, fetched)) is None:
            self._search.require_clean(fetched)
            return None
        with repository.changing_notes() as noted:
            note = noted.on(new.key)
            note.borrowed = note.inherited = True
        repository.take_in(new)
        borrowed = replace(new, path=repository.folder / new.key)
        self._search.copy(borrowed)
        return borrowed


def _parts(copy: Copy) -> set[str]:
    return {file.name.rpartition("/")[2] for file in copy.offsite}


def _return_borrowed(task: Task) -> None:
    repository = task.repository
    noted = repository.notes()
    for copy in repository.local():
        if noted.of(copy.key).borrowed:
            repository.remove(copy)


def _remove_stray(task: Task, place: str, done: set[str]) -> None:
    upload = _UPLOAD.fullmatch(place)
    if upload is None:
        raise MaintdError("It is part of no copy that maintd knows.", kinds.DELETE_IT)
    original, mirror = upload[1], task.repository.mirror
    copies = {original, original.rpartition("/")[0]}
    was_ours = any(sent.startswith(original) for sent in mirror.log.entries)
    is_sent_here = task.repository.identity and place.startswith(f"{task.repository.identity.folder}/")
    if not (copies & done or was_ours or is_sent_here):
        raise MaintdError(f"It may be the only whole copy of {original}.", "Give it that name, or delete it.")
    mirror.delete([place])


def _name_former_remotes(task: Task) -> None:
    """Their addresses may hold keys, so only a digest of each is known."""
    repository, address = task.repository, task.visit.target.backup.offsite
    settled = set(repository.notes().forgotten_on.get(task.subject.name, ()))
    if address:
        settled |= {SentLog.of(repository.folder, name).file.name for name in (address, _EARLIER_RELEASE)}
    for folder in (repository.folder, *(one.folder for one in repository.earlier)):
        for file in sorted((folder / FOLDER).glob("*.jsonl")):
            if file.name not in settled and SentLog(file).entries:
                remedy = f"Name it there again for one run. If it is gone, or is the present one, delete {file}."
                task.leave("the remote that backup.offsite used to name", MaintdError("It was not reached.", remedy))
