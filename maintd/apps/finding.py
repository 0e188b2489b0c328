"""Finding databases by their content, and naming them.

It makes no connection, and is only for a process that has none: closing a file would drop that connection's locks.
"""

import os
import re
import stat
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

from maintd.config import Config, discovery, display, names, values
from maintd.config.discovery import known, other_files
from maintd.config.discovery.known import Application
from maintd.config.discovery.other_files import FileRules
from maintd.config.discovery.patterns import Patterns
from maintd.control import Control
from maintd.errors import MaintdError, UsageError
from maintd.model import Definition
from maintd.sqlite import raw
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.pages import image, master
from maintd.sqlite.pages.survey import Survey

SMALLEST_PAGE = 512
_SUFFIXES = (".db", ".db3", ".sqlite", ".sqlite3")
_NOT_SEARCHED = ("/proc", "/sys", "/dev")
_COPIES = Patterns(
    ("*.bak", "*.bak.*", "*.bak-*", "*.backup", "*.corrupt*", "*.old", "*~", "backups/", ".Trash*/", "Trash/")
)
_MADE_AGAIN = Patterns((".cache/", ".mypy_cache/", "node_modules/", "site-packages/", ".coverage"))


@dataclass(frozen=True)
class Found:
    path: Path
    rules: FileRules

    @property
    def application(self) -> Application | None:
        return self.rules.application


@dataclass
class Findings:
    databases: list[Found] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)
    """Databases that need no entry of their own, and why. Naming one adds it all the same."""
    failed: dict[Path, str] = field(default_factory=dict)
    """What could not be searched or cannot be added, and why."""


def schema_of(path: Path, control: Control) -> list[Definition]:
    """From the bytes, since the holders have not been looked at."""
    with image.opened(path, control) as pages:
        return [row.definition for row in master.read(Survey(pages, control), search=False).rows]


def find(config: Config, paths: Iterable[Path], control: Control) -> Findings:
    """In the files and under the folders or, with none, in the usual places of known applications."""
    search = _Search(config, control)
    places = [Path(os.path.realpath(path.expanduser())) for path in paths]
    folders = [place for place in places if _is_folder(place)]
    for place in places:
        if place not in folders:
            search.take(place)
    for folder in folders:
        search.under(folder)
    if not places:
        search.in_usual_places()
    return search.findings


def _is_folder(place: Path) -> bool:
    """Refuses what is neither a folder nor a database."""
    if not place.exists():
        raise UsageError(f"{place} does not exist.", "Check the path.")
    if not os.access(place, os.R_OK):
        raise MaintdError(f"No permission to read {place}.", "Run maintd as its owner.")
    if place.is_dir():
        return True
    if not (place.is_file() and _has_header(place)):
        what = (
            "is empty" if place.is_file() and not place.stat().st_size else "is not an SQLite database, or is encrypted"
        )
        raise UsageError(f"{place} {what}.", "Give the database file itself, or a folder to search.")
    if problem := _unwritable_name(place):
        raise UsageError(f"{place} cannot be added: {problem}.", "Rename it.")
    return False


def _has_header(path: Path) -> bool:
    """Not through SQLite's file layer, which takes no name that is not UTF-8."""
    with path.open("rb") as file:
        return raw.Header(file.read(raw.HEADER_BYTES)).valid


def _unwritable_name(path: Path) -> str | None:
    if re.search("[\ud800-\udfff]", str(path)):
        return "its path is not UTF-8"
    return "its name ends with a space" if values.path(display.written_path(path)) != path else None


