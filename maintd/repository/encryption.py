"""Files in the age format, streamed. Encrypting takes public keys only; a person brings the secret one to decrypt."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from maintd.base import files
from maintd.control import Control
from maintd.errors import BadCopyError, UsageError

_IDENTITY_VARIABLE = "MAINTD_IDENTITY"
_SECRET = "AGE-SECRET-KEY-1"
_MAX_IDENTITY_BYTES = 1 << 20
_HOW = (
    f"Give the file with its secret key: to `restore` as --identity FILE, or to any command as ${_IDENTITY_VARIABLE}."
)


class LockedError(UsageError):
    """No key at hand opens the copy. That is no damage, and so no reason to go on to an older one."""


def _pyrage() -> Any:
    """Loaded only by those who encrypt."""
    import pyrage  # type: ignore[import-untyped, unused-ignore]

    return pyrage


def read_identities(file: Path) -> tuple[str, ...]:
    """The secret keys in a file as `age-keygen` writes it. No message quotes one."""
    if _SECRET in str(file).upper():
        raise UsageError("The identity is a secret key itself.", "Put it in a file, and give that file's name.")
    try:
        with file.expanduser().open("rb") as opened:
            data = opened.read(_MAX_IDENTITY_BYTES)
    except OSError as error:
        raise UsageError(f"The identity file {file} cannot be read: {error.strerror}.") from None
    words = data.decode(json.detect_encoding(data), errors="replace").upper().split()
    keys = tuple(word for word in words if word.startswith(_SECRET))
    if not keys:
        raise UsageError(
            f"{file} holds no line that starts with {_SECRET}.",
            "Give the recovery sheet, or a file from `age-keygen`. If it has a passphrase, open it with `age -d`.",
        )
    pyrage = _pyrage()
    try:
        for key in keys:
            pyrage.x25519.Identity.from_str(key)
    except pyrage.IdentityError:
        raise UsageError(f"A secret key in {file} is cut short or mistyped.", "Copy it again.") from None
    return keys


def require_identities(given: tuple[str, ...], name: str) -> tuple[str, ...]:
    if given:
        return given
    if file := os.environ.get(_IDENTITY_VARIABLE):
        return read_identities(Path(file))
    raise LockedError(f"The off-site {name} is encrypted.", _HOW)


def new_secret_key() -> str:
    return str(_pyrage().x25519.Identity.generate())


def public_key(secret_key: str) -> str:
    return str(_pyrage().x25519.Identity.from_str(secret_key).to_public())


def encrypt(plain: Path, sealed: Path, public_keys: Sequence[str], control: Control) -> None:
    pyrage = _pyrage()
    try:
        recipients = [pyrage.x25519.Recipient.from_str(key) for key in public_keys]
    except pyrage.RecipientError:
        raise UsageError("A key in backup.encrypt_to is cut short or mistyped.", "Copy it again.") from None
    _stream(plain, sealed, control, lambda source, out: pyrage.encrypt_io(source, out, recipients))


def decrypt(sealed: Path, plain: Path, name: str, secret_keys: Sequence[str], control: Control) -> None:
    """Raises BadCopyError if a byte has changed, and then leaves no `plain`."""
    pyrage = _pyrage()
    identities = [pyrage.x25519.Identity.from_str(key) for key in secret_keys]

    def work(source: BinaryIO, out: "_Watched") -> None:
        try:
            pyrage.decrypt_io(source, out, identities)
        except (pyrage.DecryptError, OSError) as error:
            if "no matching keys" in str(error).lower():
                raise LockedError(f"The identity that was given does not open the off-site {name}.", _HOW) from None
            raise BadCopyError(f"The off-site {name} is damaged: it does not decrypt.") from None

    _stream(sealed, plain, control, work)


class _Watched:
    """pyrage turns a failed write into an error of its own, and drops it altogether if it is the last."""

    def __init__(self, file: BinaryIO, control: Control) -> None:
        self._file = file
        self._control = control
        self.failure: Exception | None = None

    def write(self, data: bytes) -> int:
        try:
            self._control.check()
            files.write_gently(self._file, data)
        except Exception as error:
            self.failure = error
            raise
        return len(data)

    def flush(self) -> None:
        """Closing does it, where a failure is seen."""


def _stream(source: Path, destination: Path, control: Control, work: Callable[[BinaryIO, _Watched], None]) -> None:
    files.need_space(destination.parent, files.size_of(source), f"a copy of {source.name}")
    destination.unlink(missing_ok=True)
    try:
        with source.open("rb") as opened, files.create(destination) as file:
            out = _Watched(file, control)
            try:
                work(opened, out)
            finally:
                if out.failure:
                    raise out.failure
    except BaseException:
        destination.unlink(missing_ok=True)
        raise
