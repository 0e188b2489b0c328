"""maintd's own files are private. The programs that it starts for the user make theirs as they would in a shell."""

import os

_UNCHANGED = -1
_inherited = _UNCHANGED


def restrict() -> None:
    global _inherited
    before = os.umask(0o077)
    if _inherited == _UNCHANGED:
        _inherited = before


def inherited() -> int:
    """For the `umask` argument of `subprocess.Popen`."""
    return _inherited
