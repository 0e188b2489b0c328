"""Which pages have been written since the last capture, going by the WAL. It takes no lock and holds nothing open."""

import os
from contextlib import suppress
from pathlib import Path

from maintd.points import walindex
from maintd.points.walindex import Position

_MAX_FRAMES = 100_000
"""Beyond this a sweep is about as quick, and needs no memory."""
_SALTS_AT = 16


class Trail:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._at: Position | None = None
        self.pages: set[int] | None = None
        """None once some write may have been missed."""

    def restart(self, at: Position | None) -> None:
        # A WAL that was never written has no salts, so it looks the same after a whole WAL has come and gone.
        self._at = at if at and any(at.salts) else None
        self.pages = set() if self._at else None

    def follow(self, to: Position | None) -> bool:
        """Note the frames up to `to`. False if they cannot all be seen, though a later look may still see them."""
        if self._at is None or self.pages is None or to is None:
            return False
        if to == self._at:
            return True
        pages = None
        with suppress(FileNotFoundError), walindex.opened_wal(self._database) as wal:
            pages = _pages_between(wal, self._at, to)
        if pages is None:
            return False
        self.pages |= pages
        self._at = to
        if len(self.pages) > _MAX_FRAMES:
            self.restart(None)
        return True


def _pages_between(wal: int, old: Position, new: Position) -> set[int] | None:
    same_round = old.salts == new.salts
    start = old.frames if same_round else 0
    if not (0 <= new.frames - start <= _MAX_FRAMES and (same_round or _is_next_round(old, new))):
        return None
    if not _last_frame_stands(wal, old):
        return None
    seen = list(walindex.frame_headers(wal, new, start + 1, new.frames))
    if len(seen) < new.frames - start or any(salts != new.salts for _, _, salts in seen):
        return None
    if not same_round:
        rest = _rest_of_round(wal, old)
        if rest is None or sum(size > 0 for _, size, _ in rest + seen) != (new.commits - old.commits) % 2**32:
            return None
        seen += rest
    # The WAL is overwritten from its start. So if these two still stand, all that we have just read stood too.
    if not _last_frame_stands(wal, old) or os.pread(wal, len(new.salts), _SALTS_AT) != new.salts:
        return None
    return {page for page, _, _ in seen}


def _last_frame_stands(wal: int, at: Position) -> bool:
    return not at.frames or walindex.seal_of(wal, at, at.frames) == (at.salts, at.checksum)


def _is_next_round(old: Position, new: Position) -> bool:
    return old.frames > 0 and (int.from_bytes(new.salts[:4]) - int.from_bytes(old.salts[:4])) % 2**32 == 1


def _rest_of_round(wal: int, old: Position) -> list[walindex.FrameHeader] | None:
    """The frames written after `old` and before the WAL started over.

    Where they run to the end of the file, `journal_size_limit` may have cut some off. That shows in the count of
    commits, unless SQLite has recovered the WAL since. It also shows in a last frame that is not whole.
    """
    rest: list[walindex.FrameHeader] = []
    for frame in walindex.frame_headers(wal, old, old.frames + 1, old.frames + _MAX_FRAMES):
        if frame[2] != old.salts:
            return rest
        rest.append(frame)
    return rest if os.fstat(wal).st_size == old.offset(old.frames + len(rest) + 1) else None
