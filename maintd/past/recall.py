"""The conversations that maintd pruned from one store, held in memory for quick searches.

Nothing is stored. Each question first looks at which archives there are and at what may be shown of them, so a
`forget` or a restore counts at once. The database itself is never opened.
"""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import msgspec

from maintd import apps
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BadCopyError
from maintd.past.recallable import Recallable, mark_of, unpacked
from maintd.repository.copy import Copy
from maintd.repository.repository import Repository
from maintd.rows.contents import Transcript
from maintd.rows.matching import Fit, Query, rough
from maintd.sqlite.schema import Schema

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_UNPACKED_BYTES = 120_000_000
"""Of text to scan. Older archives' text stays compressed, and takes longer to search."""
_WEIGHED = 100
"""Conversations that are ranked. If more match, those with the words as typed go first, and then the newest."""
_CONTEXT_CHARACTERS = 120
_ONLY_LETTERS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256))
_decode = msgspec.msgpack.Decoder(Transcript).decode


@dataclass(frozen=True, slots=True)
class _Held:
    """One conversation."""

    id: str
    mark: str
    source: str
    last_active_s: float | None
    letters: bytes
    """All its text for a first look: `rough`, in UTF-8, with a space for all else in ASCII."""
    letters_are_packed: bool
    packed: bytes

    def first_look(self) -> bytes:
        return zstd.decompress(self.letters) if self.letters_are_packed else self.letters

    def transcript(self) -> Transcript:
        return _decode(zstd.decompress(self.packed))


class Result(NamedTuple):
    transcript: Transcript
    excerpt: str
    message: int | None
    """The place of the one that fits best. None if that is the title or the id."""


class Recall:
    """Any thread may ask."""

    def __init__(self, target: Target, control: Control) -> None:
        self.unavailable = 0
        """How many archives the last answer lacks, as they are damaged or only off-site."""
        self._target = target
        self._control = control
        self._lock = threading.Lock()
        self._archives: dict[tuple[str, str], list[_Held]] = {}
        """By name and checksum, which changes when `forget` rewrites one."""

    def search(self, query: Query, limit: int) -> tuple[list[Result], bool]:
        """The best, and whether more match. The words may stand in different messages of a conversation."""
        fits = list(islice(_fits(query, list(self.current().values())), _WEIGHED))
        fits.sort(key=lambda found: (found[1].score, found[0].last_active_s or 0), reverse=True)
        results = []
        for held, fit in fits[:limit]:
            transcript = held.transcript()
            results.append(Result(transcript, fit.excerpt, fit.place if fit.place < len(transcript.messages) else None))
        return results, len(fits) > limit

    def read(self, id: str) -> Transcript | None:
        held = self.current().get(id)
        return held.transcript() if held else None

    def current(self) -> dict[str, _Held]:
        """What may be shown now, by id, the newest archive's first."""
        with self._lock, closing(Repository(self._target, self._control)) as repository:
            repository.require_disk()
            listed = repository.known("archive")
            good = {(copy.name, copy.manifest.sha256): copy for copy in listed if copy.manifest and copy.good}
            self._archives = {key: held for key, held in self._archives.items() if key in good}
            for key, copy in good.items():
                if key not in self._archives and (loaded := self._load(repository, copy)) is not None:
                    self._archives[key] = loaded
            self.unavailable = len(listed) - len(self._archives)
            recallable = Recallable(repository)
            seen: set[str] = set()
            shown = {}
            for key, copy in good.items():
                for held in self._archives.get(key, ()):
                    is_newest = held.id not in seen
                    seen.add(held.id)
                    if is_newest and recallable.allows(copy, held.id, held.mark, held.source, held.last_active_s):
                        shown[held.id] = held
            return shown

    def _load(self, repository: Repository, copy: Copy) -> list[_Held] | None:
        """Newest first. None if it cannot be read."""
        room = _UNPACKED_BYTES - sum(len(held.letters) for archive in self._archives.values() for held in archive)
        compressor, loaded = zstd.ZstdCompressor(level=1), []
        with suppress(BadCopyError), unpacked(repository, copy) as archive:
            for transcript in apps.detect(Schema.read(archive)).contents.transcripts(archive):
                self._control.check()
                letters = b" %b " % b" ".join(map(_letters, _texts(transcript)))
                room -= len(letters)
                if room < 0:
                    letters = compressor.compress(letters, compressor.FLUSH_FRAME)
                packed = compressor.compress(msgspec.msgpack.encode(transcript), compressor.FLUSH_FRAME)
                about = (transcript.id, mark_of(transcript.id), transcript.source, transcript.last_active_s)
                loaded.append(_Held(*about, letters, room < 0, packed))
            return sorted(loaded, key=lambda held: held.last_active_s or 0, reverse=True)
        return None


def _texts(transcript: Transcript) -> list[str]:
    return [*(message.text for message in transcript.messages), transcript.title, transcript.id]


def _letters(text: str) -> bytes:
    return rough(text).encode(errors="replace").translate(_ONLY_LETTERS)


def _fits(query: Query, conversations: list[_Held]) -> Iterator[tuple[_Held, Fit]]:
    candidates = _candidates(query, conversations)
    if len(candidates) > _WEIGHED:
        as_typed = b" %b " % b" ".join(b" ".join(_letters(term.text).split()) for term in query.terms)
        likely = {held.id: held for held in islice((c for c in candidates if as_typed in c.first_look()), _WEIGHED)}
        candidates = [*likely.values(), *(held for held in candidates if held.id not in likely)]
    for held in candidates:
        if fit := query.fit(_texts(held.transcript()), _CONTEXT_CHARACTERS):
            yield held, fit


def _candidates(query: Query, conversations: list[_Held]) -> list[_Held]:
    """Those that pass a first look. It lets through every one that fits."""
    needles = sorted({letters.encode() for term in query.terms for letters in term.letters}, key=len, reverse=True)
    in_order = [  # of a line break that JSON has escaped, its letter is left
        re.compile(b" (?:[nrt]? )*[nrt]?".join(letters.encode() for letters in term.letters))
        for term in query.terms
        if len(term.letters) > 1 and term.text.isascii() and "\\" not in term.text
    ]
    passed = []
    for held in conversations:
        letters = held.first_look()
        if all(needle in letters for needle in needles) and all(phrase.search(letters) for phrase in in_order):
            passed.append(held)
    return passed
