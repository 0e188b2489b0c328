"""What an SQLite error means. Only the kinds listed in `SIGNS_OF_DAMAGE` ever count as damage."""

import re
from enum import Enum, auto
from pathlib import Path

import apsw

from maintd.errors import AttentionError, BusyError, MaintdError, NoSpaceError, StoppedError

SqliteError = apsw.Error
REFUSALS = (SqliteError, UnicodeDecodeError)
"""What a statement on damaged data can raise: SQLite's complaint may quote bytes that are not text."""
RAISED_BY_TRIGGER = apsw.SQLITE_CONSTRAINT_TRIGGER


class Fault(Enum):
    DAMAGE = auto()
    BUSY = auto()
    FULL = auto()
    FORBIDDEN = auto()  # read-only too
    IO = auto()
    UNSUPPORTED = auto()  # the application loads something that we lack
    INTERRUPTED = auto()
    CONSTRAINT = auto()
    STATEMENT = auto()  # SQLite's catch-all, such as a missing table
    OTHER = auto()  # out of memory, misuse, and whatever else is not listed


SIGNS_OF_DAMAGE = (Fault.DAMAGE, Fault.STATEMENT, Fault.CONSTRAINT)
"""What a statement that works on a sound database meets in a damaged one."""
PASSING = (Fault.BUSY, Fault.FULL, Fault.FORBIDDEN, Fault.IO, Fault.INTERRUPTED)

_BY_TYPE: dict[type[BaseException], Fault] = {
    apsw.CorruptError: Fault.DAMAGE,
    apsw.NotADBError: Fault.DAMAGE,
    apsw.BusyError: Fault.BUSY,
    apsw.LockedError: Fault.BUSY,
    apsw.ProtocolError: Fault.BUSY,
    apsw.SchemaChangeError: Fault.BUSY,
    apsw.FullError: Fault.FULL,
    apsw.ReadOnlyError: Fault.FORBIDDEN,
    apsw.PermissionsError: Fault.FORBIDDEN,
    apsw.CantOpenError: Fault.FORBIDDEN,
    apsw.IOError: Fault.IO,
    apsw.InterruptError: Fault.INTERRUPTED,
    apsw.ConstraintError: Fault.CONSTRAINT,
    apsw.MismatchError: Fault.CONSTRAINT,
    apsw.SQLError: Fault.STATEMENT,
    UnicodeDecodeError: Fault.STATEMENT,
}
_UNSUPPORTED = re.compile(
    r"no such (tokenizer|module|function|collation)|unknown (function|tokenizer)"
    r"|no query solution"  # of a WITHOUT ROWID table whose key has a collation that we lack
)


def classify(error: BaseException) -> Fault:
    if _UNSUPPORTED.search(str(error)):
        return Fault.UNSUPPORTED
    if getattr(error, "extendedresult", None) == apsw.SQLITE_IOERR_DATA:  # a page fails its checksum
        return Fault.DAMAGE
    return _BY_TYPE.get(type(error), Fault.OTHER)


class Catching:
    """A block that swallows only these kinds of error. Afterwards it is true if it did, and prints as that error."""

    def __init__(self, *kinds: Fault) -> None:
        self._kinds = kinds
        self.error: BaseException | None = None
        self.fault: Fault | None = None

    def __enter__(self) -> "Catching":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, REFUSALS) and classify(error) in self._kinds:
            self.error, self.fault = error.with_traceback(None), classify(error)
        return bool(self)

    def __bool__(self) -> bool:
        return self.error is not None

    def __str__(self) -> str:
        return describe(self.error) if self.error else ""


def catching_damage() -> Catching:
    return Catching(*SIGNS_OF_DAMAGE)


def describe(error: BaseException) -> str:
    """SQLite's message without what it quotes, which on a damaged page can be a row's text."""
    text = re.sub(r"^\w+Error: ", "", str(error))
    text = re.sub(r"(?s)(malformed database schema) \(.*", r"\1", text)
    return re.split(r"""\s*(?:- )?(?:near |unrecognized token: )["']""", text)[0].rstrip(": ")[:160] or "syntax error"


def explain(error: apsw.Error | OSError | MaintdError, path: Path) -> MaintdError:
    if isinstance(error, MaintdError):
        return error
    if isinstance(error, OSError):
        return MaintdError(f"{error.filename or path}: {error.strerror}.", "Run `maintd doctor`.")
    said = describe(error)
    match classify(error):
        case Fault.DAMAGE:
            return AttentionError(f"{path} is damaged: {said}.", "Run `maintd repair`.")
        case Fault.BUSY:
            return BusyError(f"{path} is busy: another process kept it locked.", "Try again later.")
        case Fault.FULL:
            return NoSpaceError(f"The disk filled up while working on {path}.", "Free some space and try again.")
        case Fault.FORBIDDEN:
            return MaintdError(
                f"No access to {path}: {said}.",
                "Run maintd as the database's owner, and check that the file and its folder are writable.",
            )
        case Fault.IO:
            return MaintdError(f"The system reported an I/O error while working on {path}.", "Run `maintd doctor`.")
        case Fault.INTERRUPTED:
            return StoppedError()
        case Fault.UNSUPPORTED:
            return MaintdError(f"{path} needs an extension that only its application loads: {said}.")
        case _:
            return MaintdError(f"SQLite refused a statement on {path}: {said}.", "Run `maintd check`.")
