"""Which managed files this process may write to just now. Only the gate admits anybody."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_admitted: Counter[Path] = Counter()


@contextmanager
def admitted(path: Path) -> Iterator[None]:
    _admitted[path] += 1
    try:
        yield
    finally:
        _admitted[path] -= 1


def check(path: Path) -> None:
    """Only a warning, since released programs may call the functions that write. Our tests make it an error."""
    if not _admitted[path]:
        warnings.warn(f"A write went around the gate to {path}. Use maintd.gate.writing.", RuntimeWarning, stacklevel=3)
