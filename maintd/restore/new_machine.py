"""A lost machine: which databases a remote holds, where each belongs here, and bringing one back with its copies."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from maintd.base import files, units
from maintd.config import Config, discovery, moments
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import Exit, MaintdError
from maintd.model import JobResult, Status
from maintd.points import Chain, PointLog
from maintd.repository import catalog, container, makers, offsite, offsite_points, timeline
from maintd.repository.encryption import LockedError
from maintd.repository.provenance import Maker
from maintd.repository.rclone import Remote
from maintd.restore import store
from maintd.visit import Visit

NEVER_HAD = (
    "maintd never had Hermes's other files: its settings (config.yaml), keys (.env, auth.json), memories, skills and "
    "scheduled jobs. Bring them from another backup, or set Hermes up again."
)


@dataclass(frozen=True)
class Found:
    address: str
    name: str
    maker: Maker
    last_at: datetime

    @property
    def is_hermes(self) -> bool:
        return _in_hermes_home(self.name, Path(self.maker[1])) is not None


def _in_hermes_home(name: str, source: Path) -> Path | None:
    if source.name != discovery.STORE:
        return None
    is_profile = source.parent.parent.name == "profiles"
    if is_profile and (name.startswith("hermes-") or source.parents[2].name == ".hermes"):
        return Path(*source.parts[-3:])
    return Path(discovery.STORE) if name == "hermes" or source.parent.name == ".hermes" else None


def target_of(config: Config, name: str, source: Path) -> Target:
    """Where a database of another time or machine belongs. A Hermes store goes to this user's Hermes."""
    for matches in (
        lambda t: t.path == source and t.name == name,
        lambda t: t.name == name,
        lambda t: t.path == source,
    ):
        if target := next(filter(matches, config.targets), None):
            return target
    inside = _in_hermes_home(name, source)
    return config.target_for(discovery.hermes_home() / inside if inside else source)


def looking_at(target: Target, address: str, name: str | None = None) -> Target:
    return replace(target, name=name or target.name, backup=replace(target.backup, offsite=address))


def databases(like: Target, address: str, control: Control, *, deeper: bool = True) -> list[tuple[str, str]]:
    """The address and name of each. A remote that has a folder for each machine will do too."""
    folders = Remote(address, control).folders()
    targets = (looking_at(like, address, name) for name in folders)
    found = [(address, t.name) for t in targets if offsite.copies(t, control) or offsite_points.chains(t, control)]
    if found or not deeper:
        return found
    above = address if address.endswith((":", "/")) else f"{address}/"
    return [one for name in folders for one in databases(like, above + name, control, deeper=False)]


def survey(visit: Visit) -> tuple[list[Found], LockedError | None]:
    """The makers of one folder's backups."""
    seen, target = makers.Survey(visit), visit.target
    assert target.backup.offsite
    found = [Found(target.backup.offsite, target.name, maker, max(made).at) for maker, made in seen.series.items()]
    return found, seen.locked


def machines(found: list[Found]) -> dict[str, datetime]:
    """Each as --host takes it, with its last backup, newest first. Two users of Hermes on one host count as two."""
    last: dict[str, datetime] = {}
    for one in sorted(found, key=lambda one: one.last_at, reverse=True):
        homes = {makers.label(other.maker) for other in found if other.is_hermes and other.maker[0] == one.maker[0]}
        if one.is_hermes or len(homes) < 2:
            last.setdefault(makers.label(one.maker) if len(homes) > 1 else one.maker[0], one.last_at)
    return last


def bring_back(visit: Visit, *, yes: bool, at: str | None = None) -> JobResult:
    """The database, and then the archives and points that this machine lacks. No failure of those hides the first."""
    result = store.restore(visit, None, None, yes=yes, at=at)
    for fetch in (_fetch_archives, _fetch_points):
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
    listed = offsite.copies(visit.target, visit.control, "archive")
    own = list(makers.own(visit, listed))
    here = {copy.path.name for copy in catalog.backups(visit.target, "archive") if copy.good}
    fetched = 0
    for copy in own:
        if copy.name not in here:
            with _noting_failure(visit, result):
                if not visit.dry_run:
                    _fetch_archive(visit, copy)
                fetched += 1
    result.figures["archives"] = fetched
    if fetched:
        result.summary += f" {'Would fetch' if visit.dry_run else 'Fetched'} {units.count(fetched, 'archive')}."
    if others := [copy.name for copy in listed if copy not in own]:
        result.figures["other_archives"] = others
        left = units.count(len(others), "archive")
        result.summary += f" Left on the remote, as another host's or unreadable: {left}."
        result.summary += " To take a session from one, give --session, --from and its --host."


def _fetch_archive(visit: Visit, copy: offsite.RemoteCopy) -> None:
    path = catalog.prepare(visit.target, "archive") / copy.name
    with files.publishing(path, like=visit.target.path) as partial:
        fetched = offsite.fetch(visit, copy)
        container.unpack(fetched, None, visit.control)
        files.need_space(path.parent, files.size_of(fetched), "the archive")
        shutil.copyfile(fetched, partial)
    fetched.unlink()
    path.with_name(path.name + catalog.BAD_MARK).unlink(missing_ok=True)


def _fetch_points(visit: Visit, result: JobResult) -> None:
    """Not among this machine's own, whose order they would upset. What stays behind, `restore --at` fetches."""
    target, log = visit.target, timeline.log_of(visit.target)
    result.figures["point_chains"] = 0
    if visit.dry_run or not all(chain.fetched_mark.exists() for chain in log.chains()):
        return
    for chain in makers.chains(visit, None):
        if log.is_ours(chain) and not (log.folder / chain.path.name).exists():
            with log.locked(visit.control):
                timeline.start_afresh(target)  # or a database that went back to an earlier point would look wiped
                _keep_chain(log, chain)
            result.figures["point_chains"] += 1
        shutil.rmtree(chain.path)
    if any(log.verify(visit.control).values()):
        result.summary += " Some of its points are damaged: see `maintd backups verify`."
    if first := next(log.points(), None):
        result.summary += f" Fetched its points since {moments.written(first.time)}."


def _keep_chain(log: PointLog, chain: Chain) -> None:
    """Under the lock."""
    log.clear_partials()
    files.need_space(log.folder, chain.size_bytes, "the points")
    draft = files.make_folder(files.partial_of(log.folder / chain.path.name), like=log.database)
    for segment in chain.sealed_files():
        with files.publishing(draft / segment.name, like=log.database) as partial:
            shutil.copyfile(segment, partial)
    files.publish(replace(chain, path=draft).fetched_mark, b"", like=log.database)
    draft.rename(log.folder / chain.path.name)
    files.sync(log.folder)
