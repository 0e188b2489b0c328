"""Starting quickly and staying small. Most of a short command's time, and of the daemon's memory, is imports."""

import gc
import importlib
import sys
from contextlib import suppress
from types import ModuleType

_OPTIONAL = ("rich", "ssl")
"""structlog and asyncio load these if they can, for coloured tracebacks and for TLS. maintd uses neither."""
_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES = -3, 131_072


def load(module: str) -> ModuleType:
    """Import one of the program's entry points."""
    hidden = [name for name in _OPTIONAL if name not in sys.modules]
    gc.disable()  # imports make many objects and no garbage
    try:
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
        try:
            importlib.import_module("structlog")
        finally:
            for name in hidden:
                del sys.modules[name]
        return importlib.import_module(module)
    finally:
        gc.enable()


def give_large_blocks_back() -> None:
    """For a process that stays. glibc starts keeping them once one has been freed, as a capture's buffers are."""
    import ctypes

    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
