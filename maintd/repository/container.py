"""The file format of all copies but points: a zstd frame of a plain SQLite file, then the manifest.

The manifest sits in a skippable frame, which zstd passes over. So one file is the whole copy, one rename
publishes it, and `zstd -d` alone yields a database. docs/internals/formats.md gives the bytes.
"""

import hashlib
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec
from msgspec import Struct

from maintd.base import files
from maintd.control import Control
from maintd.errors import BadCopyError, UsageError
from maintd.model import Counters, Definition, SearchSettings

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMAT = 1
SKIPPABLE_MAGIC = 0x184D2A5D
SIGNATURE = b"maintd\r\n"
TRAILER = struct.Struct("<32sI8s")
"""The manifest's SHA-256, its length and the signature."""
FRAME_HEADER = struct.Struct("<II")
MAX_MANIFEST_BYTES = 16_000_000
CHUNK_BYTES = 1 << 20
LEVEL = 3
WINDOW_LOG = 25
"""Conversations repeat themselves over long distances. 32 MB of history is cheap, and any `zstd -d` accepts it."""


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    kind: Literal["backup", "archive", "files", "content", "secrets"]
    serial: int
    """Orders the copies of one database, whatever the clock has done."""
    created_at: datetime
    database: str
    source: str
    host: str
    maintd_version: str
    plain_bytes: int = 0
    sha256: str = ""
    rows: dict[str, int] = {}
    schema: list[Definition] = []
    """All of the source's definitions, including those left out."""
    left_out: list[str] = []
    wal: bool = False
    cuts_at_nul: bool | None = None
    marks: Counters | None = None
    search_settings: SearchSettings = {}
    settings_file: str | None = None
    last_point: tuple[int, int] | None = None
    """The serial of the newest chain as it began, and the number of its last point. Orders it among the points."""
    stayed: dict[str, int] | None = None
    """As in the notes, which do not go off-site. Of an archive, its sessions that were not to be pruned."""
    needs: list[str] = []
    """Of a list of files: the packs that hold their contents."""
    inside: str = ""
    """Of a list of files: where in the application's folder the database's own folder lay."""


class _Versioned(Struct):
    format: int


def pack(plain: Path, destination: Path, manifest: Manifest, control: Control, like: Path) -> Manifest:
    """The destination appears only once it has been read back from the disk and found equal to `plain`."""
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {
        parameter.compression_level: LEVEL,
        parameter.checksum_flag: 1,
        parameter.window_log: WINDOW_LOG,
        parameter.enable_long_distance_matching: 1,
    }
    compressor, digest = zstd.ZstdCompressor(options=options), hashlib.sha256()
    size = plain.stat().st_size
    compressor.set_pledged_input_size(size)
    control.step("compressing", size)
    with files.publishing(destination, like) as partial:
        with plain.open("rb") as source, partial.open("wb") as file:
            while chunk := source.read(CHUNK_BYTES):
                files.need_space(destination.parent, CHUNK_BYTES, f"the {manifest.kind}")
                digest.update(chunk)
                files.write_gently(file, compressor.compress(chunk))
                control.advance(len(chunk))
            manifest = msgspec.structs.replace(manifest, plain_bytes=size, sha256=digest.hexdigest())
            file.write(compressor.flush() + manifest_frame(manifest))
            file.flush()
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        unpack(partial, None, control)
        control.step("publishing")
    return manifest


def manifest_frame(manifest: Manifest) -> bytes:
    text = msgspec.json.encode(manifest)
    body = text + TRAILER.pack(hashlib.sha256(text).digest(), len(text), SIGNATURE)
    return FRAME_HEADER.pack(SKIPPABLE_MAGIC, len(body)) + body


def read_manifest(path: Path) -> Manifest:
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END) - TRAILER.size
        file.seek(max(end, 0))
        digest, length, signature = TRAILER.unpack(file.read().rjust(TRAILER.size))
        if signature != SIGNATURE or length > end:
            raise _bad(path, "it has no manifest, so it is cut short or not a file of maintd's")
        if length > MAX_MANIFEST_BYTES:
            raise _bad(path, "its manifest is far larger than any real one")
        file.seek(end - length)
        text = file.read(length)
    if hashlib.sha256(text).digest() != digest:
        raise _bad(path, "its manifest fails its checksum")
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise UsageError(f"{path} has format {version}, from a newer maintd.", "Upgrade maintd to read it.")
        return msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _bad(path, "its manifest is malformed") from None


def unpack(path: Path, plain: Path | None, control: Control) -> Manifest:
    """Verify every byte against the manifest, writing the database to `plain` if one is given."""
    manifest = read_manifest(path)
    digest, size = hashlib.sha256(), 0
    control.step("verifying" if plain is None else "unpacking", manifest.plain_bytes)
    with ExitStack() as stack:
        if plain is not None:
            files.need_space(plain.parent, manifest.plain_bytes, f"unpacking {path.name}")
            plain.unlink(missing_ok=True)
        out = stack.enter_context(files.create(plain)) if plain else None
        for chunk in _decompressed(stack.enter_context(path.open("rb")), path):
            size += len(chunk)
            if size > manifest.plain_bytes:
                raise _bad(path, "it expands past the size in its manifest")
            digest.update(chunk)
            if out:
                out.write(chunk)
            control.advance(len(chunk))
    if digest.hexdigest() != manifest.sha256:
        raise _bad(path, "its contents fail their checksum")
    return manifest


def _decompressed(file: BinaryIO, path: Path) -> Iterator[bytes]:
    try:
        with zstd.ZstdFile(file) as stream:
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk
    except (zstd.ZstdError, EOFError):
        raise _bad(path, "it does not decompress") from None


def _bad(path: Path, reason: str) -> BadCopyError:
    return BadCopyError(
        f"{path} cannot be used: {reason}.", "Run `maintd backups verify` to see which copies are good."
    )
