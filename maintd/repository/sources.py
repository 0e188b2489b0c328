"""Finding a stored copy and opening it. Nothing else does either, so every copy is verified before it is used."""

import shutil
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from maintd import apps
from maintd.base import files, units
from maintd.config import moments
from maintd.errors import BadCopyError, MaintdError, NotHeldError
from maintd.model import SearchSettings
from maintd.points import Point, materialise
from maintd.points.log import find as find_in_chains
from maintd.repository import catalog, makers, offsite, offsite_points, timeline, verify
from maintd.repository.catalog import Backup, Kind
from maintd.sqlite import raw
from maintd.sqlite.connection import open_scratch, value
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.schema import Schema
from maintd.visit import Visit

Place = Literal["local", "application", "offsite"]
Copy = Backup | offsite.RemoteCopy | Point | Path
"""A path is a file that the application made, or that a person named."""
OURS: tuple[Place, ...] = ("local", "offsite")


@dataclass(frozen=True)
class Origin:
    """A verified copy, unpacked."""

    path: Path
    plain: Path
    created_at: datetime
    schema: Schema
    wal: bool
    cuts_at_nul: bool | None = None
    kind: Kind = "backup"
    search_settings: SearchSettings = field(default_factory=dict)
    point: Point | None = None
    """Set if it is one, and not a backup."""
    source: str | None = None
    """The path of the database that it was made of, if it says."""
    host: str | None = None

    @property
    def title(self) -> str:
        return name_of(self.point) if self.point else f"the backup of {units.when(self.created_at)}"


def name_of(copy: Copy) -> str:
    if isinstance(copy, Point):
        return f"the point of {moments.written(copy.time)}"
    return copy.path.name if isinstance(copy, Backup) else copy.name


def find(visit: Visit, kind: Kind, name: Path | None = None, places: Collection[Place] = OURS) -> Iterator[Copy]:
    """Newest first: those on this machine, and then those that only the remote has, which is asked only then.

    `name` is a file or, if it is not absolute, the name of a copy. One that failed before is tried only by name.
    """
    target = visit.target
    ours = catalog.backups(target, kind)
    if name and name.is_absolute():
        yield next((copy for copy in ours if copy.path == name), name)
        return
    wanted = [copy for copy in ours if (copy.path.name == str(name) if name else copy.good)]
    theirs = []
    if "application" in places and kind == "backup" and not name:
        theirs = apps.of_file(target.path, visit.record.schema).own_backups(target.path)
    for copy in wanted if "local" in places else ():  # ours keep their order, which does not depend on the clock
        while theirs and _modified(theirs[0]) > copy.created_at:
            yield theirs.pop(0)
        yield copy
    yield from theirs
    if "offsite" in places:
        here = {copy.path.name for copy in catalog.backups(target, kind) if copy.good}
        here = set() if visit.control.only_offsite else here
        there = [remote for remote in offsite.copies(target, visit.control, kind) if remote.name not in here]
        if name:
            yield from (remote for remote in there if str(name) in (remote.name, Path(remote.place).name))
        else:
            yield from makers.own(visit, there)


def freshest(visit: Visit, places: Collection[Place] = OURS) -> Iterator[Copy]:
    """As `find` gives the backups, with the last good point in its place among them, here and then off-site."""
    here = [place for place in places if place != "offsite"]
    point = timeline.log_of(visit.target).find() if "local" in places else None
    yield from _with_point(find(visit, "backup", places=here), point)
    if "offsite" in places:
        point = find_in_chains(makers.chains(visit, None), None)
        yield from _with_point(find(visit, "backup", places=["offsite"]), point)


def _with_point(backups: Iterator[Copy], point: Point | None) -> Iterator[Copy]:
    for backup in backups:
        if point and point.time >= taken_at(backup):
            yield point
            point = None
        yield backup
    if point:
        yield point


def taken_at(copy: Copy) -> datetime:
    if isinstance(copy, Point):
        return copy.time
    if isinstance(copy, Backup) and copy.manifest:
        return copy.manifest.created_at  # its name has only the second
    return _modified(copy) if isinstance(copy, Path) else copy.created_at


