"""A lost machine: which databases a remote holds, where each belongs here, and bringing one back with its copies."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from maintd.base import units
from maintd.config import Config, discovery, names
from maintd.config.settings import Access, BackupSettings, Target
from maintd.control import Control
from maintd.errors import Exit, MaintdError
from maintd.model import JobResult, Status
from maintd.past import recallable
from maintd.repository import remotes
from maintd.repository.stored import Stored
from maintd.repository.transfer import Transfer
from maintd.restore import store
from maintd.scratch import Scratch
from maintd.visit import Visit

REHEARSAL_FOLDER = ".maintd-rehearsal"
_USUAL_HOME = re.compile(r"(/var)?/(home|Users)/[^/]+|/root(?=/)")


def in_hermes_home(name: str, source: Path) -> Path | None:
    if source.name != discovery.STORE:
        return None
    is_profile = source.parent.parent.name == "profiles"
    if is_profile and (name.startswith("hermes-") or source.parents[2].name == ".hermes"):
        return Path(*source.parts[-3:])
    return Path(discovery.STORE) if name == "hermes" or source.parent.name == ".hermes" else None


def target_of(config: Config, name: str, source: Path, old_home: str | None = None) -> Target:
    """Where a database of another time or machine belongs. A Hermes store goes to this user's Hermes.

    With `old_home`, even an unknown one, what lay in that home goes into this user's.
    """
    place = source if old_home is None else in_new_home(source, old_home)
    for matches in (lambda t: t.path in (source, place), lambda t: t.name == name and not names.says_nothing(name)):
        if target := next(filter(matches, config.targets), None):
            return target
    inside = in_hermes_home(name, source)
    return config.target_for(discovery.hermes_home() / inside if inside else place)


def in_new_home(path: Path, old_home: str) -> Path:
    """Copies from earlier releases do not say where the home was."""
    if not old_home and (usual := _USUAL_HOME.match(str(path))):
        old_home = usual[0]
    if old_home.strip("/") and path.is_relative_to(old_home):
        return Path.home() / path.relative_to(old_home)
    return path


def looking_at(target: Target, address: str) -> Target:
    return replace(target, backup=replace(target.backup, offsite=address))


@contextmanager
def visiting_remote(
    address: str, access: Access, control: Control, encrypt_to: tuple[str, ...] = ()
) -> Iterator[Transfer]:
    """For small files, and on behalf of no database, so that nothing is left on this machine."""
    with tempfile.TemporaryDirectory(prefix="maintd-") as name:
        folder, backup = Path(name), BackupSettings(offsite=address, encrypt_to=encrypt_to)
        target = Target(folder / "none", "none", folder, folder, backup=backup, access=access)
        with closing(Scratch(target, private=True)) as scratch:
            yield Transfer(target, control, scratch)


def repositories(address: str, access: Access, control: Control, *, deeper: bool = True) -> list[Stored]:
    """The latest of each database. A remote that has a folder for each machine will do too."""
    with visiting_remote(address, access, control) as transfer:
        if (found := remotes.heads(remotes.survey(transfer))) or not deeper:
            return found
        folders = transfer.remote.folders()
    above = address if address.endswith((":", "/")) else f"{address}/"
    return [one for name in folders for one in repositories(above + name, access, control, deeper=False)]


def small_files(found: list[Stored], name: str, access: Access, control: Control) -> list[bytes | None]:
    """From each of them the file of that name, unless it has none that can be read."""
    read = {}
    for address in {one.address for one in found}:
        having = [one.key for one in found if one.address == address and any(file.name == name for file in one.files)]
        with visiting_remote(address, access, control) as transfer:
            read[address] = transfer.read_small(having, name)
    contents = (read[one.address].get(one.key) for one in found)
    return [data if isinstance(data, bytes) else None for data in contents]


def rehearsal_of(stored: Stored, folder: Path, access: Access) -> Target:
    """Its whole path is repeated under the folder, where maintd's own files go too. It has no alerts or service."""
    assert stored.identity
    path = folder / os.path.normpath(f"/{stored.identity.path}").lstrip("/")
    ours = folder / REHEARSAL_FOLDER
    backup = BackupSettings(offsite=stored.address, dir=ours / "copies")
    return Target(path, stored.name, ours, ours, backup=backup, access=replace(access, host=stored.key))


def machines(found: list[Stored]) -> dict[str, datetime]:
    """Each as --host takes it, with when it was last heard from, newest first."""
    last: dict[str, datetime] = {}
    for at, label in sorted(((one.ended_at, remotes.label(one, found)) for one in found if one.ended_at), reverse=True):
        last.setdefault(label, at)
    return last


def bring_back(visit: Visit, *, yes: bool, at: str | None = None) -> JobResult:
    """The database, and then the archives and points that this machine lacks. No failure of those hides the first."""
    result = store.restore(visit, None, None, yes=yes, at=at)
    for fetch in (_fetch_archives, _limit_recall, _fetch_points):
        with _noting_failure(visit, result):
            fetch(visit, result)
    return result


@contextmanager
def _noting_failure(visit: Visit, result: JobResult) -> Iterator[None]:
    try:
        yield
    except MaintdError as error:
        visit.control.check()
        result.summary += f" {error}"
        result.status, result.exit_code = Status.FAILED, Exit.FAILED


def _fetch_archives(visit: Visit, result: JobResult) -> None:
    repository, fetched = visit.repository, 0
    here = {copy.name for copy in repository.local("archive") if copy.good}
    for copy in repository.only_offsite("archive"):
        if copy.name not in here:
            with _noting_failure(visit, result):
                if not visit.dry_run:
                    repository.take_in(copy)
                fetched += 1
    result.figures["archives"] = fetched
    if fetched:
        result.summary += f" {'Would fetch' if visit.dry_run else 'Fetched'} {units.count(fetched, 'archive')}."


def _limit_recall(visit: Visit, result: JobResult) -> None:
    """The archives also hold conversations that had not left the store, or had come back to it."""
    if visit.dry_run or not (result.figures.get("archives") and visit.layout().app.sessions):
        return
    with visit.db.read() as reader:
        present = recallable.sessions_in(reader)
    visit.reopen()
    recallable.note_store(visit.repository, present)
    recallable.take_from_remote(visit.repository)


def _fetch_points(visit: Visit, result: JobResult) -> None:
    """Not among this machine's own, whose order they would upset. What stays behind, `restore --at` fetches."""
    repository = visit.repository
    result.figures["point_chains"] = 0
    here, noted = repository.local("points"), repository.notes()
    if visit.dry_run or not all(noted.of(copy.key).inherited for copy in here):
        return
    for copy in repository.only_offsite("points"):
        if copy not in here:
            with _noting_failure(visit, result):
                repository.take_in(copy)
                result.figures["point_chains"] += 1
    repository.begin_era()  # or a database that went back to an earlier point would look wiped
    if any([repository.verify_chain(copy) for copy in repository.local("points")]):  # noqa: C419 (each is judged)
        result.summary += " Some of its points are damaged: see `maintd backups verify`."
    if first := next(repository.points.points(), None):
        result.summary += f" Fetched its points since {units.when(first.time)}."
