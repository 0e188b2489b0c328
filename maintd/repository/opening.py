"""From a copy on this disk to a plain SQLite file. Nothing else opens one, so each is verified before it is used."""

import shutil
import zipfile
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from maintd.base import files
from maintd.control import Control
from maintd.errors import BadCopyError
from maintd.model import Finding, SearchSettings
from maintd.points.chain import Point
from maintd.points.log import last_in
from maintd.points.materialise import materialise
from maintd.repository import container
from maintd.repository.copy import Copy
from maintd.sqlite import integrity, raw
from maintd.sqlite.connection import Connection, open_frozen, open_scratch, quote, value
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.schema import Schema


@dataclass(frozen=True)
class OpenedCopy:
    """A verified copy, unpacked. It may lack the search indexes that `schema` has."""

    copy: Copy
    plain: Path
    schema: Schema
    wal: bool
    cuts_at_nul: bool | None = None
    search_settings: SearchSettings = field(default_factory=dict)
    source: str | None = None
    """The path of the database that it was made of, if it says."""
    host: str | None = None
    reader: Connection | None = None
    """Set by `Repository.each`."""

    @property
    def name(self) -> str:
        return self.title if self.point else self.copy.name

    @property
    def title(self) -> str:
        return self.copy.title

    @property
    def taken_at(self) -> datetime:
        return self.copy.taken_at

    @property
    def point(self) -> Point | None:
        return self.copy.point

    @property
    def is_archive(self) -> bool:
        return self.copy.manifest is not None and self.copy.manifest.kind == "archive"

    @property
    def connection(self) -> Connection:
        assert self.reader
        return self.reader


def count_rows(connection: Connection) -> dict[str, int]:
    tables = Schema.read(connection).tables
    return {table.name: value(connection, f"SELECT count(*) FROM {quote(table.name)}") for table in tables}


def inspect(plain: Path, control: Control) -> tuple[list[Finding], dict[str, int]]:
    """What is wrong with a plain copy and, if nothing is, the rows in each of its tables."""
    control.step("checking the copy")
    with closing(open_frozen(plain)) as copy:
        copy.set_progress_handler(control.stop.is_set, 10_000)
        findings = integrity.check(copy)
        return findings, {} if findings else count_rows(copy)


def open_copy(copy: Copy, plain: Path, database: Path, control: Control) -> OpenedCopy:
    """Raises BadCopyError. A chain in which no moment was chosen gives its last."""
    raw.remove(plain)
    with catching_damage() as damage:
        if copy.kind == "points":
            return _open_point(copy, plain, control)
        path = copy.file / database.name if copy.kind == "raw" else copy.file
        if copy.kind == "raw" and not path.exists():
            raise BadCopyError(f"{copy.file} holds no database.")
        is_zip = path.suffix == ".zip" and zipfile.is_zipfile(path)
        if copy.kind == "raw" or (copy.kind == "file" and (is_zip or raw.Header.of(path).valid)):
            return _open_plain(copy, path, plain, database, control)
        return _open_container(copy, plain, control)
    raise BadCopyError(f"{copy.file} holds a damaged database: {damage}.")


def _checked_rows(where: object, plain: Path, control: Control) -> dict[str, int]:
    findings, rows = inspect(plain, control)
    if findings:
        raise BadCopyError(f"{where} holds a damaged database: {findings[0]}.")
    return rows


def _open_container(copy: Copy, plain: Path, control: Control) -> OpenedCopy:
    manifest = container.unpack(copy.file, plain, control)
    if _checked_rows(copy.file, plain, control) != manifest.rows:
        raise BadCopyError(f"{copy.file} does not hold the rows that its manifest lists.")
    copy = replace(copy, manifest=manifest, taken_at=manifest.created_at)
    facts = (manifest.wal, manifest.cuts_at_nul, manifest.search_settings, manifest.source, manifest.host)
    return OpenedCopy(copy, plain, Schema(manifest.schema), *facts)


def _open_point(copy: Copy, plain: Path, control: Control) -> OpenedCopy:
    point, damage = (copy.point, None) if copy.point else last_in(copy.chain, None)
    if point is None:
        raise BadCopyError(damage or f"{copy.file} holds no point.")
    copy = replace(copy, point=point, taken_at=point.time)
    facts = materialise(point, plain, control)
    _checked_rows(copy.title.capitalize(), plain, control)
    return OpenedCopy(
        copy, plain, Schema(facts.schema), facts.header.wal, facts.cuts_at_nul, {}, facts.source, facts.host
    )


def _open_plain(copy: Copy, path: Path, plain: Path, database: Path, control: Control) -> OpenedCopy:
    if path.suffix == ".zip":
        _unzip(path, database, plain)
    elif not raw.copy(path, plain, control):
        raise BadCopyError(f"{path} is being written to.")
    wal = raw.Header.of(plain).wal
    with closing(open_scratch(plain)) as connection:
        value(connection, "PRAGMA journal_mode=DELETE")
        schema = Schema.read(connection)
    if not any(_checked_rows(path, plain, control).values()):
        raise BadCopyError(f"{path} holds a damaged database: it is empty.")
    return OpenedCopy(copy, plain, schema, wal)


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
