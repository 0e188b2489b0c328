"""Expected failures. Each carries its cause, the next step and the exit code."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    ATTENTION = 3
    BUSY = 75


def worst_exit(codes: list[Exit]) -> Exit:
    """The one code that speaks for several results: attention outranks everything, busy nothing."""
    return next((code for code in (Exit.ATTENTION, Exit.USAGE, Exit.FAILED, Exit.BUSY) if code in codes), Exit.OK)


class MaintdError(Exception):
    """Its text reaches logs and alerts, so it never holds a row's content or a credential."""

    exit_code = Exit.FAILED

    def __init__(self, cause: str, next_step: str = "") -> None:
        super().__init__(f"{cause} {next_step}".strip())
        self.cause = cause
        self.next_step = next_step


class UsageError(MaintdError):
    """The command line, the configuration or a path is wrong."""

    exit_code = Exit.USAGE


class NotHeldError(UsageError):
    """No copy of this database holds what was asked for. That of another may."""


class AttentionError(MaintdError):
    """The database is damaged, history went missing, or a holder is unsafe."""

    exit_code = Exit.ATTENTION


class BusyError(MaintdError):
    """Somebody else has a lock that we need."""

    exit_code = Exit.BUSY


class StoppedError(BusyError):
    """A signal asked us to stop, and we did so between two slices."""

    def __init__(self) -> None:
        super().__init__("Stopped on request.", "The next run finishes the work.")


class DeferredError(MaintdError):
    """The work would disturb the application, or is not ours to do now. That is no failure."""

    exit_code = Exit.OK


class NoSpaceError(MaintdError):
    """The next step needs more disk than is free."""


class BadCopyError(MaintdError):
    """A backup or archive cannot be read, or is not what its manifest says."""
