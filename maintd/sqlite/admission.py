"""Which managed files this process may write to just now. Only the gate admits anybody."""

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
    if not _admitted[path]:
        raise RuntimeError(f"A write went around the gate to {path}. Use maintd.gate.writing.")
