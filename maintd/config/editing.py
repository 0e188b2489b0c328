"""Changing the user's configuration file, and keeping its comments and its order."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable

from maintd.base import files
from maintd.config import Config, check, display, load, source, values
from maintd.errors import BusyError, MaintdError, UsageError

_NEW_FILE = "# maintd's settings. `maintd config init --dry-run` shows every key with its default.\n"
_WAIT_S = 10


@dataclass(eq=False)
class _Piece:
    """One header with its keys, or the keys above the first. tomlkit would reorder a whole file's [[database]]s."""

    text: str
    remarks: str
    """The comments and empty lines after its last key, which are mostly about the next piece."""

    @property
    def is_about_a_database(self) -> bool:
        return self.text.lstrip().startswith("[") and "database" in tomllib.loads(self.text)

    @property
    def starts_a_database(self) -> bool:
        return bool(re.match(r"""\s*\[\[?\s*["']?database["']?\s*\]""", self.text))


def _pieces(text: str) -> list[_Piece]:
    chunks = [""]
    for line in re.findall(r".*\n", text):
        if line.lstrip().startswith("["):
            with suppress(tomllib.TOMLDecodeError):  # the line is inside a list or a long string
                tomllib.loads(chunks[-1])
                chunks.append("")
        chunks[-1] += line
    pieces = []
    for chunk in chunks:
        lines = re.findall(r".*\n", chunk)
        end = len(lines)
        while end and _is_remark(lines[end - 1]):
            end -= 1
        pieces.append(_Piece("".join(lines[:end]), "".join(lines[end:])))
    return pieces


def _is_remark(line: str) -> bool:
    return line.strip()[:1] in ("", "#")


