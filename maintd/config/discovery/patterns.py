"""Patterns for the files in a folder.

They are those of a .gitignore: `*` and `?` stand for part of a name, `**/` for any folders, a final `/` means a folder,
a folder brings all that is in it, `!` takes out again, and the last pattern that fits decides. One with no other `/`
than a final one fits at any depth. Brackets are plain characters.
"""

import re
from collections.abc import Iterable

_WILDCARDS = {"*": "[^/]*", "?": "[^/]"}


def _part(text: str) -> str:
    return "".join(_WILDCARDS.get(character) or re.escape(character) for character in re.sub(r"\*+", "*", text))


class _Pattern:
    def __init__(self, text: str) -> None:
        self.takes = not text.startswith("!")
        text = text.removeprefix("!")
        self._parts = [part for part in text.split("/") if part not in ("", ".")]
        if "/" not in text.rstrip("/"):
            self._parts.insert(0, "**")
        if self._parts[-1:] in ([], ["**"]):
            self._parts[-1:] = ["*"]
            text = text.rstrip("/")
        way = "".join("(?:.*/)?" if part == "**" else f"{_part(part)}/" for part in self._parts[:-1])
        end = "/" if text.endswith("/") else r"(?:/|\Z)"
        self.fits = re.compile(way + _part(self._parts[-1]) + end, re.DOTALL).match

    def reaches_into(self, folder: str) -> bool:
        names = folder.rstrip("/").split("/")
        for part, name in zip(self._parts, names, strict=False):
            if part == "**":
                return True
            if not re.fullmatch(_part(part), name):
                return False
        return len(self._parts) > len(names)


class Patterns:
    """Names are relative to the folder, and that of a folder ends with "/"."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._last_first = [_Pattern(text) for text in texts][::-1]

    def verdict(self, name: str) -> bool | None:
        """Whether it is taken or taken out. None if no pattern fits."""
        return next((pattern.takes for pattern in self._last_first if pattern.fits(name)), None)

    def take(self, name: str) -> bool:
        return bool(self.verdict(name))

    def reach_into(self, folder: str) -> bool:
        """Whether they could take anything in it."""
        for pattern in self._last_first:
            if pattern.fits(folder):
                return pattern.takes
            if pattern.takes and pattern.reaches_into(folder):
                return True
        return False


def from_the_top(texts: Iterable[str]) -> list[str]:
    """What `files` takes is relative to the folder. Only what it leaves out may be at any depth."""
    return [text if text.startswith(("!", "/")) else f"/{text}" for text in texts]
