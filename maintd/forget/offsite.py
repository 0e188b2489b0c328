"""What a remote has of one database, and putting a rewritten copy in the place of one there.

No other command looks so far: a copy that it overlooks does no harm.
"""

import socket
from dataclasses import dataclass
from itertools import islice

from maintd.base import files
from maintd.errors import MaintdError
from maintd.points import describe
from maintd.repository import container, identity, remotes
from maintd.repository.copy import KINDS, Copy, gathered
from maintd.repository.repository import Repository
from maintd.repository.sent import Sent, SentLog
from maintd.repository.stored import Stored
from maintd.repository.upgrade.remote import folder_of


@dataclass(frozen=True)
class Offsite:
    """One copy, in one folder of the remote."""

    copy: Copy
    is_ours: bool
    """We sent it, or have taken over the history that it belongs to."""
    may_be_ours: bool
    """It lies in a repository of this database on this machine, which a clone could share."""

    @property
    def folder(self) -> str:
        return self.copy.offsite[0].place.partition("/")[0]

    @property
    def name(self) -> str:
        return f"off-site {self.folder}/{self.copy.key}"


class Remote:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._mirror = repository.mirror
        self._identities = [*filter(None, [repository.identity]), *(one.identity for one in repository.earlier)]
        target = repository.target
        self._paths = {identity.path_text(target.path)}
        for one in self._identities:
            self._paths.update([one.path, *one.earlier_paths])
        self._followed = {key for one in self._identities for key in one.follows}
        self._sent: dict[str, Sent] = {}
        for folder in (*(one.folder for one in repository.earlier), repository.folder):
            self._sent |= SentLog.of(folder, self._mirror.remote.address).entries
        self._folders = {place.partition("/")[0] for place in self._sent} | {one.folder for one in self._identities}
        self._listed: set[str] = set()
        """The places of the files that are part of a copy."""

    def copies(self) -> list[Offsite]:
        """Ours, and those of any database of the same name or path, which may be a clone."""
        self._mirror.transfer.require_mounted()
        found = []
        for stored in remotes.survey(self._mirror.transfer, self._is_wanted):
            may_be_ours, is_followed = self._is_of_this_machine(stored), stored.key in self._followed
            if may_be_ours or is_followed:
                self._folders.add(folder_of(stored.key))
            for copy in gathered(stored.files, inherited=stored.key):
                self._listed.update(file.place for file in copy.offsite)
                was_sent = any(file.place in self._sent for file in copy.offsite)
                if was_sent or is_followed or may_be_ours or not self._is_another_database(stored):
                    found.append(Offsite(copy, was_sent or is_followed, may_be_ours))
        return found

    def _is_wanted(self, stored: Stored) -> bool:
        if stored.key in self._folders or stored.key in map(folder_of, self._followed):
            return True
        names = {self._repository.target.name, *(one.name for one in self._identities)}
        return stored.name in names or (stored.identity is not None and stored.identity.path in self._paths)

    def _is_of_this_machine(self, stored: Stored) -> bool:
        if any(stored.key == one.folder for one in self._identities):
            return True
        if (theirs := stored.identity) is None or theirs.host != socket.gethostname():
            return False
        installations = {"", *(one.installation for one in self._identities)}
        if not self._identities:
            installations.add(identity.installation(self._repository.target))
        return theirs.path in self._paths and theirs.installation in installations

    def _is_another_database(self, stored: Stored) -> bool:
        """One of this machine's, which has its own turn."""
        theirs = stored.identity
        is_here = theirs is not None and theirs.host == socket.gethostname()
        return bool(theirs and is_here and remotes.is_another_database(self._repository.target, theirs.path))

    def strays(self) -> list[str]:
        """After `copies`: the places of the files in our folders that are part of no copy, and no small record."""
        found = []
        for folder in sorted(self._folders):
            for path in self._mirror.remote.files(folder):
                is_record = "/" not in path and ".json" in path
                if not is_record and f"{folder}/{path}" not in self._listed:
                    found.append(f"{folder}/{path}")
        return found

    def has_already(self, there: Offsite, twin: Copy) -> bool:
        """Whether every file of it is that of its twin on this machine. It needs no secret key."""
        if there.copy.key != twin.key:
            return False
        if KINDS[twin.kind].parts:  # a file of a chain never changes
            return True
        plain_sha256, expected = files.sha256_of(twin.file), {}
        for file in there.copy.offsite:
            sent = self._sent.get(file.place)
            if file.encrypted and not (sent and sent.plain_sha256 == plain_sha256):
                return False
            expected[file] = sent.sha256 if sent and file.encrypted else plain_sha256
        downloaded = self._mirror.transfer.download(expected)
        return {file: files.sha256_of(path) for file, path in downloaded.items()} == expected

    def replace(self, there: Offsite, twin: Copy) -> None:
        """Under the mirror's lock. What it replaces goes only once the twin has been read back."""
        mirror, old = self._mirror, there.copy
        if any(file.encrypted for file in old.offsite) and not mirror.transfer.suffix:
            raise MaintdError("It is encrypted, and backup.encrypt_to is not set.", "Set it again.")
        own = self._repository.identity
        assert own
        folder = own.folder if any(file.place in mirror.log.entries for file in old.offsite) else there.folder
        if folder == own.folder and not any(sent.name == identity.FILE for sent in mirror.log.entries.values()):
            mirror.put_small(identity.FILE, (self._repository.folder / identity.FILE).read_bytes())
        sources = twin.files()
        mirror.put(sources, folder)
        new = {f"{folder}/{name}{mirror.transfer.suffix}" for name in sources}
        self._listed |= new
        mirror.delete([file.place for file in old.offsite if file.place not in new])
        if KINDS[old.kind].parts:
            mirror.remote.remove_empty(there.folder)


def maker_of(fetched: Copy) -> str:
    """The name of the machine that made it."""
    if fetched.kind != "points":
        return container.read_manifest(fetched.file).host
    return next((describe(base).host for base in islice(fetched.chain.points(), 1)), "")
