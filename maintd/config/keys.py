"""Every key of the file: how it is read, where it goes, and how it is written back."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maintd.base.units import DAY, HOUR, MINUTE
from maintd.config import secrets, values
from maintd.errors import UsageError


def _write_duration(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    for unit, scale in (("d", DAY), ("h", HOUR), ("min", MINUTE)):
        if seconds > MINUTE and seconds % scale == 0:
            return f"{seconds // scale:.0f}{unit}"
    return f"{seconds:.12g}s"


def _write_size(count: int | None) -> str | None:
    if count is None:
        return None
    unit = next(unit for unit in ("TB", "GB", "GiB", "MB", "MiB", "kB", "B") if count % values.BYTES[unit.lower()] == 0)
    return f"{count // values.BYTES[unit.lower()]}{unit}"


def _file_patterns(value: object) -> tuple[str, ...]:
    patterns = tuple(values.text(item) for item in (value if isinstance(value, list) else [value]))
    for pattern in patterns:
        if pattern == "!":
            raise ValueError('has a "!" with no name after it. Write something like "!cache/".')
        if pattern.startswith(("/", "~/", "$")) or ".." in pattern.removeprefix("!").split("/"):
            raise ValueError('names something outside the database\'s folder. Write names within it, such as "media/".')
    return patterns


@dataclass(frozen=True)
class Key:
    read: Callable[..., Any]
    attribute: str = ""
    """Where it differs from the key's name."""
    write: Callable[[Any], Any] = lambda value: value
    secret: bool = False
    """Never quoted in a message. Its reader also takes the file's folder."""
    per_name: bool = False
    """A table of such values."""


def _age(attribute: str) -> Key:
    return Key(values.retention, attribute, _write_duration)


_FLAG = Key(values.flag)
_PATH = Key(values.path, write=lambda path: path and str(path))
_CRON = Key(values.cron_line, write=lambda line: line or "never")

SECTIONS: dict[str, dict[str, Key]] = {
    "schedule": {
        "probe": Key(values.interval, "probe_s", _write_duration),
        "capture": Key(values.interval_or_never, "capture_s", _write_duration),
        "backup": _CRON,
        "maintain": _CRON,
        "verify": _CRON,
        "timezone": Key(values.timezone),
    },
    "backup": {
        "keep_last": Key(values.at_least(1)),
        "keep_daily": Key(values.at_least(0)),
        "keep_weekly": Key(values.at_least(0)),
        "keep_monthly": Key(values.at_least(0)),
        "keep_points": Key(values.span, "keep_points_s", _write_duration),
        "indexes": _FLAG,
        "dir": Key(values.folder_here, write=_PATH.write),
        "max_size": Key(values.size, "max_size_bytes", _write_size),
        "max_points": Key(values.size, "max_points_bytes", _write_size),
        "max_files": Key(values.size, "max_files_bytes", _write_size),
        "offsite": Key(secrets.remote, write=lambda place: place and secrets.mask(place), secret=True),
        "encrypt_to": Key(secrets.public_keys, write=list, secret=True),
        "unencrypted": _FLAG,
    },
    "prune": {
        "older_than": _age("older_than_s"),
        "archive": _FLAG,
        "abandoned": _FLAG,
        "sources": Key(
            values.retention,
            write=lambda ages: {source: _write_duration(age) for source, age in ages.items()},
            per_name=True,
        ),
        "keep_archives": _age("keep_archives_s"),
    },
    "vacuum": {
        "max_stall": Key(values.duration, "max_stall_s", _write_duration),
        "incremental": _FLAG,
        "stop_service": _FLAG,
    },
    "repair": {"auto": Key(values.one_of("lossless", "all", "off"))},
    "alerts": {
        "urls": Key(secrets.alert_urls, write=lambda urls: [secrets.mask(url) for url in urls], secret=True),
        "heartbeat_url": Key(secrets.web_url, write=lambda url: url and secrets.mask(url), secret=True),
    },
    "metrics": {"textfile": _PATH, "listen": Key(values.loopback_address)},
}
TOP = {"discover": _FLAG}
DATABASE = {
    "path": _PATH,
    "name": Key(values.file_name),
    "managed": _FLAG,
    "service": Key(values.unit_name),
    "stop_command": Key(values.command),
    "start_command": Key(values.command),
    "files": Key(_file_patterns),
    "upkeep": _FLAG,
}
EXPIRE = {
    "table": Key(values.text),
    "column": Key(values.text),
    "unit": Key(values.one_of("s", "ms", "iso")),
    "older_than": _age("older_than_s"),
    "keep_where": Key(values.text),
    "references": Key(values.one_of("spare", "cascade", "unlink")),
}