class _Search:
    def __init__(self, config: Config, control: Control) -> None:
        self.findings = Findings()
        self._config = config
        self._control = control
        self._seen: set[tuple[int, int]] = set()
        self._closed = {
            *_NOT_SEARCHED,
            *(str(folder) for folder in other_files.our_folders(config.target_for(discovery.USUAL_STORE))),
        }
        self._closed |= {os.path.realpath(scope.backup.dir) for scope in config.scopes if scope.backup.dir}

    def take(self, path: Path) -> None:
        if found := self._examine(path):
            self.findings.databases.append(found)

    def in_usual_places(self) -> None:
        for application in known.applications().values():
            for place in application.usual_databases():
                path = Path(os.path.realpath(place))
                if self._is_database(path) and known.identify(schema_of(path, self._control)) is application:
                    self.take(path)

    def under(self, top: Path) -> None:
        self._control.step(f"Searching {top}")
        seen_at = {}
        for place in self._walk(top):
            if found := self._examine(Path(os.path.realpath(place))):
                seen_at[place] = found
        # Known applications first, and the outermost of those, since they say what the rest are.
        for place in sorted(seen_at, key=lambda place: (not seen_at[place].application, len(place.parts), place)):
            if reason := self._reason_to_leave(seen_at[place], str(place.relative_to(top))):
                self.findings.left_out[place] = reason
            else:
                self.findings.databases.append(seen_at[place])

    def _walk(self, top: Path) -> Iterator[Path]:
        pending = [str(top)]
        while pending:
            folder = pending.pop()
            try:
                with os.scandir(folder) as scan:
                    entries = sorted(scan, key=lambda entry: entry.name)
            except FileNotFoundError:
                continue
            except OSError as error:
                self.findings.failed[Path(folder)] = error.strerror or "it cannot be read"
                continue
            self._control.advance(len(entries))
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if not (entry.path in self._closed or entry.path.endswith(("/.git", "/backups/maintd"))):
                        pending.append(entry.path)
                elif _may_be_a_database(entry) and self._is_database(Path(entry.path)):
                    yield Path(entry.path)

    def _is_database(self, path: Path) -> bool:
        try:
            return path.is_file() and _has_header(path)
        except OSError:
            if os.path.lexists(path):
                self.findings.failed[path] = "it may be a database, but cannot be read"
            return False

    def _examine(self, path: Path) -> Found | None:
        """None also for a second name of one file."""
        if problem := _unwritable_name(path):
            self.findings.failed[path] = problem
            return None
        try:
            status, schema = path.stat(), schema_of(path, self._control)
        except (OSError, SqliteError):
            self.findings.failed[path] = "it or its WAL cannot be read"
            return None
        if (status.st_dev, status.st_ino) in self._seen:
            return None
        self._seen.add((status.st_dev, status.st_ino))
        return Found(path, other_files.rules_for(self._config.target_for(path), schema))

    def _reason_to_leave(self, found: Found, name: str) -> str | None:
        for other in self.findings.databases:
            application = other.application
            if application and found.path.is_relative_to(other.rules.folder):
                inside = str(found.path.relative_to(other.rules.folder))
                verdict = Patterns(other.rules.patterns).verdict(inside)
                if verdict is False or Patterns(application.waste).take(inside):
                    return f"a copy, cache or log of {application.title}"
                if verdict and not found.application:
                    return f"saved among the files of {application.title}"
        if _COPIES.take(name):
            return "it looks like a copy"
        return (
            "it looks like a cache or part of a program" if _MADE_AGAIN.take(name) and not found.application else None
        )


def _may_be_a_database(entry: os.DirEntry[str]) -> bool:
    """A database is a whole number of pages, so few files need opening. One cut short is known by its name."""
    try:
        status = entry.stat()
    except OSError:
        return False
    fits = status.st_size % SMALLEST_PAGE == 0 or entry.name.endswith(_SUFFIXES)
    return stat.S_ISREG(status.st_mode) and status.st_size > 0 and fits


def name_for(found: Found, taken: Container[str]) -> str:
    """From the application, or the file, or the folder where the file's name says nothing. `taken` is casefolded."""
    words = [*([found.application.name] if found.application else []), *names.telling(found.path)]
    first, *others = dict.fromkeys(words)
    second = others[0] if others else names.of_file(found.path)
    plain = [first] if second == first else [first, f"{first}-{second}"[:80]]
    numbered = (f"{first}-{number}" for number in count(2))
    return next(name for name in chain(plain, numbered) if name.casefold() not in taken)


def uncovered(found: Found, managed: Container[Path]) -> list[str]:
    """What lies beside it, and is neither saved nor known to be waste. A folder's name ends with "/"."""
    rules = found.rules
    wanted, waste = Patterns(rules.patterns), Patterns(found.application.waste if found.application else ())
    left = []
    try:
        beside = sorted(found.path.parent.iterdir())
    except OSError:
        return []
    for path in beside if found.path.is_relative_to(rules.folder) else ():
        name = str(path.relative_to(rules.folder)) + ("/" if os.path.isdir(path) else "")  # noqa: PTH112
        is_ours = path in rules.ours
        is_database = Path(other_files.SIDECAR.sub("", str(path))) in managed
        is_decided = wanted.verdict(name) is not None or wanted.reach_into(f"{name.rstrip('/')}/")
        if not (is_ours or is_database or is_decided or waste.take(name)):
            left.append(name)
    return left
