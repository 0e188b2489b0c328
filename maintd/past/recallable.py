"""Which archived sessions the agent may recall: those that left the database by maintd's hand and by no other.

An archive also holds sessions that the prune spared, and any session can be brought back. A person may delete either
later, and nothing would tell us. So whenever an archived session is known to be in the database, that is noted in
`Notes.stayed`, and the archives made until then no longer count for it. If it is pruned again, the new archive does.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from hashlib import sha256
from pathlib import Path

from maintd import apps, state
from maintd.errors import BadCopyError
from maintd.repository import container
from maintd.repository.copy import Copy
from maintd.repository.repository import Repository
from maintd.rows.retention import Retention
from maintd.sqlite import raw
from maintd.sqlite.connection import Connection, open_frozen
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.schema import Schema


def mark_of(session: str) -> str:
    """What stands for a session in notes and manifests, which `forget` does not rewrite."""
    return sha256(session.encode(errors="replace")).hexdigest()[:16]


def sessions_in(connection: Connection) -> set[str]:
    sessions = apps.sessions_of(Schema.read(connection))
    return set(sessions.titles(connection)) if sessions else set()


def _newest_archive(repository: Repository) -> int:
    serials = [copy.serial for copy in repository.known("archive")]
    return max([repository.notes().serials.get("archive", 0), *serials])


def _note(repository: Repository, sessions: Collection[str], serial: int) -> None:
    if sessions and serial:
        with repository.changing_notes() as noted:
            noted.stayed |= dict.fromkeys(map(mark_of, sessions), serial)


def note_put_back(repository: Repository, sessions: Iterable[str]) -> None:
    """Call it before the first of their rows is written."""
    _note(repository, set(sessions), _newest_archive(repository))


def note_store(repository: Repository, present: set[str], since: datetime | None = None) -> None:
    """These are the sessions of a database that takes the place of ours. Archives since its time may hold some."""
    archived = set()
    for copy in _archives(repository, since) if present else ():
        try:
            with unpacked(repository, copy) as archive:
                archived |= sessions_in(archive)
        except BadCopyError:  # it may hold any of them, and be healed or fetched later
            archived = present
            break
    note_put_back(repository, present & archived)


def note_file(repository: Repository, plain: Path, since: datetime | None) -> None:
    """As `note_store`, for a file that nobody has open. `undo` may return to one that is damaged."""
    if _archives(repository, since):
        with catching_damage(), closing(open_frozen(plain)) as store:
            note_store(repository, sessions_in(store), since)


def _archives(repository: Repository, since: datetime | None) -> list[Copy]:
    return [copy for copy in repository.known("archive") if since is None or copy.taken_at >= since]


def take_from_remote(repository: Repository) -> None:
    """On a new machine: what the lost one had noted, as its last backup tells."""
    for backup in repository.copies("backup", offsite=True)[:1]:
        manifest = backup.manifest or container.read_manifest(repository.fetched(backup).file)
        with repository.changing_notes() as noted:
            noted.stayed = _latest([noted.stayed, manifest.stayed])


def _latest(sources: Iterable[dict[str, int] | None]) -> dict[str, int]:
    stayed: dict[str, int] = {}
    for source in filter(None, sources):
        stayed |= {mark: serial for mark, serial in source.items() if serial > stayed.get(mark, 0)}
    return stayed


@contextmanager
def unpacked(repository: Repository, archive: Copy) -> Iterator[Connection]:
    """Its checksum is checked, and no verdict is noted. Raises BadCopyError, also if only the remote has it."""
    if archive.path is None:
        raise BadCopyError(f"{archive.name} is not on this machine.")
    plain = repository.scratch("recalled.db")
    try:
        container.unpack(archive.path, plain, repository.control)
        with closing(open_frozen(plain)) as connection:
            yield connection
    except FileNotFoundError:
        raise BadCopyError(f"{archive.name} has just been removed.") from None
    finally:
        raw.remove(plain)


def only_preserved(repository: Repository, archive: Path, retention: Retention) -> dict[str, int]:
    """For the manifest of the archive that is about to be made: its sessions that are not to be pruned."""
    with closing(open_frozen(archive)) as connection:
        staying = sessions_in(connection).difference(retention.sessions())
    return dict.fromkeys(map(mark_of, sorted(staying)), _newest_archive(repository) + 1)


@contextmanager
def pruning(repository: Repository, retention: Retention) -> Iterator[None]:
    """Around the archiving and deleting. A kill leaves this prune's sessions out of recall, never a spared one in."""
    before, serial = repository.notes().stayed, _newest_archive(repository) + 1
    _note(repository, retention.sessions(), serial)
    try:
        yield
    finally:
        with repository.changing_notes() as noted:
            for mark in map(mark_of, retention.gone()):
                noted.stayed.pop(mark, None)
                if mark in before:
                    noted.stayed[mark] = min(before[mark], serial - 1)


class Recallable:
    """What is known at one moment. It only reads, and never opens the database."""

    def __init__(self, repository: Repository) -> None:
        noted = repository.notes()
        forgotten, copies = noted.forgotten, repository.local("backup", "archive")
        self._forgotten = set(forgotten).union(*forgotten.values())
        self._stayed = _latest([noted.stayed, *(copy.manifest.stayed for copy in copies if copy.manifest)])
        self._record = state.load(repository.target)
        self._prune = repository.target.prune

    def allows(self, archive: Copy, session: str, mark: str, source: str, last_active_s: float | None) -> bool:
        if session in self._forgotten or self._stayed.get(mark, 0) >= archive.serial:
            return False
        if archive.manifest and archive.manifest.stayed is not None:
            return True
        # An earlier release made it, and noted less. It cannot have pruned a session that was not old enough.
        made_s, window_s = archive.taken_at.timestamp(), self._prune.age_for(source)
        was_due = window_s is not None and (last_active_s or 0) < made_s - window_s
        was_put_back = self._record.restored_sessions.get(session, 0) > made_s
        return was_due and not was_put_back and session not in self._record.archived_sessions
