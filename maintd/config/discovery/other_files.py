"""The files that an application needs beside its database: which they are, and which of them are keys."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from maintd.config.discovery import known
from maintd.config.discovery.known import Application
from maintd.config.discovery.patterns import Patterns, from_the_top
from maintd.config.settings import Target
from maintd.control import Control
from maintd.model import Definition

SIDECAR = re.compile(r"-(wal|shm|journal)\Z")
_OUR_WORK = re.compile(r"\..+\.maintd-(work|lock)|\.maintd-.+|\..+\.partial", re.DOTALL)
"""What lies beside any database while some maintd is at work on it."""
SECRETS = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".npmrc", ".pypirc", ".pgpass", ".git-credentials"),
    *(".ssh/", ".gnupg/", ".aws/", "id_rsa", "id_ecdsa", "id_ed25519", "*.pem", "*.key", "*.p12", "*.pfx"),
    *("auth.json", "keys.json", "token.json", "*_token.json", "*tokens.json", "credentials", "credentials.*"),
    *("secret", "secrets", "secret.*", "secrets.*", "*secret_key*", "client_secret*", "rclone.conf"),
)
"""Whatever the application."""
SETTINGS = (
    *("*.yaml", "*.yml", "*.toml", "*.ini", "*.conf", "*.cfg", "*.yaml.*", "*settings.py", "**/settings/*.py"),
    *("*config.json", "*settings.json", "*mcp.json", "config.py", "config.php", "config.xml"),
)
"""These are secret if they hold something like a key."""
_LIKE_A_KEY = re.compile(
    rb"""(key|token|secret|passw(or)?d|authorization)["']?[ \t]*[:=>]\s{0,40}["']?[^\s"'$#<,]{4}"""
    rb"|--[\w-]{0,20}(key|token|secret)|://[^\s/:@]{0,100}:[^\s/@]{1,200}@",
    re.IGNORECASE,
)
_MAX_SETTINGS_BYTES = 1 << 20


@dataclass(frozen=True)
class FileRules:
    database: Path
    folder: Path
    """The application's, to which every name is relative. The database is in it or below it, or a link there."""
    application: Application | None
    patterns: tuple[str, ...]
    secrets: tuple[str, ...]
    """These include the logins."""
    logins: tuple[str, ...]
    ours: tuple[Path, ...]
    """maintd's own folders and the other managed databases, which are never listed."""


@dataclass(frozen=True)
class Listed:
    name: str
    status: os.stat_result
    """Of a file, a folder or a link itself."""
    secret: bool = False
    login: bool = False


@dataclass
class Listing:
    entries: list[Listed] = field(default_factory=list)
    """A folder comes before what is in it."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Names that could not be looked at, and why. What they hold is missing from `entries`."""
    links_out: list[str] = field(default_factory=list)
    """Links that lead out of the folder. They are entries, but what they lead to is not."""


def rules_for(target: Target, schema: Iterable[Definition]) -> FileRules:
    """By the `files` setting, or else by what the application with these tables is known to need."""
    application = known.identify(schema)
    folder, usual = _usual_files(target.path, application) if application else (target.path.parent, ())
    patterns = usual if target.files is None else target.files
    if target.files and target.files[0].startswith("!"):
        patterns = (*(usual or ["*"]), *target.files)
    elif target.files and application and application.inside:
        folder = target.path.parent
    logins = application.logins if application else ()
    secrets = (*SECRETS, *(application.secrets if application else ()), *logins)
    ours = [*our_folders(target), target.path.parent / "backups" / "maintd", target.backup.dir, *target.others]
    if target.backup.offsite and target.backup.offsite.startswith("/"):
        ours.append(Path(target.backup.offsite))
    real = tuple(Path(os.path.realpath(path)) for path in ours if path)
    return FileRules(target.path, folder, application, tuple(from_the_top(patterns)), secrets, logins, real)


def our_folders(target: Target) -> list[Path]:
    return [Path(os.path.realpath(folder)) for folder in (target.state_home, target.data_home)]


