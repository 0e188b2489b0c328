"""Telling Hermes of `maintd mcp`, by an entry under `mcp_servers` in a profile's `config.yaml`.

A YAML library would write the whole file anew, in its own layout. So only the entry's own lines are changed, and
the file is saved only if it then means what it did, and that entry.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from maintd.apps.hermes.home import home_of
from maintd.base import files
from maintd.errors import MaintdError

SECTION, NAME = "mcp_servers", "maintd"
_BOM = "\ufeff"
_NEVER_FOLDED = 1_000_000


class ServerEntry:
    def __init__(self, database: Path, command: list[str], environment: dict[str, str]) -> None:
        """Raises if the file cannot be read as YAML."""
        self.file = home_of(database) / "config.yaml"
        try:
            self._text = self.file.read_bytes().decode() if self.file.exists() else ""
            self._settings = dict(yaml.safe_load(self._text) or {})
            self._servers = dict(self._settings.get(SECTION) or {})
            present = dict(self._servers.get(NAME) or {})
            # What the user has added to the entry stays, such as `enabled: false`.
            variables = dict(present.get("env") or {}) | environment
            self._entry = present | {"command": command[0], "args": command[1:], "env": variables}
        except (yaml.YAMLError, TypeError, ValueError):
            raise MaintdError(
                f"{self.file} is not YAML in UTF-8 with the settings that Hermes expects, so it is left as it is.",
                "Mend it, and run `maintd mcp --register`.",
            ) from None
        self.exists = NAME in self._servers
        self.is_current = present == self._entry

    def save(self) -> None:
        """Through a link if it is one, and with its owner and mode."""
        wanted = self._settings | {SECTION: self._servers | {NAME: self._entry}}
        mark = _BOM if self._text.startswith(_BOM) else ""
        with suppress(yaml.YAMLError):
            text = mark + _with_entry(self._text.removeprefix(_BOM), self._entry)
            if yaml.safe_load(text) == wanted:
                files.replace_content(self.file, text.encode())
                return
        raise MaintdError(
            f"{self.file} is laid out in a way that maintd cannot add to safely, so it is left as it is.",
            f"Add this under {SECTION} yourself: {NAME}: {_in_one_line(self._entry)}",
        )


def _in_one_line(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_entry(text: str, entry: dict[str, Any]) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"

    def block(value: dict[str, Any], indent: int) -> str:
        lines = yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=_NEVER_FOLDED).splitlines()
        return "".join(f"{newline}{' ' * indent}{line}" for line in lines)

    def line_end(at: int) -> int:
        end = text.find("\n", at)
        return len(text) if end < 0 else end - text[:end].endswith("\r")

    root = yaml.compose(text)
    section = _pair(root, SECTION)
    if section is None:
        indent = root.value[0][0].start_mark.column if isinstance(root, yaml.MappingNode) and root.value else 0
        added = block({SECTION: {NAME: entry}}, indent) + newline
        return text + (added if text and not text.endswith("\n") else added.removeprefix(newline))
    key, servers = section
    if not (isinstance(servers, yaml.MappingNode) and servers.value):  # nothing, `null` or `{}`
        start, end = len(text[: servers.start_mark.index].rstrip(" ")), servers.end_mark.index
        below = block({NAME: entry}, key.start_mark.column + 2)
        return text[:start] + text[end : line_end(end)] + below + text[line_end(end) :]
    if ours := _pair(servers, NAME):
        start, end = ours[0].start_mark.index, _end_of(ours[1])
        if servers.flow_style:
            return f"{text[:start]}{NAME}: {_in_one_line(entry)}{text[end:]}"
        return text[:start] + block({NAME: entry}, ours[0].start_mark.column).lstrip() + text[end:]
    first = servers.value[0][0].start_mark
    if servers.flow_style:
        return f"{text[: first.index]}{NAME}: {_in_one_line(entry)}, {text[first.index :]}"
    at = line_end(key.end_mark.index)
    return text[:at] + block({NAME: entry}, first.column) + text[at:]


def _pair(mapping: yaml.Node | None, name: str) -> tuple[yaml.Node, yaml.Node] | None:
    """Of two with one name, the last counts."""
    pairs = mapping.value if isinstance(mapping, yaml.MappingNode) else []
    return next(((key, value) for key, value in reversed(pairs) if key.value == name), None)


def _end_of(node: yaml.Node) -> int:
    """Of its last value. A block itself is said to end only after the comments that follow it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index)
