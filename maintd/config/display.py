"""The settings in force, in the file's own terms and with secrets masked."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
    lines = [*_assignments({name: document[name] for name in keys.TOP})]
    for section in keys.SECTIONS:
        lines += ["", f"[{section}]", *_assignments(document[section])]
    for database in document["database"]:
        lines += ["", "[[database]]", *_assignments({name: database[name] for name in keys.DATABASE})]
        for section in keys.SECTIONS:
            if own := {name: value for name, value in database[section].items() if value != document[section][name]}:
                lines += [f"[database.{section}]", *_assignments(own)]
        for rule in database["expire"]:
            lines += ["[[database.expire]]", *_assignments(rule)]
    return "\n".join(lines)


def database_entry(path: Path) -> str:
    return f"\n[[database]]\npath = {json.dumps(str(path).replace('$', '$$'), ensure_ascii=False)}\n"


def _assignments(table: dict[str, Any]) -> Iterator[str]:
    for name, value in table.items():
        key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
        if isinstance(value, dict):
            yield f"{key} = {{ {', '.join(_assignments(value))} }}" if value else f"{key} = {{}}"
        elif value is not None:
            yield f"{key} = {json.dumps(value, ensure_ascii=False)}"
