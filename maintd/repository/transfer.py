"""Files to and from a remote, with the encryption. The one way out, so nothing leaves readable that should not."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from maintd.base import files
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BadCopyError, MaintdError
from maintd.repository import encryption, identity
from maintd.repository.copy import ENCRYPTED, KINDS, RemoteFile, owner_of
from maintd.repository.encryption import LockedError
from maintd.repository.folder import keys_digest
from maintd.repository.rclone import Remote
from maintd.repository.sent import Sent
from maintd.scratch import Scratch


class Transfer:
    def __init__(self, target: Target, control: Control, scratch: Scratch) -> None:
        assert target.backup.offsite
        self.remote = Remote(target.backup.offsite, control)
        self.opened: set[str] = set()
        """The remote's folders in which the secret key at hand has opened a file."""
        self._target = target
        self._control = control
        self.scratch = scratch

    @property
    def suffix(self) -> str:
        """Of what is sent under these settings."""
        return ENCRYPTED if self._target.backup.encrypt_to else ""

    @property
    def encrypts(self) -> bool:
        return bool(self._target.backup.encrypt_to) or (not self.remote.local_folder and self.remote.is_crypt)

    def require_mounted(self) -> None:
        if folder := self.remote.local_folder:
            identity.require_disk(self._target, folder)

    def require_allowed(self) -> None:
        backup, remote = self._target.backup, self.remote
        self.require_mounted()
        if not (backup.encrypt_to or backup.unencrypted or remote.local_folder or remote.is_crypt):
            raise MaintdError(
                f"Nothing is sent to {remote}: whoever runs that remote could read it all.",
                "Run `maintd config offsite REMOTE` to encrypt the copies, or set backup.unencrypted = true.",
            )

    def send(self, sources: Mapping[str, Path], folder: str) -> list[Sent]:
        """`sources` are by their path in a repository. Each has been read back when this returns."""
        self.require_allowed()
        if any((owner := owner_of(name)) and KINDS[owner[0]].secret for name in sources) and not self.encrypts:
            raise MaintdError(
                f"The application's keys are not sent to {self.remote} unencrypted.",
                "Run `maintd config offsite REMOTE` to encrypt the copies.",
            )
        staging, keys = self._emptied("sending"), self._target.backup.encrypt_to
        sent = []
        try:
            for name, source in sources.items():
                modified_ns, plain_sha256 = source.stat().st_mtime_ns, files.sha256_of(source)
                staged = staging / (name + self.suffix)
                files.make_folder(staged.parent)
                if keys:
                    encryption.encrypt(source, staged, keys, self._control)
                else:
                    staged.symlink_to(source.absolute())
                sha256 = files.sha256_of(staged) if keys else plain_sha256
                facts = (files.size_of(staged), sha256, plain_sha256, modified_ns, keys_digest(self._target))
                sent.append(Sent(f"{folder}/{name}{self.suffix}", name, "there", *facts))
            self._control.step("sending off-site")
            self.remote.upload(staging, [name + self.suffix for name in sources], folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        if local := self.remote.local_folder:
            identity.note_disk(self._target, local)
        return sent

    def download(self, wanted: Iterable[RemoteFile]) -> dict[RemoteFile, Path]:
        """As they lie there, until the next download. One that the remote has lost is left out."""
        wanted, into = list(wanted), self._emptied("downloads")
        files.need_space(into, sum(file.size_bytes for file in wanted), "fetching a copy")
        self._control.step("fetching")
        self.remote.download("", [file.place for file in wanted], into)
        missing = [file.place for file in wanted if not (into / file.place).is_file()]
        # A file that is refused looks like one that is gone, but its folder still lists it.
        for folder in {place.rpartition("/")[0] for place in missing}:
            if withheld := {f"{folder}/{name}" for name in self.remote.files(folder)}.intersection(missing):
                raise self.remote.withheld(min(withheld))
        return {file: into / file.place for file in wanted if file.place not in missing}

    def fetch(self, wanted: Iterable[RemoteFile], into: Path, digests: Mapping[str, str] | None = None) -> None:
        """Download and decrypt each to its name under `into`. A damaged one comes empty, for its reader to report.

        `digests` has, by place, the SHA-256 of what is known to have been sent.
        """
        wanted = list(wanted)
        if sealed := next((file for file in wanted if file.encrypted), None):
            encryption.require_identities(self._target.access.secret_keys, sealed.name)
        for file, downloaded in self.download(wanted).items():
            plain = files.make_folder((into / file.name).parent) / Path(file.name).name
            if not file.encrypted:
                downloaded.replace(plain)
                continue
            with suppress(BadCopyError):
                self.decrypt(file, downloaded, plain, (digests or {}).get(file.place))
            plain.touch(0o600)
            downloaded.unlink()

    def decrypt(self, file: RemoteFile, downloaded: Path, plain: Path, sha256: str | None = None) -> None:
        folder = file.place.partition("/")[0]
        secret_keys = encryption.require_identities(self._target.access.secret_keys, file.name)
        try:
            encryption.decrypt(downloaded, plain, file.name, secret_keys, self._control)
        except LockedError:
            # One changed byte in its header looks like a wrong key.
            if files.sha256_of(downloaded) != sha256 if sha256 else folder in self.opened:
                raise BadCopyError(f"The off-site {file.name} is damaged, or was sent under an earlier key.") from None
            raise
        self.opened.add(folder)

    def read_small(self, folders: Iterable[str], name: str) -> dict[str, bytes | LockedError]:
        """One small file from each of some repositories, plain or encrypted. One that is damaged is left out."""
        places = [f"{folder}/{name}{suffix}" for folder in folders for suffix in ("", ENCRYPTED)]
        into, plain = self._emptied("downloads"), self.scratch("small")
        found: dict[str, bytes | LockedError] = {}
        if places:
            self.remote.download("", places, into)
        for place in places:
            file, folder = RemoteFile(name, place, 0), place.partition("/")[0]
            try:
                if file.encrypted and (into / place).exists():
                    self.decrypt(file, into / place, plain)
                found[folder] = (plain if file.encrypted else into / place).read_bytes()
            except LockedError as error:
                found.setdefault(folder, error)
            except (BadCopyError, FileNotFoundError):
                continue
            finally:
                plain.unlink(missing_ok=True)
        return found

    def _emptied(self, name: str) -> Path:
        shutil.rmtree(folder := self.scratch(name), ignore_errors=True)
        return files.make_folder(folder)