def point_at(visit: Visit, moment: datetime | None) -> Point:
    """The newest at or before `moment`, or of all. The remote is asked only for what this machine lacks."""
    log = timeline.log_of(visit.target)
    point = None if visit.control.only_offsite else log.find(moment)
    if point is None:
        point = find_in_chains(makers.chains(visit, moment), moment)
    elif point.passed_over:
        with suppress(MaintdError):  # the remote may have what is damaged here
            other = find_in_chains(makers.chains(visit, moment), moment)
            point = other if other and other.time > point.time else point
    if point:
        return point
    ranges = []
    if kept := log.kept():
        ranges.append(f"from {moments.written(kept[0].time)} to {moments.written(kept[1].time)}")
    if remote := offsite_points.chains(visit.target, visit.control):
        ranges.append(f"off-site from {moments.written(remote[-1].based_by)}")
    if ranges and moment:
        cause = f"There is no point as early as {moments.written(moment)}. They are kept {', and '.join(ranges)}."
    else:
        cause = f"There is no point of {visit.target.path} in {log.folder}."
    raise NotHeldError(cause, "`maintd backups list` shows what can be restored.")


def open_copy(visit: Visit, copy: Copy, plain: Path) -> Origin:
    """Unpack to `plain` and check the database. Raises BadCopyError, and remembers that of a local copy."""
    raw.remove(plain)
    if isinstance(copy, Point):
        return _open_point(visit, copy, plain)
    if isinstance(copy, Backup):
        path, manifest = copy.path, verify.open_backup(copy, plain, visit.control)
    elif isinstance(copy, offsite.RemoteCopy):
        try:
            path, manifest = Path(copy.name), verify.open_copy(offsite.fetch(visit, copy), plain, visit.control)
        finally:
            visit.scratch(copy.name).unlink(missing_ok=True)
    elif raw.Header.of(copy).valid or (copy.suffix == ".zip" and zipfile.is_zipfile(copy)):
        with catching_damage() as damage:
            return _open_foreign(visit, copy, plain)
        raise BadCopyError(f"{copy} holds a damaged database: {damage}.")
    else:
        path, manifest = copy, verify.open_copy(copy, plain, visit.control)
    facts = (manifest.wal, manifest.cuts_at_nul, manifest.kind, manifest.search_settings)
    return Origin(
        path, plain, manifest.created_at, Schema(manifest.schema), *facts, source=manifest.source, host=manifest.host
    )


def _open_point(visit: Visit, point: Point, plain: Path) -> Origin:
    facts = materialise(point, plain, visit.control)
    with catching_damage() as damage:
        findings, _ = verify.inspect(plain, visit.control)
    if damage or findings:
        raise BadCopyError(
            f"The database in {name_of(point)} is damaged: {damage or findings[0]}.", "Try an earlier time."
        )
    schema = Schema(facts.schema)
    return Origin(
        point.chain.path,
        plain,
        point.time,
        schema,
        facts.header.wal,
        facts.cuts_at_nul,
        point=point,
        source=facts.source,
        host=facts.host,
    )


def _open_foreign(visit: Visit, path: Path, plain: Path) -> Origin:
    if path.suffix == ".zip":
        _unzip(path, visit.target.path, plain)
    elif not raw.copy(path, plain, visit.control):
        raise BadCopyError(f"{path} is being written to.")
    wal = raw.Header.of(plain).wal
    with closing(open_scratch(plain)) as copy:
        value(copy, "PRAGMA journal_mode=DELETE")
        schema = Schema.read(copy)
    findings, rows = verify.inspect(plain, visit.control)
    if findings or not any(rows.values()):
        raise BadCopyError(f"{path} holds a damaged database: {findings[0] if findings else 'it is empty'}.")
    return Origin(path, plain, _modified(path), schema, wal)


def _unzip(path: Path, database: Path, plain: Path) -> None:
    """A zip of the application's home has the main store at its top, and each profile's under `profiles/`."""
    is_profile = database.parent.parent.name == "profiles"
    name = "/".join(database.parts[-3:]) if is_profile else database.name
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if path.is_relative_to(database.parent) and not any(one.startswith("profiles/") for one in names):
                name = database.name  # it lies in this home, and is of no more than that
            member = archive.getinfo(name)
            files.need_space(plain.parent, member.file_size, f"unpacking {path.name}")
            with archive.open(member) as source, files.create(plain) as file:
                shutil.copyfileobj(source, file, raw.CHUNK_BYTES)
    except (zipfile.BadZipFile, KeyError, EOFError, NotImplementedError):
        raise BadCopyError(f"{path} holds no readable {name}.") from None


def _modified(path: Path) -> datetime:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC)
