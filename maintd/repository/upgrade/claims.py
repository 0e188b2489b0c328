"""Whose a copy in an old folder is. Its manifest names a path and a host, but databases move."""

import os
import socket
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from itertools import pairwise
from pathlib import Path

from maintd.config.settings import Target
from maintd.repository import identity
from maintd.repository.container import Manifest
from maintd.repository.upgrade import Maker


class Claim(Enum):
    OURS = auto()  # may be restored and rotated
    INHERITED = auto()  # of what seems to be this database in an earlier place: may be restored, and is never removed
    ANOTHERS = auto()


def maker(manifest: Manifest) -> Maker:
    return manifest.host, manifest.source


def claims(target: Target, manifests: Iterable[Manifest]) -> dict[Maker, Claim]:
    """For all the copies of one kind in one folder."""
    series: dict[Maker, list[Manifest]] = defaultdict(list)
    for manifest in manifests:
        series[maker(manifest)].append(manifest)
    here = (socket.gethostname(), str(target.path))
    inodes = _inodes(series.get(here, []))
    with suppress(OSError):
        inodes.add(target.path.stat().st_ino)
    found = dict.fromkeys(series, Claim.ANOTHERS)
    strays = []
    for (host, source), copies in series.items():
        renamed_host = source == str(target.path) and inodes & _inodes(copies)
        came_along = _came_along(target, Path(source)) and not _put_here(target, copies, series.get(here), inodes)
        if (host, source) == here or renamed_host or came_along:
            found[host, source] = Claim.OURS
        elif copies[0].database == target.name and not (host == here[0] and _is_another_file(target, source)):
            strays.append(copies)

    # A database that has moved goes on with its series. Two that share a folder each have one of their own.
    ours = [copy for key, copies in series.items() if found[key] is Claim.OURS for copy in copies]
    strays = sorted(
        (copies for copies in strays if not ours or _leads_to(copies, ours)), key=lambda copies: copies[0].created_at
    )
    if not all(_leads_to(earlier, later) for earlier, later in pairwise(strays)):
        strays = [copies for copies in strays if copies[0].source == str(target.path)]
    if all(_leads_to(earlier, later) for earlier, later in pairwise(strays)):
        found |= {maker(copies[0]): Claim.INHERITED for copies in strays}
    return found


def _is_another_file(target: Target, source: str) -> bool:
    return source != str(target.path) and os.path.exists(source) and not _same(Path(source), target.path)  # noqa: PTH110


def _came_along(target: Target, source: Path) -> bool:
    """The default folder is moved, copied and mounted with its database, unless a link leads out of it or into it."""
    if target.backup.dir or source.name != target.path.name:
        return False
    if source != target.path and _same(source, target.path):
        return True
    folder = identity.beside(target)
    shared = source != target.path and _same(source.parent / folder.relative_to(target.path.parent), folder)
    return folder.resolve().is_relative_to(target.path.parent) and not shared


def _put_here(target: Target, copies: list[Manifest], own: list[Manifest] | None, inodes: set[int]) -> bool:
    """By hand. Those that came with the folder precede our own, and those made under another path show our file."""
    if not own or _leads_to(copies, own) or inodes & _inodes(copies):
        return False
    if _is_another_file(target, copies[0].source):
        return True
    return bool(_inodes(copies)) and (target.path.exists() or not _leads_to(own, copies))


def _leads_to(earlier: list[Manifest], later: list[Manifest]) -> bool:
    last, first = max(earlier, key=lambda copy: copy.serial), min(later, key=lambda copy: copy.serial)
    return last.serial < first.serial and last.created_at <= first.created_at


def _inodes(copies: list[Manifest]) -> set[int]:
    return {copy.marks.inode for copy in copies if copy.marks}


def _same(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return False