def _usual_files(database: Path, application: Application) -> tuple[Path, tuple[str, ...]]:
    """A database that was only copied to some folder does not make that folder the application's."""
    usual = [place for place in application.usual_databases() if os.path.realpath(place) == str(database)]
    folder = Path(os.path.realpath(usual[0].parent)) if usual else database.parent
    home = Path(os.path.realpath(Path.home()))
    if application.inside:
        depth = len(Path(application.inside).parts)
        if folder.match(application.inside) and not home.is_relative_to(folder.parents[depth - 1]):
            return folder.parents[depth - 1], application.files
        return folder, tuple(name.removeprefix(f"{application.inside}/") for name in application.files)
    if application.signs and not usual:
        has_sign = any(os.path.lexists(folder / sign) for sign in application.signs)
        if not has_sign or home.is_relative_to(folder):
            return folder, ()
    return folder, application.files


def list_files(rules: FileRules, control: Control) -> Listing:
    """Follows no link, and opens no database. The database itself and all sidecars are left out."""
    walk = _Walk(rules, control)
    pending = [("", "")] if rules.patterns else []
    while pending:
        pending += reversed(list(walk.look_into(*pending.pop())))
    return walk.listing


def _holds_a_key(path: str) -> bool:
    """One that cannot be read to its end may."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            text = file.read(_MAX_SETTINGS_BYTES + 1)
    except OSError:
        return True
    return len(text) > _MAX_SETTINGS_BYTES or bool(_LIKE_A_KEY.search(text))


class _Walk:
    def __init__(self, rules: FileRules, control: Control) -> None:
        self.listing = Listing()
        self._rules = rules
        self._control = control
        self._wanted = Patterns(rules.patterns)
        self._secrets = Patterns(rules.secrets)
        self._logins = Patterns(rules.logins)
        self._settings = Patterns(SETTINGS)
        self._nested = Patterns(rules.application.nested if rules.application else ())
        self._never = {str(path) for path in (rules.database, *rules.ours)}

    def look_into(self, folder: str, top: str) -> Iterator[tuple[str, str]]:
        """Yields the folders to look into next. `top` is the start of `folder` that the patterns do not see."""
        self._control.check()
        try:
            with os.scandir(self._rules.folder / folder) as scan:
                entries = {entry.name: entry for entry in scan}
        except FileNotFoundError:
            return
        except OSError as error:
            self.listing.unreadable[folder or "."] = error.strerror or "unreadable"
            return
        for base, entry in sorted(entries.items()):
            is_sidecar = SIDECAR.search(base) and SIDECAR.sub("", base) in entries
            if is_sidecar or entry.path in self._never or _OUR_WORK.fullmatch(base):
                continue
            name = folder + base
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            except OSError as error:
                self.listing.unreadable[name] = error.strerror or "unreadable"
                continue
            if stat.S_ISDIR(status.st_mode):
                yield from self._folder(name, top, status)
            elif stat.S_ISLNK(status.st_mode):
                self._link(name, top, status)
            elif stat.S_ISREG(status.st_mode) and self._wanted.take(name.removeprefix(top)):
                self._file(entry.path, name, top, status)

    def _folder(self, name: str, top: str, status: os.stat_result) -> Iterator[tuple[str, str]]:
        seen_as = f"{name}/".removeprefix(top)
        if not self._wanted.reach_into(seen_as):
            return
        if not top and self._nested.take(seen_as) and self._wanted.take(seen_as):
            if os.path.lexists(self._rules.folder / name / self._rules.database.name):
                return
            top = seen_as
        if self._wanted.take(seen_as):
            self.listing.entries.append(Listed(name, status))
        yield f"{name}/", top

    def _link(self, name: str, top: str, status: os.stat_result) -> None:
        seen_as, end = name.removeprefix(top), os.path.realpath(self._rules.folder / name)
        is_folder = os.path.isdir(end)  # noqa: PTH112 (Path's version raises where we may not look)
        wanted = self._wanted.reach_into(f"{seen_as}/") if is_folder else self._wanted.take(seen_as)
        if wanted and end not in self._never:
            self.listing.entries.append(Listed(name, status))
            if not Path(end).is_relative_to(self._rules.folder):
                self.listing.links_out.append(name)

    def _file(self, path: str, name: str, top: str, status: os.stat_result) -> None:
        seen_as = name.removeprefix(top)
        secret = self._secrets.take(seen_as) or (self._settings.take(seen_as) and _holds_a_key(path))
        self.listing.entries.append(Listed(name, status, secret, self._logins.take(seen_as)))
