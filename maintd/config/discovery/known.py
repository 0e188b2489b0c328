"""What is known of each application. It is one file in `applications/`, so that adding one needs no code."""

import functools
import glob
import os
import re
import tomllib
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

import msgspec

from maintd.config import discovery, source
from maintd.model import Definition


class Application(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The patterns are those of `patterns.py`, relative to the application's folder."""

    name: str
    """That of its data file, and the one that `add` gives to its database."""
    title: str
    tables: tuple[str, ...]
    """Its database has all of these. Each is TABLE or TABLE.COLUMN."""
    places: tuple[str, ...] = ()
    """Where its database usually is. One that starts with a variable counts only if that is set."""
    inside: str = ""
    """The way from its folder down to the database's, where they differ."""
    signs: tuple[str, ...] = ()
    """Away from the usual places, a folder is the application's own only if it holds one of these."""
    files: tuple[str, ...] = ()
    nested: tuple[str, ...] = ()
    """Folders that repeat the layout. One that has a database of its own is saved with that."""
    secrets: tuple[str, ...] = ()
    logins: tuple[str, ...] = ()
    """Secrets that the application renews, so that an old one must not replace a newer."""
    waste: tuple[str, ...] = ()
    """Caches, logs and its own copies, which `add` neither takes on nor calls uncovered."""
    elsewhere: tuple[str, ...] = ()
    """In words, what it needs that maintd does not save."""
    upkeep: bool = False
    """Whether `add` turns it on unasked."""
    expire: tuple[dict[str, str], ...] = ()
    """Retention rules that `add` offers, as `[[database.expire]]` takes them."""

    def usual_databases(self) -> list[Path]:
        """The files that are in its usual places now, whoever wrote them."""
        patterns = filter(None, map(_expanded, self.places))
        return [Path(found) for pattern in patterns for found in sorted(glob.glob(pattern))]  # noqa: PTH207


def _expanded(place: str) -> str | None:
    start, _, rest = place.partition("/")
    folders = {
        "": "",
        "~": Path.home(),
        "$HERMES_HOME": discovery.hermes_home(),
        "$XDG_CONFIG_HOME": source.config_home(),
        "$XDG_DATA_HOME": source.xdg_folder("XDG_DATA_HOME", ".local/share"),
    }
    folder = folders.get(start, os.environ.get(start.removeprefix("$")) or None)
    return None if folder is None else f"{glob.escape(str(folder))}/{rest}"


@functools.cache
def applications() -> dict[str, Application]:
    found = {}
    for file in resources.files(discovery).joinpath("applications").iterdir():
        if file.name.endswith(".toml"):
            name = file.name.removesuffix(".toml")
            found[name] = msgspec.convert(tomllib.loads(file.read_text("utf-8")) | {"name": name}, Application)
    return dict(sorted(found.items()))


def identify(schema: Iterable[Definition]) -> Application | None:
    """By tables and never by the file's name, which many share."""
    tables = {each.name.lower(): each.sql for each in schema if each.type == "table"}

    def has(wanted: str) -> bool:
        table, _, column = wanted.lower().partition(".")
        return table in tables and (not column or bool(re.search(rf"(?i)\b{column}\b", tables[table])))

    return next((application for application in applications().values() if all(map(has, application.tables))), None)
