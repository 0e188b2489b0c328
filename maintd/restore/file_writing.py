"""Writing saved files into the application's folder: deciding which, keeping what they replace, and doing it."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from maintd.base import files
from maintd.errors import BusyError, MaintdError
from maintd.repository import bundle, raw_copies
from maintd.repository.app_folder import AppFolder
from maintd.repository.bundle import Entry
from maintd.repository.file_lists import Digest, Packs
from maintd.sqlite import holders, raw
from maintd.sqlite.connection import open_frozen
from maintd.sqlite.faults import SqliteError, explain
from maintd.visit import Visit

KEPT = "files.db"
"""In a raw copy, the bundle of what was replaced."""
NEVER_SENT = "keys leave a machine only encrypted"


def _absent(entry: Entry) -> Entry:
    return replace(entry, type="absent", pack="", content=0)


class Writing:
    """Making one only looks. No file that fails keeps the others from being written."""

    def __init__(self, visit: Visit, folder: Path, entries: Iterable[Entry], *, replacing: bool) -> None:
        self._visit = visit
        self._path = folder
        self._folder = AppFolder(folder)
        self._key = visit.repository.notes().digest_key
        self._replacing = replacing
        databases = (visit.target.path, *visit.target.others)
        self._managed = {raw.sidecar(path, suffix) for path in databases for suffix in ("", *raw.SIDECARS)}
        self._entries = list(entries)
        self.same: set[str] = set()
        self.missing: list[Entry] = []
        self.differing: list[Entry] = []
        self.newer_logins: list[str] = []
        self.failed: dict[str, str] = {}
        """By name, why it was not brought back."""
        self.written: list[str] = []
        self.replaced: list[str] = []
        """Those of `written` that were there before."""
        for entry in self._entries:
            visit.control.check()
            try:
                self._consider(entry)
            except OSError as error:
                if replacing or not os.path.lexists(folder / entry.name):
                    self._fail(entry, error)
        self._present = {entry.name for entry in self.differing}

    def again(self) -> "Writing":
        """After a fresh look. What had no place in the folder still has none."""
        fresh, names = Writing(self._visit, self._path, self._entries, replacing=self._replacing), set(self.failed)
        names -= {entry.name for entry in self._entries}
        fresh.failed |= {name: self.failed[name] for name in sorted(names)}
        return fresh

    def _fail(self, entry: Entry, error: MaintdError | OSError | SqliteError) -> None:
        self._visit.control.check()
        cause = error.strerror if isinstance(error, OSError) else explain(error, self._path / entry.name).cause
        self.failed[entry.name] = (cause or "it could not be written").rstrip(".")

    def _consider(self, entry: Entry) -> None:
        if self._path / entry.name in self._managed:
            return
        database, status = self._visit.target.path, self._folder.status(entry.name)
        if status is None:
            if entry.type == "file" and not entry.content:
                self.failed[entry.name] = f"it was not saved: {entry.unsaved}"
            elif entry.type != "absent":
                self.missing.append(entry)
        elif self._replacing and not (database.exists() and os.path.samestat(status, database.stat())):
            self._consider_replacing(entry, status)

    def _consider_replacing(self, entry: Entry, status: os.stat_result) -> None:
        if entry.type == "absent":  # one that has been edited since is the user's
            if self._is_as_written(entry, status):
                self.differing.append(entry)
        elif stat.S_ISDIR(status.st_mode) != (entry.type == "folder"):
            self.failed[entry.name] = "it is no folder now" if entry.type == "folder" else "a folder is in its place"
        elif entry.type == "folder" or self._is_same(entry, status):
            self.same.add(entry.name)
        elif entry.unsaved:
            self.failed[entry.name] = f"it was not saved then: {entry.unsaved}"
        elif entry.login and (status.st_mtime_ns > entry.modified_ns or stat.S_ISLNK(status.st_mode)):
            self.newer_logins.append(entry.name)
        else:
            self.differing.append(entry)

    def _is_as_written(self, entry: Entry, status: os.stat_result) -> bool:
        if stat.S_ISLNK(status.st_mode):
            return self._folder.link(entry.name) == entry.link
        has_log = any(self._folder.status(entry.name + suffix) for suffix in raw.LOGS)
        return (status.st_size, status.st_mtime_ns) == (entry.size_bytes, entry.modified_ns) and not has_log

    def _is_same(self, entry: Entry, status: os.stat_result) -> bool:
        if stat.S_ISLNK(status.st_mode) or entry.type == "link":
            return stat.S_ISLNK(status.st_mode) and self._folder.link(entry.name) == entry.link
        is_database = entry.type == "database"
        if entry.stamp and entry.stamp == self._folder.stamp(entry.name, status, is_database=is_database):
            return True
        if (status.st_size, status.st_mode & 0o777) != (entry.size_bytes, entry.mode & 0o777):
            return False
        if is_database and any(files.size_of(self._path / (entry.name + suffix)) for suffix in raw.LOGS):
            return False
        with self._folder.open(entry.name) as file:
            return Digest(self._key).of(bundle.chunks_of(file)) == entry.digest

    @property
    def missing_names(self) -> list[str]:
        return [entry.name for entry in self.missing if entry.type != "folder"]

    def keep_replaced(self, *, always: bool) -> Path | None:
        """Before `write`. Returns a bundle that takes it all back: `always`, or else only if something is replaced."""
        orphans = [
            Entry(entry.name + suffix, "file")
            for entry in self.missing
            for suffix in raw.LOGS
            if entry.type == "database" and self._folder.status(entry.name + suffix)
        ]
        if not (self.differing or orphans or (always and self.missing)):
            return None
        self._visit.control.step("keeping the files that are replaced")
        with (
            raw_copies.adding(self._visit.repository, "files") as (draft, final),
            closing(bundle.Writer(draft / KEPT)) as writer,
        ):
            kept = [_absent(entry) for entry in self.missing if entry.type != "folder"]
            for entry in (*self.differing, *orphans):
                try:
                    kept.append(self._keep(entry, writer))
                except (OSError, BusyError) as error:
                    self._fail(entry, error)
            writer.add_entries(kept)
            writer.close()
            files.sync(draft / KEPT)
        return final / KEPT

    def _keep(self, entry: Entry, writer: bundle.Writer) -> Entry:
        name, status = entry.name, self._folder.status(entry.name)
        if status is None:
            return _absent(entry)
        if stat.S_ISLNK(status.st_mode):
            return Entry(name, "link", link=self._folder.link(name))
        files.need_space(writer.plain.parent, status.st_size, "keeping what is replaced")
        is_database, plain = self._folder.is_database(name), self._visit.scratch("other.db")
        if is_database:
            self._require_unheld(name)
            self._folder.copy_database(name, plain, self._visit.control)
        digest = Digest(self._key)
        with plain.open("rb") if is_database else self._folder.open(name) as file:
            content = writer.add_content(name, digest.passing(bundle.chunks_of(file)), is_database=is_database)
        return Entry(
            name,
            "database" if is_database else "file",
            mode=stat.S_IMODE(status.st_mode),
            modified_ns=status.st_mtime_ns,
            size_bytes=digest.size_bytes,
            content=content,
            digest=digest.value,
            login=entry.login,
        )

    def _require_unheld(self, name: str) -> None:
        if found := holders.find(self._path / name):
            raise BusyError(f"it is a database that {holders.names(found)} has open")

    def write(self, own_bundle: Path | None = None) -> None:
        """`own_bundle` has the contents of the entries that name no pack."""
        entries = [entry for entry in (*self.missing, *self.differing) if entry.name not in self.failed]
        if not entries:
            return
        files.make_folder(self._path)
        folders = [entry for entry in entries if entry.type == "folder"]
        by_pack = defaultdict(list)
        for entry in entries:
            if entry.content:
                by_pack[entry.pack].append(entry)
        packs = Packs(self._visit.repository, by_pack)
        for name, its_entries in by_pack.items():
            self._write_pack(its_entries, packs, name, own_bundle)
        for entry in entries:
            if entry.type in ("link", "absent"):
                self._write_one(entry, ())
        for entry in reversed(folders):  # last, and the inner first: a folder may be read-only
            try:
                self._folder.make_folder(entry.name, entry.mode)
            except OSError as error:
                self._fail(entry, error)
        for folder in {(self._path / name).parent for name in self.written}:
            with suppress(PermissionError):
                files.sync(folder)

    def _write_pack(self, entries: list[Entry], packs: Packs, name: str, own_bundle: Path | None) -> None:
        try:
            plain = packs.open(name) if name else own_bundle
        except (MaintdError, OSError) as error:
            for entry in entries:
                self._fail(entry, error)
            return
        if plain is None:
            was_fetched = self._visit.target.access.only_offsite or not self._visit.repository.local("files")
            for entry in entries:
                self.failed[entry.name] = NEVER_SENT if entry.secret and was_fetched else f"{name} is lost"
            return
        self._visit.control.step("writing files", len(entries))
        with closing(open_frozen(plain)) as connection:
            for entry in entries:
                if bundle.has_content(connection, entry.content):
                    self._write_one(entry, bundle.read_content(connection, entry.content))
                elif self._replacing:
                    self.failed[entry.name] = "`maintd forget` has erased it"
                self._visit.control.advance(1)

    def _write_one(self, entry: Entry, chunks: Iterable[bytes]) -> None:
        is_present = entry.name in self._present
        try:
            if is_present:
                self._require_unheld_if_database(entry.name)
            if entry.type == "absent":
                self._folder.remove(entry.name)
            else:
                self._folder.write(entry, chunks, replace=is_present)
        except (MaintdError, OSError) as error:
            self._fail(entry, error)
        else:
            self.written.append(entry.name)
            if is_present:
                self.replaced.append(entry.name)

    def _require_unheld_if_database(self, name: str) -> None:
        status = self._folder.status(name)
        if status and stat.S_ISREG(status.st_mode) and self._folder.is_database(name):
            self._require_unheld(name)
