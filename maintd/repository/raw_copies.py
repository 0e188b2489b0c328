"""Raw copies: a database as it was before a repair, restore or undo, and what those could not place.

Each is a folder. None is ever offered as a backup, or leaves the machine.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from maintd.base import clock, files
from maintd.errors import BusyError
from maintd.repository.folder import Folder
from maintd.sqlite import raw

Reason = Literal["damaged", "replaced", "orphaned", "rejected", "reverted", "files"]


@contextmanager
def adding(repository: Folder, reason: Reason) -> Iterator[tuple[Path, Path]]:
    """Yields a folder to fill, and the name that it gets if the block ends well. Under the run lock."""
    place = repository.prepare("raw")
    repository.clear_partials("raw")
    final = place / f"{reason}-{clock.stamp(clock.now())}-{repository.next_serial('raw')}"
    draft = files.make_folder(files.partial_of(final), like=repository.target.path)
    try:
        yield draft, final
        files.sync(draft)
        draft.rename(final)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    files.sync(place)
    repository.tidy("raw")


def keep(repository: Folder, reason: Reason, source: Path | None = None) -> Path:
    """Copy the database with its logs, or a raw copy of it, and return the copied file."""
    database = repository.target.path
    repository.control.step("keeping a raw copy")
    with adding(repository, reason) as (draft, final):
        if not raw.copy(source or database, draft / database.name, repository.control, durable=True):
            # An undo to it would bring back half a transaction.
            raise BusyError(f"{database} kept changing while it was copied.", "Nothing was changed. Try again.")
    return final / database.name


def keep_files(repository: Folder, reason: Reason, sources: list[Path]) -> Path:
    """Copy files that no process has open, and return their folder."""
    with adding(repository, reason) as (draft, final):
        for source in sources:
            files.copy(source, draft / source.name, like=repository.target.path)
    return final
