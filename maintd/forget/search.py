"""Searching bytes, with no regard for what they mean."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from maintd.errors import BadCopyError
from maintd.forget.task import Task
from maintd.points import Chain
from maintd.repository.container import CHUNK_BYTES
from maintd.sqlite import raw

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def in_chunks(task: Task, chunks: Iterable[bytes], needles: Collection[bytes]) -> set[bytes]:
    """The needles that are there, also across the end of a chunk."""
    found: set[bytes] = set()
    overlap, tail = max(map(len, needles), default=0), b""
    for chunk in chunks if needles else ():
        task.visit.control.check()
        data = tail + chunk
        found.update([needle for needle in needles if needle not in found and needle in data])
        tail = data[-overlap:]
    return found


def in_chain(task: Task, chain: Chain, needles: Collection[bytes]) -> set[bytes]:
    bodies = (frame.body() for _, _, frame in chain.frames())
    return in_chunks(
        task, (b"".join(entry for edit in body.edits for entry in edit.entries) for body in bodies), needles
    )


def in_database(task: Task, path: Path, needles: Collection[bytes]) -> set[bytes]:
    """With its logs. It may be open."""
    found = in_chunks(task, raw.chunks(path), needles)
    return found.union(*(under(task, raw.sidecar(path, suffix), needles) for suffix in raw.LOGS))


def under(task: Task, path: Path, needles: Collection[bytes]) -> set[bytes]:
    """In a file, a chain or a folder, unpacked. None of it may be a database that this process has open."""
    if not path.is_dir():
        return in_chunks(task, _contents(path), needles) if path.is_file() else set()
    if chain := Chain.at(path):
        return in_chain(task, chain, needles)
    inside = [Path(entry.path) for entry in os.scandir(path) if not entry.is_symlink()]
    return set[bytes]().union(*(under(task, each, needles) for each in inside))


def _contents(file: Path) -> Iterator[bytes]:
    try:
        with suppress(FileNotFoundError), zstd.ZstdFile(file) if file.suffix == ".zst" else file.open("rb") as stream:
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk
    except (zstd.ZstdError, EOFError):
        raise BadCopyError(f"{file} does not decompress.") from None
