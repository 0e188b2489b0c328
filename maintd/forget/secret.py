"""One secret to erase, such as a pasted key. It gives way to a marker of the same length, so no value changes size."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from urllib.parse import quote as url_quoted

from maintd import gate
from maintd.base import files
from maintd.errors import MaintdError, UsageError
from maintd.forget import records, replacing, search, statistics
from maintd.forget.replacing import Needles, Replacement
from maintd.forget.task import EARLIER, FrameFilter, Reading, Task
from maintd.points import Facts
from maintd.points.facts import MASTER
from maintd.points.frames import ROWID, Body, Edit
from maintd.repository.notes import Notes, Texts
from maintd.rows.contents import Scan
from maintd.sqlite import fts, sqltext
from maintd.sqlite.connection import Connection, quote, rows, value
from maintd.sqlite.schema import Schema, Shape
from maintd.visit import Visit

MAX_BYTES = 65_536
_SHORTEST = 8
_SHORTEST_OF_LETTERS = 16
"""Anything shorter that has only letters may be a word."""
_SHORTEST_IN_MANY_ROWS = 20
_MANY_ROWS = 100
_WHOLE_SECRET = "Give the whole secret. Nothing has been changed."
_FIRST_TEXT_SERIAL = 12
_SHOWN_MARKER = 13


def checked(given: bytes) -> str:
    """What was typed or piped, as the secret that it means."""
    if len(given) > MAX_BYTES:
        raise UsageError(f"That text has more than {MAX_BYTES:,} bytes.", "Give one secret, or use --session.")
    try:
        text = given.decode("utf-8-sig").strip().replace("\r\n", "\n")
    except UnicodeError:
        raise UsageError("That text is not UTF-8.", "Save it as UTF-8. Nothing has been changed.") from None
    if not text:
        raise UsageError("No text was given.", "Pipe the secret in, or run this in a terminal, which asks for it.")
    is_a_word = text.replace(" ", "").isalpha() and text[1:] == text[1:].lower() and len(text) < _SHORTEST_OF_LETTERS
    if len(text) < _SHORTEST or is_a_word or len(set(text)) < 3:
        raise UsageError("That text is so short or plain that it would hit ordinary rows.", _WHOLE_SECRET)
    return text


class Secret:
    def __init__(self, text: str, noted: Texts) -> None:
        self._text = text
        self._tag = hashlib.sha256(text.encode()).hexdigest()[:2]
        self.is_unfinished = self._tag in noted.unfinished
        self._number = noted.unfinished.get(self._tag, noted.begun + 1)
        self.name = f"text-{self._number}"
        self.private = _spellings(text)
        self.shown_marker = self._marker(_SHOWN_MARKER) + "..."
        """Not even its length goes into a log."""
        self._markers = {spelling.encode(): self._marker(len(spelling.encode())).encode() for spelling in self.private}
        for encoding in ("utf-16-le", "utf-16-be"):
            for spelling in (spelling.encode(encoding) for spelling in self.private):
                self._markers[spelling] = self._marker(len(spelling) // 2).encode(encoding)
        self.needles = self.proofs = list(self._markers)
        self._sql = Needles(self.needles)

    def _marker(self, length: int) -> str:
        """It has a number, so that two keys in a UNIQUE column stay different. A number in JSON stays one."""
        number = str(self._number)
        if self._text.isdecimal():
            return f"0{number}".rjust(length, "9")
        return f"{'FORGOTTEN'[: length - len(number)]}{number}".ljust(length, "x")

    @property
    def hints(self) -> list[bytes]:
        """A page may end within it. A search index has its words in lower case, without their starts and endings."""
        halves = [half for one in self.needles for half in (one[: len(one) // 2], one[len(one) // 2 :])]
        word = max(re.findall(r"[^\W_]+", self._text.lower()), key=len, default="")
        middle = word[3:-3] if len(word) >= 12 else word[-5:]
        return [*halves, *filter(None, [middle.encode()])]

    @property
    def texts(self) -> list[bytes] | None:
        return self.needles

    def may_be_in(self, schema: Schema) -> bool:
        return True

    def owns_file(self, name: str) -> bool:
        return False

    def replace(self, data: bytes) -> bytes:
        for needle, marker in self._markers.items():
            data = data.replace(needle, marker)
        return data

    def require_telling(self, rows_with_it: int) -> None:
        if len(self._text) < _SHORTEST_IN_MANY_ROWS and rows_with_it > _MANY_ROWS:
            raise UsageError(f"That text is so short that it hits {rows_with_it:,} values.", _WHOLE_SECRET)

    def learn(self, copy: Connection, scan: Scan) -> bool:
        return bool(self._sql.columns_in(copy, scan))

    def begin(self, notes: Notes) -> None:
        notes.texts = Texts(max(notes.texts.begun, self._number), notes.texts.unfinished | {self._tag: self._number})

    def finish(self, notes: Notes) -> None:
        notes.texts.unfinished.pop(self._tag, None)

    def count(self, readings: Iterable[Reading]) -> int:
        """Values. The copy that a search index has of one does not count again."""
        count = 0
        for copy, scan in readings:
            held = {table: sum(counts.values()) for table, counts in self._sql.columns_in(copy, scan).items()}
            repeats = {f"{index.name}_content" for index in fts.describe(Schema.read(copy)) if index.triggers}
            count += sum(n for table, n in held.items() if table not in repeats) or sum(held.values())
        return count

    def _is_sample(self, sample: bytes) -> bool:
        return any(needle.lower() in sample.lower() for needle in self.needles)

    def may_be_sampled(self, copy: Connection, scan: Scan) -> bool:
        return any(map(self._is_sample, statistics.samples(copy, scan)))

    def erase(self, visit: Visit) -> None:
        layout = visit.layout()
        replacement = Replacement(self._sql, layout, visit.record.cuts_at_nul)
        with visit.db.read() as reader, visit.db.long_read(reader, "looking for the text"):
            replacement.plan(reader)
        with nullcontext() if visit.private else gate.writing(visit, "forget", ()):
            visit.control.step("replacing the text")
            visit.db.wiping = not visit.private
            with visit.db.writer() as writer:
                rows(writer, "PRAGMA foreign_keys=OFF")  # a key changes in each table in turn
                replacing.lend(writer, self.replace)
            visit.db.drain(replacement.steps, expecting=layout.stored)
            statistics.drop_samples(visit.db, self._is_sample)
        for name, reason in replacement.refused.items():
            raise MaintdError(f"Rows of {name} cannot be changed: {reason}.", "Change them in the application.")
        with visit.db.read() as reader:
            for name in replacing.still_finding(reader, layout.indexes, self._text):
                raise MaintdError(f"Only the application can take its words out of {name}.", "Have it rebuild that.")

    def erase_beside(self, task: Task) -> None:
        """In place, as the application may be appending."""
        if (application := task.visit.layout().app.sessions) is None:
            return
        for file in application.session_files(task.visit.target.path):
            with task.trying(str(file)), suppress(FileNotFoundError):
                if search.under(task, file, self.needles):
                    self.erase_in_file(file)

    def erase_in_file(self, path: Path) -> bool:
        overlap, offset, changed = max(map(len, self.needles)), 0, False
        with path.open("r+b") as file:
            while data := os.pread(file.fileno(), files.FLUSH_BYTES + overlap, offset):
                if (clean := self.replace(data)) != data:
                    os.pwrite(file.fileno(), clean, offset)
                    changed = True
                offset += files.FLUSH_BYTES
            if changed:
                os.fsync(file.fileno())
        return changed

    def flaw(self, after: Connection, before: Connection, among: Iterable[Reading]) -> str | None:
        if self._sql.columns_in(after):
            return "still has the text"
        replacing.lend(after, self.replace)
        schema = Schema.read(before)
        rebuilt = {f"{index.name}_content" for index in fts.describe(schema) if index.triggers}
        for table in replacing.tables_with_text(schema):
            if table not in rebuilt and self._differs(after, table):
                return f"has other changes in {table}"
        return None

    def _differs(self, after: Connection, table: str) -> bool:
        shape, name, replaced = Shape.of(after, table), quote(table), self._sql.replaced
        if value(after, f"SELECT (SELECT count(*) FROM main.{name}) != (SELECT count(*) FROM {EARLIER}.{name})"):
            return True
        same_key = [f"new.{key} IS {replaced(f'old.{key}')}" for key in map(quote, shape.key)]
        columns = list(map(quote, shape.columns))
        new = ", ".join(f"new.{each} COLLATE BINARY, typeof(new.{each})" for each in columns)
        old = ", ".join(f"{replaced(f'old.{each}')}, typeof(old.{each})" for each in columns)
        twin = f"SELECT 1 FROM main.{name} AS new WHERE {' AND '.join([*same_key, f'({new}) IS ({old})'])}"
        return bool(
            rows(after, f"SELECT 1 FROM {EARLIER}.{name} AS old WHERE NOT EXISTS ({twin}) LIMIT 1", *self.needles)
        )

    def frame_filter(self, readings: Iterable[Reading], schemas: dict[int, Facts]) -> FrameFilter | None:
        """Entries can be changed one by one, unless that changes their order or what is computed from them."""
        kept = {name: has_rowids for facts in schemas.values() for name, has_rowids in facts.trees.items()}
        for copy, scan in readings:
            if self.may_be_sampled(copy, scan):
                return None
            indexes = [index for index in Schema.read(copy).of_type("index") if index.name in kept]
            for table, held in self._sql.columns_in(copy, scan).items():
                tokens = [token for index in indexes if index.table == table for token in sqltext.tokenize(index.sql)]
                is_indexed = {token.name.lower() for token in tokens} & {name.lower() for name in held}
                computes = any(row[6] for row in rows(copy, f"PRAGMA table_xinfo({quote(table)})"))
                has_own_order = any(name.startswith(f"sqlite_autoindex_{table}_") for name in kept)
                if is_indexed or computes or has_own_order or not Shape.of(copy, table).rowid:
                    return None
        return self

    def sift(self, number: int, body: Body, *, closes: bool) -> Body:
        edits = [
            edit if edit.tree == MASTER else Edit(edit.tree, edit.splices, list(map(self._in_entry, edit.entries)))
            for edit in body.edits
        ]
        return Body(edits, body.facts)

    def _in_entry(self, entry: bytes) -> bytes:
        """One that has the text has a rowid. Only its texts and blobs change."""
        if not any(needle in entry for needle in self.needles):
            return entry
        header_bytes, serials, sizes = records.outline(entry[ROWID.size :])
        at = ROWID.size + header_bytes
        parts = [entry[:at]]
        for serial, size in zip(serials, sizes, strict=True):
            field = entry[at : at + size]
            parts.append(self.replace(field) if serial >= _FIRST_TEXT_SERIAL else field)
            at += size
        return b"".join(parts)

    def rejected_row(self, line: bytes) -> bytes:
        def in_blob(found: re.Match[bytes]) -> bytes:
            return found[1] + base64.b64encode(self.replace(base64.b64decode(found[2])))

        return self.replace(re.sub(rb'(\{"base64": ")((?:[\w+/]{4})*(?:[\w+/=]{4})?)(?=")', in_blob, line))

    def is_repeated(self, table: str, copy: Connection) -> bool:
        return False


def _spellings(text: str) -> list[str]:
    """As it is, in a URL, and in JSON, which may lie in other JSON. The longest come first."""
    found = {text, text.replace("\n", "\r\n")}
    for _ in range(2):
        found |= {json.dumps(one, ensure_ascii=ascii)[1:-1] for one in found for ascii in (True, False)}
    found |= {json.dumps(text)[1:-1].replace("/", "\\/"), url_quoted(text, safe="")}
    return sorted(found, key=lambda spelling: (-len(spelling), spelling))
