"""Recognising a database that has moved, so that it keeps its repository. A copy of one is a new database."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from maintd.config import known
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import MaintdError, UsageError
from maintd.repository import identity
from maintd.repository.copy import KINDS, Copy, named, newest_first
from maintd.repository.identity import Found, Identity
from maintd.repository.opening import open_copy
from maintd.scratch import Scratch
from maintd.sqlite import raw
from maintd.sqlite.connection import Connection, attached, open_frozen, open_scratch, quote, rows, value
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.schema import Schema, Shape, name_list

_SAMPLE_ROWS = 200
_SAME_SHARE = 0.5
_FEW_ROWS = 50
_SAME_SHARE_OF_FEW = 0.9
"""Two young databases of one application have its default rows in common, and little else."""


def recognise(target: Target, control: Control, scratch: Scratch) -> None:
    """For a database that has no repository under its path. Raises UsageError if several fit."""
    found = [one for parent in identity.parents(target) for one in identity.every_in(parent)]
    for one in found:
        if _came_along(one, target):
            _adopt(one, target)
            return
    here = identity.as_it_is(found[0].identity, target) if found else None
    orphans = [one for one in found if here and _may_be_its_past(one, here, target)]
    if not (orphans and target.path.is_file()):
        return
    inode = target.path.stat().st_ino
    fitting = []
    for one in orphans:
        same = _has_its_rows(one, target, control, scratch)
        # An inode alone proves little, as that of a deleted file is soon used again.
        if same or (same is None and one.identity.inode == inode):
            fitting.append(one)
    fitting = [one for one in fitting if one.identity.inode == inode] or fitting
    paths = sorted({one.identity.path for one in fitting})
    if len(paths) > 1:
        raise UsageError(
            f"{target.path} has the rows of several databases that are gone: {', '.join(paths)}.",
            f"Move the repositories that are not its own out of {fitting[0].folder.parent}.",
        )
    for one in fitting:
        _adopt(one, target)


def _came_along(one: Found, target: Target) -> bool:
    """A repository beside a database is moved, copied and mounted with it, unless a link leads there from both."""
    earlier = replace(target, path=Path(one.identity.path))
    if one.folder.parent != identity.beside(target) or earlier.path.name != target.path.name or earlier == target:
        return False
    if _is_same(earlier.path, target.path):
        return True
    if os.path.exists(earlier.path):  # noqa: PTH110 (Path's version raises where we may not look)
        return not _is_same(identity.beside(earlier), one.folder.parent)
    return not identity.leads_elsewhere(target)


def _is_same(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return False


def _may_be_its_past(one: Found, here: Identity, target: Target) -> bool:
    earlier = one.identity
    try:
        os.lstat(earlier.path)
    except FileNotFoundError:
        is_shared = one.folder.parent == target.backup.dir
        on_this_machine = not is_shared or earlier.host == here.host or earlier.inode == here.inode
        return on_this_machine and (Path(earlier.path).name == target.path.name or earlier.inode == here.inode)
    except (OSError, ValueError):
        pass
    return False


def _adopt(one: Found, target: Target) -> None:
    before = replace(target, path=Path(one.identity.path))
    is_still_there = os.path.exists(before.path)  # noqa: PTH110
    if is_still_there and not _is_same(before.path, target.path):  # a copy, whose original goes on under its id
        adopted = identity.new(target)
    else:
        adopted = identity.as_it_is(one.identity, target)
        adopted.name = one.identity.name if target.ad_hoc else target.name
    adopted.earlier_paths = sorted({one.identity.path, *one.identity.earlier_paths})
    identity.write(one.folder, adopted)
    identity.remember(replace(target, name=adopted.name), one.folder)
    if not is_still_there:
        known.forget(before.state_dir)


def _newest(folder: Path) -> Iterator[Copy]:
    found = [
        replace(copy, path=entry)
        for kind in ("backup", "points")
        for entry in (folder / KINDS[kind].folder).glob("*")
        if (copy := named(kind, entry.name))
    ]
    return iter(newest_first(found))


def _has_its_rows(one: Found, target: Target, control: Control, scratch: Scratch) -> bool | None:
    """Whether most of a sample of its newest copy's rows are in the database. None if either cannot be read.

    It reads a raw copy, since nobody has looked at the database's holders yet.
    """
    then, live = scratch("moved-then.db"), scratch("moved-now.db")
    try:
        with suppress(MaintdError, SqliteError, StopIteration):
            open_copy(next(_newest(one.folder)), then, target.path, control)
            if not live.exists():
                raw.copy(target.path, live, control)
                with closing(open_scratch(live)) as connection:
                    value(connection, "PRAGMA journal_mode=DELETE")
            with closing(open_frozen(then)) as both, attached(both, live, "live"):
                counts = [_found_again(both, table.name) for table in Schema.read(both).tables]
            sampled = sum(count for _, count in counts)
            share = _SAME_SHARE_OF_FEW if sampled < _FEW_ROWS else _SAME_SHARE
            return sum(found for found, _ in counts) > share * sampled if sampled else None
    finally:
        raw.remove(then)
    control.check()
    return None


def _found_again(both: Connection, table: str) -> tuple[int, int]:
    """Of the table's last rows, how many the live database has too, and how many were tried."""
    shape, theirs = Shape.of(both, table), Shape.of(both, table, "live")
    order = f"ORDER BY {quote(shape.rowid)} DESC" if shape.rowid else ""
    names = list(dict.fromkeys([*shape.key, *shape.columns]))
    sample = f"SELECT {name_list(names)} FROM main.{quote(table)} {order} LIMIT {_SAMPLE_ROWS}"
    common = [name for name in names if name in (*theirs.columns, theirs.rowid)]
    if not (theirs.columns and common):
        return 0, len(rows(both, sample))
    same = " AND ".join(f"new.{name} IS old.{name}" for name in map(quote, common))
    found = f"EXISTS (SELECT 1 FROM live.{quote(table)} AS new WHERE {same})"
    count, tried = rows(both, f"SELECT total({found}), count(*) FROM ({sample}) AS old")[0]
    return int(count), int(tried)