class SettingsFile:
    """Each change is made to the text and to its meaning, and nothing is saved unless the two agree."""

    def __init__(self, file: Path) -> None:
        self.file = file
        exists = os.path.lexists(file)
        self.meaning: dict[str, Any] = source.read_toml(file) if exists else {}
        self._pieces = _pieces((source.read_text(file).removesuffix("\n") + "\n") if exists else _NEW_FILE)
        self._newline = "\r\n" if exists and b"\r\n" in file.read_bytes().replace(b"\0", b"") else "\n"
        self._as_read = self.text

    @property
    def text(self) -> str:
        return "".join(piece.text + piece.remarks for piece in self._pieces)

    @property
    def databases(self) -> list[dict[str, Any]]:
        found = self.meaning.get("database", [])
        return found if isinstance(found, list) else [found]

    def entries_for(self, path: Path) -> list[int]:
        """The numbers of the entries that mean this file, however they spell it."""
        paths = [self.file.parent / values.path(entry["path"]) for entry in self.databases]
        return [number for number, other in enumerate(paths) if _same_file(path, other)]

    def set(self, section: str, key: str, value: Any) -> None:
        """For the file as a whole."""
        self.meaning.setdefault(section, {})[key] = value
        for piece in self._pieces:
            document: Any = tomlkit.parse(piece.text)
            is_only_a_subtable = re.match(r"\s*\[[^\]]*\.", piece.text)
            if section in document and not is_only_a_subtable:
                document[section][key] = _on_one_line(value)
                piece.text = tomlkit.dumps(document)
                return
        self._pieces.append(_Piece("\n" + tomlkit.dumps({section: {key: _on_one_line(value)}}), ""))

    def set_in_database(self, number: int, key: str, value: Any) -> None:
        """`key` may be SECTION.KEY. None removes it."""
        piece, place = self._places()[number]
        section, _, name = key.rpartition(".")
        if section:
            self.databases[number].setdefault(section, {})[name] = value
            piece = next(
                (own for own in self._pieces_of(piece)[1:] if section in tomllib.loads(own.text)["database"]), piece
            )
            place = place if piece.starts_a_database or piece is self._pieces[0] else None
        document: Any = tomlkit.parse(piece.text)
        written = document["database"] if place is None else document["database"][place]
        if section in written:
            written[section][name] = _on_one_line(value)
        elif section and isinstance(written, InlineTable):  # in which tomlkit garbles a dotted key
            written[section] = _on_one_line({name: value})
        elif section:
            written.append(tomlkit.key([section, name]), _on_one_line(value))
        elif value is not None:
            written[key], self.databases[number][key] = _on_one_line(value), value
        elif key in written:
            del written[key], self.databases[number][key]
        piece.text = tomlkit.dumps(document)

    def add_database(self, entry: dict[str, Any]) -> None:
        top: Any = tomlkit.parse(self._pieces[0].text)
        if isinstance(top.get("database"), list):
            top["database"].append(entry)
            self._pieces[0].text = tomlkit.dumps(top)
        else:
            for piece, place in self._places():
                if place is None:  # a lone [database]
                    piece.text = re.sub(r"\[[^\]]*\]", "[[database]]", piece.text, count=1)
            gap = "" if self.text.endswith("\n\n") else "\n"
            first, *more = _pieces(display.database_entry(entry).lstrip())[1:]
            self._pieces += [_Piece(gap + first.text, first.remarks), *more]
        self.meaning["database"] = [*self.databases, entry]

    def remove_database(self, number: int) -> None:
        """Its own lines go. Comments on lines of their own stay."""
        piece, place = self._places()[number]
        if piece is self._pieces[0]:
            top: Any = tomlkit.parse(piece.text)
            if place is None:
                del top["database"]
            else:
                del top["database"][place]
            piece.text = tomlkit.dumps(top)
        else:
            for own in self._pieces_of(piece):
                comments = re.findall(r"(?m)^[ \t]*#.*\n", own.text)
                own.text, own.remarks = "", "".join(comments) + own.remarks.lstrip("\n")
        self.meaning["database"] = [entry for at, entry in enumerate(self.databases) if at != number]

    def _pieces_of(self, first: _Piece) -> list[_Piece]:
        """An entry's first piece, and those of its own sections and rules."""
        later = self._pieces[self._pieces.index(first) + 1 :]
        until_the_next = takewhile(lambda piece: not piece.starts_a_database, later)
        return [first, *(piece for piece in until_the_next if piece.is_about_a_database)]

    def _places(self) -> list[tuple[_Piece, int | None]]:
        """For each entry, its piece and its place in that piece's list, if it is in one."""
        places: list[tuple[_Piece, int | None]] = []
        for piece in self._pieces:
            if piece is self._pieces[0] or piece.starts_a_database:
                found = tomllib.loads(piece.text).get("database", [])
                places += [(piece, at) for at in range(len(found))] if isinstance(found, list) else [(piece, None)]
        return places

    def save(self) -> None:
        """As UTF-8, through a link if it is one, and with its owner and mode."""
        if self.text == self._as_read:
            return
        if {"database": []} | tomllib.loads(self.text) != {"database": []} | self.meaning:
            raise ValueError("the text does not mean what it should")
        check(self.file, self.meaning)
        real = Path(os.path.realpath(self.file))
        text = self.text if self.text.strip() else _NEW_FILE  # the daemon takes an empty file for an accident
        data = text.replace("\n", self._newline).encode()
        if len(data) > source.MAX_BYTES:
            raise UsageError(f"{self.file} would grow past 1 MB. Nothing has been changed.", "Add fewer databases.")
        with files.publishing(real, like=real) as partial:
            partial.write_bytes(data)
            if real.exists():
                partial.chmod(real.stat().st_mode & 0o777)
                with suppress(PermissionError):
                    os.chown(partial, -1, real.stat().st_gid)


def _on_one_line(value: Any) -> Any:
    """A table with a header of its own would end the piece."""
    holder = tomlkit.array()
    holder.append(list(value) if isinstance(value, tuple) else value)
    return holder[0]


def _same_file(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def load_or_defaults(named: Path | None) -> Config:
    """For commands that write the file: one that is named need not exist yet."""
    if named and not os.path.lexists(named.expanduser()):
        config = Config(named.expanduser().absolute(), source.state_home(), named=True)
        config.targets = config.find_targets()
        return config
    return load(named)


def file_of(config: Config) -> Path:
    return config.file or source.user_file()


@contextmanager
def changing(config: Config) -> Iterator[SettingsFile]:
    """One command at a time. The file is replaced in one step, if the block ends well."""
    file = file_of(config)
    real = Path(os.path.realpath(file))
    files.make_folder(real.parent)
    if not os.access(real.parent, os.W_OK) or (real.exists() and not os.access(real, os.W_OK)):
        raise MaintdError(f"No permission to change {file}.", "Run this as its owner, or name another with --config.")
    lock = files.wait_for_lock(files.make_folder(config.state_home) / "config.lock", _WAIT_S)
    if lock is None:
        raise BusyError(f"Another maintd is changing {file}.", "Try again.")
    try:
        settings = SettingsFile(file)
        yield settings
        settings.save()
    except (TOMLKitError, ValueError):
        raise UsageError(
            f"{file} is laid out in a way that maintd cannot edit safely. Nothing has been changed.",
            "Give each database a [[database]] header, and each section one of its own.",
        ) from None
    finally:
        os.close(lock)
