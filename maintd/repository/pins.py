"""Copies that `keep` must leave, here and off-site, and the deletions that call for none. Both are in the notes."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

from maintd.repository.copy import Copy
from maintd.repository.folder import Folder
from maintd.repository.notes import CopyNote, RowLoss


def deletions(repository: Folder) -> dict[str, CopyNote]:
    """The copies that wait for `accept`, by name, newest first."""
    pinned = [(key.rpartition("/")[2], note) for key, note in repository.notes().copies.items() if note.falls]
    return dict(sorted(pinned, key=lambda pair: pair[0], reverse=True))


def keep_for_falls(repository: Folder, copy: Copy, falls: list[RowLoss], seen_at: datetime) -> None:
    with repository.changing_notes() as noted:
        note = noted.on(copy.key)
        note.falls, note.seen_at = falls, note.seen_at or seen_at


def keep_for_incident(repository: Folder, wanted: Copy | None) -> None:
    """That one, and no other."""
    with repository.changing_notes() as noted:
        for note in noted.copies.values():
            note.incident = False
        if wanted:
            noted.on(wanted.key).incident = True


def release(repository: Folder) -> None:
    """The deletions were intended, or have been made good."""
    with repository.changing_notes() as noted:
        for note in noted.copies.values():
            note.falls, note.seen_at = [], None


def expected(repository: Folder, backup: Copy) -> dict[str, int]:
    """How many of its rows, by table, have gone on purpose since."""
    return repository.notes().of(backup.key).gone


def expect(repository: Folder, counts: Mapping[str, int] | None) -> None:
    """That many rows of the newest backup are about to go on purpose. None means any of them."""
    if (backup := repository.newest_backup()) and backup.manifest:
        with repository.changing_notes() as noted:
            note = noted.on(backup.key)
            note.gone = dict(Counter(note.gone) | Counter(backup.manifest.rows if counts is None else counts))


def expect_going_back(repository: Folder, to: datetime, rows: Mapping[str, int]) -> None:
    """A store of that moment, with those rows, is about to take the database's place.

    What a store lacks that is later than the newest backup, somebody else has deleted.
    """
    with suppress(OSError):  # a restore must not depend on writing to the backups' disk
        if (backup := repository.newest_backup()) and backup.manifest and to < backup.taken_at:
            expect(repository, Counter(backup.manifest.rows) - Counter(rows))
