"""The rclone program, as one remote folder of files. Neither its address nor rclone's own words are ever shown."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

from maintd.config.secrets import mask
from maintd.control import Control
from maintd.errors import MaintdError

ALIAS = "maintdoffsite"
OPTIONS = ("--retries=1", "--low-level-retries=2", "--contimeout=20s", "--timeout=2m", "--ask-password=false")
POLL_S = 0.2
_NOT_FOUND = (3, 4)
_MAX_ERROR_BYTES = 1 << 20
_PAUSES_WHEN_BUSY_S = (0.5, 1, 2, 4, 8)
"""Some services answer 503 as a matter of routine. One that is out of reach is not waited for."""
_DEFAULTS = {"RCLONE_B2_HARD_DELETE": "true", "RCLONE_DRIVE_USE_TRASH": "false"}
"""Otherwise deleting there only hides a file, which frees nothing and erases nothing."""
# rclone quotes addresses and keys in its errors, so they are only ever matched.
_BUSY = r"(?i)(status ?code|error):? (503|429)\b|SlowDown|Service ?Unavailable|Too ?Many ?Requests"
_COLD = r"InvalidObjectState|GLACIER|in archive tier"
_DENIED = r"AccessDenied|Signature|InvalidAccessKey|unable to authenticate|Forbidden|Unauthorized|permission denied"
_REFUSED = f"{_COLD}|{_DENIED}"
_REASONS = {
    r"didn't find section|didn't find backend|couldn't find type": "rclone knows no such remote",
    _COLD: "a file is in cold storage, and must be thawed first",
    _DENIED: "access was refused",
    r"NoSuchBucket": "its bucket does not exist",
    r"connection refused|no such host|timeout|unreachable|no route|connection reset": "it cannot be reached",
    r"no space left|quota": "it is full",
    _BUSY: "it keeps answering that it is busy",
}
# Any flag can come from the environment. Those about the remote and the network are the user's to set. These are
# not: they change what rclone prints, which files it sees, or whether and how it writes them.
_MEDDLING = re.compile(
    r"RCLONE_("
    r"(PROGRESS|STATS|LOG|SYSLOG|DUMP|RC|METRICS|EXCLUDE|INCLUDE|FILTER|FILES|IGNORE|DELETE|SUFFIX|HASH)(_.*)?"
    r"|VERBOSE|QUIET|USE_JSON_LOG|COLOR|DRY_RUN|INTERACTIVE|ERROR_ON_NO_TRANSFER"
    r"|(MIN|MAX)_(AGE|SIZE|DEPTH|DELETE|DELETE_SIZE|TRANSFER|DURATION)|METADATA_(EXCLUDE|INCLUDE|FILTER)(_FROM)?"
    r"|IMMUTABLE|UPDATE|CHECKSUM|SIZE_ONLY|NO_CHECK_DEST|BACKUP_DIR|COMPARE_DEST|COPY_DEST|NAME_TRANSFORM"
    r"|HEAD|TAIL|OFFSET|COUNT|DISCARD|SEPARATOR|RECURSIVE|DIRS_ONLY|STAT|CSV|COMBINED|MATCH|DIFFER|ERROR|DEST_AFTER"
    r"|MISSING_ON_(SRC|DST)"
    r")"
)


class NotFoundError(MaintdError):
    """The remote answered, and has no such file or folder."""


class RefusedError(MaintdError):
    """It answered, and would not, as for a file in cold storage. That is no damage."""


class ChangedError(MaintdError):
    """What was read back is not what was sent."""


@dataclass(frozen=True)
class Entry:
    size_bytes: int
    modified_at: datetime


class Remote:
    """Folders and names are paths under its address, with slashes."""

    def __init__(self, address: str, control: Control) -> None:
        self.address = address
        self._control = control

    def __str__(self) -> str:
        return mask(self.address)

    @property
    def local_folder(self) -> Path | None:
        """Set if the address is a plain path, as of a second disk or a mounted share."""
        return Path(self.address) if self.address.startswith("/") else None

    @cached_property
    def _description(self) -> str:
        return str(json.loads(self._run("backend", "features", _at("")))["String"])

    @property
    def is_crypt(self) -> bool:
        return self._description.startswith("Encrypted drive")

    def keeps_versions(self) -> bool | None:
        """Whether it keeps the old bytes of a file that is replaced or deleted. None if it does not say."""
        if self.local_folder or self._description.startswith(("Local file system", "sftp://", "ftp")):
            return False
        if self._description.startswith(("B2 ", "Google drive", "Dropbox", "OneDrive", "One drive", "box ", "pcloud")):
            return True
        with suppress(MaintdError):
            if self._description.startswith("S3 "):
                return b"Unversioned" not in self._run("backend", "versioning", _at(""))
        self._control.check()
        return None

    def files(self, folder: str, only: Collection[str] | None = None) -> dict[str, Entry]:
        """All under a folder, which need not exist, or those of `only` that are there."""
        with suppress(NotFoundError), _choosing(only) as chosen:
            listing = self._run(
                "lsjson", "-R", "--files-only", "--use-server-modtime", "--no-mimetype", *chosen, _at(folder)
            )
            return {
                entry["Path"]: Entry(entry["Size"], datetime.fromisoformat(entry["ModTime"]))
                for entry in json.loads(listing)
            }
        return {}

    def folders(self, folder: str = "") -> list[str]:
        """The folders in one, which need not exist."""
        with suppress(NotFoundError):
            listing = self._run("lsjson", "--dirs-only", "--no-modtime", "--no-mimetype", _at(folder))
            return sorted(entry["Name"] for entry in json.loads(listing))
        return []

    def create(self) -> None:
        """Make its bucket or folder, if that is missing and the key may."""
        with suppress(MaintdError):
            self._run("mkdir", _at(""))
        self._control.check()

    def upload(self, source: Path, names: Collection[str], folder: str) -> None:
        """Send files from under `source`, where they may be links, read them back, and compare."""
        with _choosing(names) as chosen:
            words = (*chosen, "--copy-links", str(source.absolute()), _at(folder))
            # Many keys may write to a bucket and not create one, which rclone would try first.
            self._run("copy", "--ignore-times", "--s3-no-check-bucket", *words)
            self._control.step("reading back")
            self._run("check", "--download", "--one-way", *words)

    def download(self, folder: str, names: Collection[str], into: Path) -> None:
        """A file that the remote lacks is left out without a word, and so may be one that it refuses."""
        with suppress(NotFoundError), _choosing(names) as chosen:
            self._run("copy", "--ignore-times", "--transfers=16", *chosen, _at(folder), str(into.absolute()))

    def tail(self, place: str, size_bytes: int) -> bytes:
        """`size_bytes` must be no more than the file has."""
        data = self._run("cat", f"--tail={size_bytes}", _at(place))
        if len(data) != size_bytes:  # an older rclone prints nothing and succeeds where it is refused
            raise self.withheld(place)
        return data

    def withheld(self, place: str) -> RefusedError:
        return RefusedError(
            f"The off-site remote {self} lists {place}, and does not hand it over.",
            "Check that the key may read it, and that it is not in cold storage. Then try again.",
        )

    def delete(self, places: Collection[str]) -> None:
        """One that is gone already is no error."""
        with suppress(NotFoundError), _choosing(places) as chosen:
            self._run("delete", *chosen, _at(""))
        if self.files("", only=places):
            raise MaintdError(f"The off-site remote {self} keeps files that it was told to delete.")

    def remove_empty(self, folder: str) -> None:
        with suppress(MaintdError):
            self._run("rmdirs", _at(folder))
        self._control.check()

    def _run(self, *words: str) -> bytes:
        pauses_s = list(_PAUSES_WHEN_BUSY_S)
        while True:
            code, printed, said = self._call(words)
            if not code:
                return printed
            if not (pauses_s and re.search(_BUSY, said)):
                raise self._explain(words[0], code, said)
            self._control.sleep(pauses_s.pop(0))

    def _call(self, words: tuple[str, ...]) -> tuple[int, bytes, str]:
        program = shutil.which("rclone")
        if program is None:
            raise MaintdError("backup.offsite is set, but rclone is not installed.", "Install it, on maintd's PATH.")
        # The address may hold a key, and any user can read a command line.
        prefix = f"RCLONE_CONFIG_{ALIAS.upper()}"
        inherited = {name: said for name, said in os.environ.items() if not _MEDDLING.fullmatch(name)}
        environment = {**_DEFAULTS, **inherited, f"{prefix}_TYPE": "alias", f"{prefix}_REMOTE": self.address}
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(
                [program, *words, *OPTIONS],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
                umask=0o077,
            ) as process,
        ):
            try:
                printed = self._wait_for(process)
            except BaseException:
                process.kill()
                raise
            errors.seek(0)
            return process.returncode, printed, errors.read(_MAX_ERROR_BYTES).decode(errors="replace")

    def _wait_for(self, process: subprocess.Popen[bytes]) -> bytes:
        while True:
            self._control.check()
            with suppress(subprocess.TimeoutExpired):
                printed = process.communicate(timeout=POLL_S)[0]
                self._control.check()
                return printed

    def _explain(self, verb: str, code: int, said: str) -> MaintdError:
        known = (reason for pattern, reason in _REASONS.items() if re.search(pattern, said, re.IGNORECASE))
        reason = next(known, None)
        if verb == "check" and reason is None:
            return ChangedError(f"A file came back changed from the off-site remote {self}.")
        kind: type[MaintdError] = NotFoundError if code in _NOT_FOUND else MaintdError
        if re.search(_REFUSED, said, re.IGNORECASE):
            kind = RefusedError
        return kind(
            f"The off-site remote {self} failed: {reason or f'`rclone {verb}` ended with exit code {code}'}.",
            f"`rclone {verb}` on that remote shows the details. The local copies are not affected.",
        )


def _at(name: str) -> str:
    return f"{ALIAS}:{name}"


@contextmanager
def _choosing(names: Collection[str] | None) -> Iterator[tuple[str, ...]]:
    """The options that confine a command to these files."""
    if names is None:
        yield ()
        return
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"".join(os.fsencode(name) + b"\n" for name in names))
        file.flush()
        yield f"--files-from-raw={file.name}", "--no-traverse"
