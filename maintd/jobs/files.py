"""Saving the application's other files with a backup: first packs of what is new, then the list that names them."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from maintd.base import files, units
from maintd.config.discovery.other_files import FileRules, Listed, Listing, list_files, rules_for
from maintd.errors import BusyError, Exit, MaintdError
from maintd.model import Definition, JobResult, Problem
from maintd.repository import bundle, container, file_lists, opening
from maintd.repository.app_folder import AppFolder, listing, shown
from maintd.repository.bundle import Entry
from maintd.repository.container import Manifest
from maintd.repository.copy import FILE_KINDS, KINDS, PACKS, Copy, FileKind, files_name
from maintd.repository.file_lists import Digest
from maintd.sqlite.connection import open_frozen
from maintd.sqlite.faults import SqliteError, explain
from maintd.visit import Visit

PACK_BYTES = 32_000_000
OWN_PACK_BYTES = 2_000_000
"""A file of this size gets a pack to itself, which goes as soon as no list names that file."""
_ROW_BYTES = 200
_SPARE_BYTES = 1_000_000
_REREAD_BYTES = 64_000_000
"""Having read this much only to find it unchanged, a new list is worth storing for its stamps alone."""
_TRIES = 3
_TOO_LARGE = "backup.max_files left no room for it"


def save(visit: Visit, backup: Manifest, *, is_snapshot: bool) -> JobResult:
    """What to add to the result of a backup that has just been published. A failure here leaves that backup good."""
    rules, result = rules_for(visit.target, backup.schema), JobResult(cleared=["files"])
    if not rules.patterns and visit.target.files is None:
        return result
    try:
        trouble = _Saving(visit, rules, backup).run(result, is_snapshot)
    except (MaintdError, OSError, SqliteError) as error:
        visit.control.check()
        trouble = f"The application's other files were not saved. {explain(error, rules.folder)}"
    if trouble:
        result.summary += f" {trouble}"
        result.exit_code = Exit.FAILED
        title = "some of the application's files are in no backup"
        result.raised.append(Problem("files_unsaved", title, trouble, "maintd run-now backup", job="files"))
    return result


def plan(visit: Visit, schema: list[Definition]) -> str:
    """For a dry run."""
    found = _regular(list_files(rules_for(visit.target, schema), visit.control))
    size = units.size(sum(listed.status.st_size for listed in found))
    return f" With it {units.count(len(found), 'other file')}, {size}." if found else ""


def _absent(patterns: Iterable[str], folder: Path) -> list[str]:
    """Mistyped, or not yet made by the application."""
    names = (text for text in patterns if not (text.startswith("!") or {"*", "?"}.intersection(text)))
    return [name for name in names if not os.path.lexists(folder / name.strip("/"))]


def _regular(found: Listing) -> list[Listed]:
    return [listed for listed in found.entries if stat.S_ISREG(listed.status.st_mode)]


def _too_large(found: Listing, limit_bytes: int | None) -> dict[str, int]:
    """The fewest that must be left out, with their sizes, largest first."""
    largest_first = sorted(_regular(found), key=lambda listed: -listed.status.st_size)
    total_bytes = sum(listed.status.st_size for listed in largest_first)
    left_out = {}
    for listed in largest_first:
        if limit_bytes is None or total_bytes <= limit_bytes:
            break
        left_out[listed.name] = listed.status.st_size
        total_bytes -= listed.status.st_size
    return left_out


def _worth_using(entries: list[Entry], packs: list[Copy]) -> set[str]:
    """What is still wanted of a pack that has become mostly waste is stored afresh, so that the pack can go."""
    used_bytes = Counter[str]()
    for (pack, _), size_bytes in {(entry.pack, entry.content): entry.size_bytes for entry in entries}.items():
        used_bytes[pack] += size_bytes + _ROW_BYTES
    return {
        pack.name
        for pack in packs
        if pack.good and pack.manifest and pack.manifest.plain_bytes <= 2 * used_bytes[pack.name] + _SPARE_BYTES
    }


class _Packer:
    """Fills packs, keys apart from the rest, and publishes each when it is full."""

    def __init__(self, visit: Visit, backup: Manifest) -> None:
        self._visit = visit
        self._backup = backup
        self._filling: dict[tuple[bool, bool], tuple[str, bundle.Writer]] = {}
        self._begun = 0
        self.stored_bytes = 0

    def add(self, entry: Entry, chunks: Iterator[bytes]) -> tuple[str, int]:
        """Returns the pack's name, and the content's id in it."""
        is_alone = entry.size_bytes >= OWN_PACK_BYTES
        slot = (entry.secret, is_alone)
        if slot not in self._filling:
            self._begun += 1
            name = files_name("secrets" if entry.secret else "content", self._backup, self._begun)
            plain = self._visit.scratch(f"pack-{self._begun}.db")
            files.need_space(plain.parent, entry.size_bytes, "saving the application's files")
            self._filling[slot] = name, bundle.Writer(plain)
        name, writer = self._filling[slot]
        content = writer.add_content(entry.name, chunks, is_database=entry.type == "database")
        if is_alone or writer.size_bytes >= PACK_BYTES:
            self._finish(slot)
        return name, content

    def _finish(self, slot: tuple[bool, bool]) -> None:
        name, writer = self._filling.pop(slot)
        self.publish("secrets" if slot[0] else "content", name, writer)

    def finish(self) -> None:
        for slot in list(self._filling):
            self._finish(slot)

    def publish(self, kind: FileKind, name: str, writer: bundle.Writer, **more: object) -> None:
        visit, backup = self._visit, self._backup
        writer.close()
        with closing(open_frozen(writer.plain)) as connection:
            rows = opening.count_rows(connection)
        whose = {field: getattr(backup, field) for field in ("database", "source", "host", "maintd_version")}
        manifest = Manifest(kind=kind, serial=backup.serial, created_at=backup.created_at, rows=rows, **whose)
        path = files.make_folder(visit.repository.folder / KINDS[kind].folder, like=visit.target.path) / name
        container.pack(writer.plain, path, replace(manifest, **more), visit.control, like=visit.target.path)
        writer.plain.unlink()
        self.stored_bytes += files.size_of(path)

    def close(self) -> None:
        for _, writer in self._filling.values():
            writer.close()


class _UnsavedError(Exception):
    """Of one file. A failure to store it is another matter, and ends the whole."""


class _Saving:
    def __init__(self, visit: Visit, rules: FileRules, backup: Manifest) -> None:
        repository = visit.repository
        self._visit = visit
        self._rules = rules
        self._backup = backup
        self._folder = AppFolder(rules.folder)
        self._packer = _Packer(visit, backup)
        self._key = file_lists.digest_key(repository)
        self._database = visit.target.path.stat()
        self._reread_bytes = 0
        self._damaged: list[str] = []

        lists = [copy for copy in repository.local("files") if copy.good and not copy.inherited]
        self._last = next(file_lists.opened(repository, lists), None)
        self._is_last_newest = self._last is not None and [self._last.copy] == repository.local("files")[:1]
        entries = self._last.entries if self._last else []
        self._before = {entry.name: entry for entry in entries}
        noted = repository.notes()  # a pack that `forget` has changed no longer has the files as they are
        packs = [pack for pack in repository.local(*PACKS) if not (pack.inherited or noted.of(pack.key).rewritten)]
        self._usable = _worth_using(entries, packs)
        self._stored = {(entry.digest, entry.secret): entry for entry in entries if entry.pack in self._usable}

    def run(self, result: JobResult, is_snapshot: bool) -> str:
        """Returns what is wrong. A snapshot has a list of its own, so that no other can be taken for it."""
        visit = self._visit
        visit.control.step("listing files")
        found = list_files(self._rules, visit.control)
        if absent := _absent(visit.target.files or (), self._rules.folder):
            result.summary += f" `files` names what is not in {self._rules.folder}: {listing(absent)}."
        if not (found.entries or found.unreadable or self._last):
            return ""
        for kind in FILE_KINDS:
            visit.repository.clear_partials(kind)
        too_large = _too_large(found, visit.target.backup.max_files_bytes)
        with closing(self._packer):
            entries = self._entries(found, too_large)
            self._packer.finish()
        if is_snapshot or self._is_news(entries):
            self._publish(entries)

        saved = [entry for entry in entries if entry.content and not entry.unsaved]
        size_bytes, stored_bytes = sum(entry.size_bytes for entry in saved), self._packer.stored_bytes
        result.figures |= {"files": len(saved), "files_bytes": size_bytes, "files_stored_bytes": stored_bytes}
        news = f"{units.size(stored_bytes)} newly stored" if stored_bytes else "unchanged"
        result.summary += f" With it {units.count(len(saved), 'other file')} of {units.size(size_bytes)}; {news}."
        if found.links_out:
            result.summary += f" Saved only as links, since they lead out of the folder: {listing(found.links_out)}."
        return self._trouble(entries, too_large)

    def _entries(self, found: Listing, too_large: dict[str, int]) -> list[Entry]:
        self._visit.control.step("saving files", len(found.entries))
        entries = {}
        for listed in found.entries:
            self._visit.control.advance(1)
            if listed.name in too_large:
                entries[listed.name] = Entry(listed.name, "file", unsaved=_TOO_LARGE)
            elif entry := self._entry(listed):
                entries[listed.name] = entry
        for name, reason in found.unreadable.items():
            start = "" if name == "." else name.removesuffix("/") + "/"
            inside = [other for other in self._before if other.startswith(start)]
            for each in (*inside, name.removesuffix("/")):
                entries[each] = self._as_before(each, reason, entries.get(each))
        return sorted(entries.values(), key=lambda entry: os.fsencode(entry.name))

    def _as_before(self, name: str, reason: str, otherwise: Entry | None = None) -> Entry:
        """What cannot be read now must not rotate away meanwhile."""
        return replace(self._before.get(name) or otherwise or Entry(name, "file"), unsaved=reason, stamp="")

    def _entry(self, listed: Listed) -> Entry | None:
        """None if it has gone since it was listed, or is the managed database by another name."""
        name, status = listed.name, listed.status
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISDIR(status.st_mode):
            return Entry(name, "folder", mode)
        if os.path.samestat(status, self._database):
            return None
        try:
            if stat.S_ISLNK(status.st_mode):
                return Entry(name, "link", link=self._folder.link(name))
        except OSError:
            return None
        entry = Entry(name, "file", mode, status.st_mtime_ns, status.st_size, secret=listed.secret, login=listed.login)
        try:
            return self._unchanged(entry, status) or self._read(entry, status)
        except _UnsavedError as error:
            return self._as_before(name, str(error)) if os.path.lexists(self._rules.folder / name) else None

    def _unchanged(self, entry: Entry, status: os.stat_result) -> Entry | None:
        before = self._before.get(entry.name)
        if not (before and before.stamp and before.pack in self._usable and before.secret == entry.secret):
            return None
        stamp = self._folder.stamp(entry.name, status, is_database=before.type == "database")
        return replace(before, login=entry.login) if stamp == before.stamp else None

    def _read(self, entry: Entry, status: os.stat_result) -> Entry:
        """A file that is being written is read again. One that never rests, such as a log, is saved as it is."""
        for tries_left in reversed(range(_TRIES)):
            entry, file = self._open(entry, status)
            with file:
                before = os.fstat(file.fileno())
                stored = self._store(entry, file)
                status = os.fstat(file.fileno())
            if (before.st_size, before.st_mtime_ns) == (status.st_size, status.st_mtime_ns) or not tries_left:
                break
        return stored

    def _open(self, entry: Entry, status: os.stat_result) -> tuple[Entry, BinaryIO]:
        folder, name = self._folder, entry.name
        try:
            is_database = folder.is_database(name)
            stamp = folder.stamp(name, status, is_database=is_database)
            if not is_database:
                return replace(entry, stamp=stamp), folder.open(name)
            plain = self._visit.scratch("other.db")
            if not folder.copy_database(name, plain, self._visit.control):
                if name in self._before and self._before[name].content:
                    raise _UnsavedError("it is a damaged database, so its earlier copy stays")
                stamp = ""
                self._damaged.append(name)
            return replace(entry, type="database", stamp=stamp, size_bytes=files.size_of(plain)), plain.open("rb")
        except (OSError, SqliteError, BusyError) as error:
            self._visit.control.check()
            reason = error.strerror if isinstance(error, OSError) else explain(error, Path(shown(name))).cause
            raise _UnsavedError((reason or "unreadable").rstrip(".")) from None

    def _chunks(self, file: BinaryIO) -> Iterator[bytes]:
        """No more than it held at the start, however fast it grows."""
        try:
            left_bytes = file.seek(0, os.SEEK_END)
            file.seek(0)
            while chunk := file.read(min(bundle.CHUNK_BYTES, left_bytes)):
                left_bytes -= len(chunk)
                self._visit.control.check()
                yield chunk
        except OSError as error:
            raise _UnsavedError(error.strerror or "unreadable") from None

    def _store(self, entry: Entry, file: BinaryIO) -> Entry:
        if same := self._stored.get((Digest(self._key).of(self._chunks(file)), entry.secret)):
            self._reread_bytes += same.size_bytes
            return replace(entry, pack=same.pack, content=same.content, digest=same.digest, size_bytes=same.size_bytes)
        digest = Digest(self._key)
        pack, content = self._packer.add(entry, digest.passing(self._chunks(file)))
        entry = replace(entry, pack=pack, content=content, digest=digest.value, size_bytes=digest.size_bytes)
        self._stored[entry.digest, entry.secret] = entry
        return entry

    @property
    def _inside(self) -> str:
        place = self._rules.database.parent
        return str(place.relative_to(self._rules.folder)) if self._rules.folder in place.parents else ""

    def _is_news(self, entries: list[Entry]) -> bool:
        if not (self._last and self._is_last_newest) or self._reread_bytes > _REREAD_BYTES:
            return True
        before, now = ([replace(entry, stamp="") for entry in side] for side in (self._last.entries, entries))
        return (before, self._last.inside) != (now, self._inside)

    def _publish(self, entries: list[Entry]) -> None:
        with closing(bundle.Writer(self._visit.scratch("list.db"))) as writer:
            writer.add_entries(entries)
            needs = sorted({entry.pack for entry in entries if entry.pack})
            self._packer.publish("files", files_name("files", self._backup), writer, needs=needs, inside=self._inside)

    def _trouble(self, entries: list[Entry], too_large: dict[str, int]) -> str:
        said = []
        if too_large:
            limit = units.size(self._visit.target.backup.max_files_bytes or 0)
            largest = listing(f"{name} ({units.size(size_bytes)})" for name, size_bytes in too_large.items())
            said.append(
                f"The files exceed backup.max_files ({limit}), so the largest were not saved: {largest}. "
                'Raise that, or leave them out with files = ["!NAME"].'
            )
        if failed := [f"{e.name} ({e.unsaved})" for e in entries if e.unsaved and e.name not in too_large]:
            said.append(f"Could not be saved: {listing(failed)}.")
        if self._damaged:
            said.append(f"Saved, but damaged: {listing(self._damaged)}.")
        return " ".join(said)
