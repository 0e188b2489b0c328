"""Copies that `keep` must leave, here and off-site, and the deletions that call for none. Both are in the notes."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from maintd.base.clock import now
from maintd.points.log import last_in
from maintd.repository.copy import Copy
from maintd.repository.folder import Folder
from maintd.repository.notes import CopyNote, MissingHistory, Notes, RowLoss


def deletions(repository: Folder) -> dict[str, CopyNote]:
    """The copies that wait for `accept`, by name, newest first."""
    pinned = [(key.rpartition("/")[2], note) for key, note in repository.notes().copies.items() if note.falls]
    return dict(sorted(pinned, key=lambda pair: pair[0], reverse=True))


def keep_for_falls(repository: Folder, copy: Copy, falls: list[RowLoss], seen_at: datetime) -> None:
    with repository.changing_notes() as noted:
        note = noted.on(copy.key)
        others = [fall for fall in note.falls if all(fall.table != new.table for new in falls)]
        note.falls, note.seen_at = [*others, *falls], note.seen_at or seen_at


def keep_points_since(repository: Folder, moment: datetime) -> None:
    with repository.changing_notes() as noted:
        for chain in repository.local("points"):
            noted.on(chain.key).before_falls = True
            if chain.taken_at <= moment:
                break


def keep_for_missing_history(repository: Folder, reason: str, era: int | None = None) -> None:
    """Every backup so far, and the last points. With an `era`, only if no restore or accept has ended that since."""
    if repository.notes().missing:
        return
    chains = []
    for chain in repository.local("points"):
        chains.append(chain.serial)
        point, damage = last_in(chain.chain, None)
        if chain.good and point and not damage and not replace(chain, point=point).lacks_history:
            break
    with repository.changing_notes() as noted:
        if noted.missing is None and era in (None, noted.era):
            noted.missing = MissingHistory(reason, now(), _last_backup(repository, noted), chains)


def _last_backup(repository: Folder, noted: Notes) -> int:
    """The highest serial so far."""
    return max([noted.serials.get("backup", 0), *(backup.serial for backup in repository.local("backup"))])


def keep_for_incident(repository: Folder, wanted: Copy | None) -> None:
    """That one, and no other."""
    with repository.changing_notes() as noted:
        for note in noted.copies.values():
            note.incident = False
        if wanted:
            noted.on(wanted.key).incident = True


def release(repository: Folder) -> None:
    """The deletions were intended, or have been made good. The backups from before them are no standard any more."""
    with repository.changing_notes() as noted:
        if any(note.falls for note in noted.copies.values()):
            noted.compared_from = max(noted.compared_from or 0, _last_backup(repository, noted))
        for note in noted.copies.values():
            note.falls, note.seen_at, note.before_falls = [], None, False


def compared_from(repository: Folder) -> int:
    """At first the newest backup: earlier releases noted what was pruned on only one."""
    with repository.changing_notes() as noted:
        if noted.compared_from is None:
            newest = repository.newest_backup()
            noted.compared_from = newest.serial if newest else 0
        return noted.compared_from


def compare_from_next(repository: Folder) -> None:
    """Any of the rows of the backups so far may be gone on purpose."""
    with repository.changing_notes() as noted:
        noted.compared_from = _last_backup(repository, noted) + 1


def expect(repository: Folder, counts: Mapping[str, int]) -> None:
    """That many rows are about to go on purpose."""
    with repository.changing_notes() as noted:
        for backup in repository.local("backup"):
            note = noted.on(backup.key)
            note.gone = dict(Counter(note.gone) + Counter(counts))


def expect_going_back(repository: Folder, to: datetime, rows: Mapping[str, int]) -> None:
    """A store of that moment, with those rows, is about to take the database's place.

    What it lacks of an older backup, somebody else has deleted.
    """
    with suppress(OSError), repository.changing_notes() as noted:  # a restore must not depend on writing to that disk
        for backup in repository.local("backup"):
            if backup.manifest and to < backup.taken_at:
                note = noted.on(backup.key)
                note.gone = dict(Counter(note.gone) | (Counter(backup.manifest.rows) - Counter(rows)))
