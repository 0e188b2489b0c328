"""The rclone program, as one remote folder. Neither its address nor rclone's own words are ever shown."""

import hashlib
import json
import os
import re
import select
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from maintd.config.secrets import mask
from maintd.control import Control
from maintd.errors import MaintdError

ALIAS = "maintdoffsite"
OPTIONS = ("--retries=1", "--low-level-retries=2", "--contimeout=20s", "--timeout=2m", "--ask-password=false")
NOT_FOUND = (3, 4)
POLL_S = 0.2
CHUNK_BYTES = 1 << 20
# rclone quotes addresses and keys in its errors, so they are only ever matched.
REASONS = {
    r"didn't find section|didn't find backend|couldn't find type": "rclone knows no such remote",
    r"AccessDenied|Signature|InvalidAccessKey|unable to authenticate|Forbidden|Unauthorized|permission denied": (
        "access was refused"
    ),
    r"connection refused|no such host|timeout|unreachable|no route|connection reset": "it cannot be reached",
    r"no space left|quota": "it is full",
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


class Remote:
    def __init__(self, address: str, control: Control) -> None:
        self._address = address
        self._control = control

    def __str__(self) -> str:
        return mask(self._address)

    def sizes(self, folder: str) -> dict[str, int]:
        """The files in a folder, which need not exist."""
        try:
            listing = b"".join(self._run("lsjson", "--files-only", "--no-modtime", "--no-mimetype", _at(folder)))
        except NotFoundError:
            return {}
        return {entry["Name"]: entry["Size"] for entry in json.loads(listing)}

    def folders(self, folder: str = "") -> list[str]:
        """The folders in one, which need not exist."""
        try:
            listing = b"".join(self._run("lsjson", "--dirs-only", "--no-modtime", "--no-mimetype", _at(folder)))
        except NotFoundError:
            return []
        return sorted(entry["Name"] for entry in json.loads(listing))

    def read(self, name: str) -> Iterator[bytes]:
        return self._run("cat", _at(name))

    def tail(self, name: str, size_bytes: int) -> bytes:
        return b"".join(self._run("cat", f"--tail={size_bytes}", _at(name)))

    def sha256(self, name: str) -> str:
        """Of what a download gives, whatever the remote claims."""
        digest = hashlib.sha256()
        for chunk in self.read(name):
            digest.update(chunk)
            self._control.advance(len(chunk))
        return digest.hexdigest()

    def write(self, file: Path, name: str) -> None:
        b"".join(self._run("copyto", "--ignore-times", str(file.absolute()), _at(name)))

    def delete(self, name: str) -> None:
        b"".join(self._run("deletefile", _at(name)))

    def _run(self, *words: str) -> Iterator[bytes]:
        program = shutil.which("rclone")
        if program is None:
            raise MaintdError("backup.offsite is set, but rclone is not installed.", "Install it, on maintd's PATH.")
        # The address may hold a key, and any user can read a command line.
        prefix = f"RCLONE_CONFIG_{ALIAS.upper()}"
        inherited = {name: said for name, said in os.environ.items() if not _MEDDLING.fullmatch(name)}
        environment = {**inherited, f"{prefix}_TYPE": "alias", f"{prefix}_REMOTE": self._address}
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
            assert process.stdout
            try:
                while True:
                    self._control.check()
                    if select.select([process.stdout], [], [], POLL_S)[0]:
                        if not (chunk := os.read(process.stdout.fileno(), CHUNK_BYTES)):
                            break
                        yield chunk
            except BaseException:
                process.kill()
                raise
            if code := process.wait():
                self._control.check()
                errors.seek(0)
                raise self._explain(words[0], code, errors.read(CHUNK_BYTES).decode(errors="replace"))

    def _explain(self, verb: str, code: int, said: str) -> MaintdError:
        known = (reason for pattern, reason in REASONS.items() if re.search(pattern, said, re.IGNORECASE))
        kind = NotFoundError if code in NOT_FOUND else MaintdError
        return kind(
            f"The off-site remote {self} failed: {next(known, f'`rclone {verb}` ended with exit code {code}')}.",
            "`rclone lsd` on that remote shows the details. The local copies are not affected.",
        )


def _at(name: str) -> str:
    return f"{ALIAS}:{name}"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
