"""What Linux's /proc says about a process: its descriptors, its locks, its parent and its name."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PROC = Path("/proc")
DELETED = " (deleted)"


@dataclass(frozen=True)
class Lock:
    pid: int
    device: tuple[int, int]
    inode: int
    first: int
    last: int


@dataclass(frozen=True)
class Descriptor:
    entry: str
    """Its path under /proc."""
    link: str
    """The file's path as the process knows it."""
    deleted: bool
    status: os.stat_result


def descriptors(pid: int, start: str | None) -> list[Descriptor]:
    """Those on files whose name starts so, or on any file. Asking about one on a share that is down would hang."""
    found = []
    with suppress(OSError):
        for entry in list(os.scandir(f"{PROC}/{pid}/fd")):
            with suppress(OSError):  # descriptors come and go while we look
                link = os.readlink(entry.path)  # noqa: PTH115  (a Path for each would double the cost of a probe)
                if link.startswith("/") and link.rpartition("/")[2].startswith(start or ""):
                    found.append(
                        Descriptor(entry.path, link.removesuffix(DELETED), link.endswith(DELETED), entry.stat())
                    )
    return found


def parent_and_flags(pid: int) -> tuple[int, int]:
    fields = read(f"{pid}/stat").rpartition(")")[2].split()
    return (int(fields[1]), int(fields[6])) if fields else (0, 0)


def parse_locks(text: str) -> list[Lock]:
    found = []
    for words in map(str.split, text.splitlines()):
        if {"POSIX", "OFDLCK"}.intersection(words) and "->" not in words:
            pid, where, first, last = words[-4:]
            with suppress(ValueError):
                major, minor, inode = where.split(":")
                end = 2**63 if last == "EOF" else int(last)
                found.append(Lock(int(pid), (int(major, 16), int(minor, 16)), int(inode), int(first), end))
    return found


def read(file_name: str) -> str:
    """Process ids stay out of Paths, which intern their parts. Python 3.12 would keep each one for ever."""
    try:
        with open(f"{PROC}/{file_name}", errors="replace") as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return ""


def name(pid: int) -> str:
    """The program's name alone: its arguments can hold prompts and credentials."""
    return read(f"{pid}/comm").strip() or "unknown"
