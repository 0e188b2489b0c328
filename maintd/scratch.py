"""A folder for one process's work files. /tmp is often small, or memory, so it never lies there.

Each has a lock beside it for as long as its process lives, so anybody can clear away those of the dead.
"""

import os
import shutil
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from maintd.base import files, workfiles
from maintd.config.settings import Target
from maintd.sqlite import holders, raw

_WORK_COPIES = 2
_LOCK = ".lock"


class Scratch:
    """Call it with a name for the path of a file that ends with `close`."""

    def __init__(self, target: Target, *, private: bool = False) -> None:
        """`private` is for a target that is itself a work file."""
        self._target = target
        self._private = private
        self._folder: Path | None = None
        self._open = ExitStack()

    def __call__(self, name: str) -> Path:
        if self._folder is None:
            self._folder = self._begin()
        return files.make_folder(self._folder, like=self._target.path) / name

    def _begin(self) -> Path:
        target = self._target
        place = _beside(target) if self._private else _roomiest(target)
        _clear(place)
        folder = place / uuid.uuid4().hex[:8]
        descriptor = None
        while descriptor is None:
            with suppress(FileNotFoundError):  # another process has just found the place empty, and removed it
                files.make_folder(place, like=target.path)
                descriptor = files.try_lock(_lock_of(folder), like=target.path)
        self._open.callback(_clear, place)
        self._open.callback(os.close, descriptor)
        if not self._private and holders.find(target.path):
            self._open.enter_context(workfiles.trickling(folder))
        return folder

    def close(self) -> None:
        self._folder = None
        self._open.close()


def clear_dead(target: Target, *, everywhere: bool = False) -> list[Path]:
    """Delete what killed processes left, and return the folders of the living. A probe must not wake other disks."""
    places = _places(target) if everywhere else [_beside(target), _in_state(target)]
    return [folder for place in places for folder in _clear(place)]


def _beside(target: Target) -> Path:
    return target.path.with_name(f".{target.path.name}.maintd-work")


def _in_state(target: Target) -> Path:
    return target.state_dir / "work"


def _places(target: Target) -> list[Path]:
    with_copies = (target.backup.dir or target.data_home) / f".{target.key}.maintd-work"
    return [_beside(target), with_copies, _in_state(target)]


def _roomiest(target: Target) -> Path:
    """Beside the database, unless that disk is short of room and the copies' or the state's has more."""
    *outer, in_state = _places(target)
    places = [*(place for place in outer if os.access(place.parent, os.W_OK)), in_state]
    wanted = _WORK_COPIES * raw.total_bytes(target.path) + files.RESERVE_BYTES
    disks = {files.nearest(place).stat().st_dev: place for place in reversed(places)}
    places = [place for place in places if place in disks.values()]
    return max(places, key=lambda place: min(files.free_bytes(place), wanted))


def _lock_of(folder: Path) -> Path:
    return folder.with_name(folder.name + _LOCK)


def _clear(place: Path) -> list[Path]:
    living = []
    with suppress(OSError):
        for name in {entry.name.removesuffix(_LOCK) for entry in place.iterdir()}:
            entry = place / name
            if (descriptor := files.try_lock(_lock_of(entry))) is None:
                living.append(entry)
                continue
            try:
                if entry.is_dir():
                    shutil.rmtree(entry, ignore_errors=True)
                else:
                    entry.unlink(missing_ok=True)
                _lock_of(entry).unlink()
            finally:
                os.close(descriptor)
        place.rmdir()
    return living