def written(keys: dict[str, Key], settings: object) -> dict[str, Any]:
    """Settings in the file's own terms, with secrets masked."""
    return {name: key.write(getattr(settings, key.attribute or name)) for name, key in keys.items()}


@dataclass
class Reader:
    """Reads the tables of one file, and refuses what is wrong by its full name."""

    file: Path
    missing_secrets: list[UsageError] = field(default_factory=list)

    def refusal(self, where: str, problem: str) -> UsageError:
        cause, stop, next_step = problem.partition(". ")
        return UsageError(f"{self.file}: {where} {cause}{stop.strip()}", next_step)

    def tables(self, value: object, where: str) -> list[object]:
        """The entries of `[[where]]`. Single brackets can only mean one entry."""
        if not isinstance(value, list | dict):
            raise self.refusal(where, f"is not a list of tables. Start each with [[{where}]].")
        return value if isinstance(value, list) else [value]

    def table(
        self, value: object, keys: dict[str, Key], where: str, *, nested: Iterable[str] = (), needs: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Attribute names and their values. What is `nested` is passed through for the caller to read."""
        if not isinstance(value, dict):
            raise self.refusal(where, "is a section, not a value. Put its name in [brackets], and its keys below it.")
        found = {}
        for name, item in value.items():
            full_name = f"{where}.{name[:100]}".lstrip(".")
            if name in nested:
                found[name] = item
            elif name not in keys:
                raise self.refusal(f"`{full_name}`", f"is not a setting. {_advice(name, [*keys, *nested])}")
            else:
                try:
                    found[keys[name].attribute or name] = self._value(item, keys[name], full_name)
                except values.UnsetError as error:
                    # A shell without the daemon's secrets must still be able to back up and restore.
                    self.missing_secrets.append(self.refusal(full_name, str(error)))
                    found |= error.instead
        if absent := [name for name in needs if name not in value]:
            raise self.refusal(where, f"has no `{absent[0]}`. Add it.")
        return found

    def _value(self, value: object, key: Key, where: str) -> Any:
        if key.per_name:
            if not isinstance(value, dict):
                raise self.refusal(where, 'is not a table. Write something like { cron = "14d" }.')
            named = {
                name.strip().casefold(): self._value(item, Key(key.read), f"{where}.{name}")
                for name, item in value.items()
            }
            if len(named) < len(value):
                raise self.refusal(where, "has one name in two spellings. Keep one of them.")
            return named
        try:
            result = key.read(value, self.file.parent) if key.secret else key.read(value)
        except ValueError as error:
            if isinstance(error, values.UnsetError) and "alerts" in where.split("."):
                raise
            shown = "" if key.secret else f" = {json.dumps(value, default=str, ensure_ascii=False)[:100]}"
            raise self.refusal(where + shown, str(error)) from None
        return self.file.parent / result if isinstance(result, Path) else result


def _advice(name: str, known: list[str]) -> str:
    homes = {f"under [{section}]": keys for section, keys in SECTIONS.items()}
    homes |= {"at the top of the file, above every section": TOP, "under [[database]]": DATABASE}
    for home, keys in homes.items():
        if name in keys:
            return f"It belongs {home}."
    return values.suggestion(name, known) or f"The settings here are {', '.join(known)}."
