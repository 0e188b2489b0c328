"""The settings in force, in the file's own terms and with secrets masked."""

from pathlib import Path
from typing import Any

import tomlkit

from maintd.config import Config, keys
from maintd.config.settings import Target


def _sections(scope: Config | Target) -> dict[str, Any]:
    return {name: keys.written(section, getattr(scope, name)) for name, section in keys.SECTIONS.items()}


def as_document(config: Config) -> dict[str, Any]:
    databases = [
        keys.written(keys.DATABASE, target)
        | _sections(target)
        | {"expire": [keys.written(keys.EXPIRE, rule) for rule in target.expire]}
        for target in config.targets
    ]
    return keys.written(keys.TOP, config) | _sections(config) | {"database": databases}


def as_toml(config: Config) -> str:
    """Each database shows only where it differs from the sections above it."""
    document = as_document(config)
    for database in document["database"]:
        for section in keys.SECTIONS:
            own = {name: value for name, value in database[section].items() if value != document[section][name]}
            database[section] = own or None
        database["expire"] = database["expire"] or None
    document["database"] = document["database"] or None
    return tomlkit.dumps(_only_what_is_set(document)).rstrip()


def _only_what_is_set(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _only_what_is_set(item) for name, item in value.items() if item is not None}
    return [_only_what_is_set(item) for item in value] if isinstance(value, list | tuple) else value


def written_path(path: Path) -> str:
    return str(path).replace("$", "$$")


def database_entry(entry: dict[str, Any]) -> str:
    return "\n" + tomlkit.dumps({"database": [entry]})
