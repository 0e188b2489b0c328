"""Proof that a WAL was left behind by another file."""

from pathlib import Path

from maintd.base import files
from maintd.control import Control
from maintd.sqlite import raw
from maintd.sqlite.pages import image, logs, master
from maintd.sqlite.pages.image import Image
from maintd.sqlite.pages.survey import FREE, Survey
from maintd.sqlite.pages.tree import Tree

SCHEMA_COOKIE = 40


def wal_is_foreign(path: Path) -> bool:
    """True only if no history of this file could have produced its WAL. Safe on a live file."""
    before = _headers(path)
    if not before[1]:
        return False
    with image.opened(path, Control()) as applied:
        # A live application may have checkpointed and begun a new WAL while we read.
        return is_foreign(applied, Control()) and _headers(path) == before


def _headers(path: Path) -> tuple[bytes, bytes]:
    try:
        with raw.sidecar(path, "-wal").open("rb") as wal:
            return raw.Header.of(path).data, wal.read(logs.WAL_HEADER_BYTES) if files.size_of(path) else b""
    except FileNotFoundError:
        return b"", b""


def is_foreign(applied: Image, control: Control) -> bool:
    """Nothing ties a WAL to its file, so the proof is a contradiction between the two.

    A few wrong bytes in the file's header could fake one, so the trees must bear it out.
    """
    bare = applied.bare()
    if not (applied.log.is_wal and bare.header) or applied.log.stranded:
        return False
    if bare.page_size != applied.page_size:
        return True
    return _contradicts(bare, applied, control) and _faults(bare, control) < _faults(applied, control)


def _contradicts(bare: Image, applied: Image, control: Control) -> bool:
    if bare.header and not bare.header.wal:
        # A file is marked as being in WAL mode before its first frame is written.
        return True
    if 1 not in applied.log.offsets:
        # Every change of size rewrites page 1.
        return applied.declared_pages != bare.declared_pages
    if applied.header and applied.field(SCHEMA_COOKIE) < bare.field(SCHEMA_COOKIE):
        # The file's page 1 is older than the WAL's last or is a copy of it, and the cookie only grows.
        return True
    if bare.truncated:
        return False
    # Each page by which the database has grown was written to the WAL, unless it was freed at once.
    survey = Survey(applied, control)
    grown = range(bare.page_count + 1, applied.page_count + 1)
    absent = [number for number in grown if number not in applied.log.offsets and not survey.owner(number)]
    if absent:
        survey.read_free_list()
    return any(survey.owner(number) != FREE for number in absent)


def _faults(source: Image, control: Control) -> int:
    survey = Survey(source, control)
    for root in dict.fromkeys(row.root_page for row in master.read(survey, search=False).rows):
        if root:
            survey.walk(Tree(root, is_table=None, skimmed=True))
    return sum(len(tree.holes) + tree.frayed for tree in survey.trees)
