"""The probe: will the next write work? It leaves no trace.

It tries a write, for milliseconds, only beside an application that is known to wait for the lock. Any other may begin
a transaction by reading, and SQLite then refuses its write at once, whatever its busy timeout.
"""

import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from maintd.apps.layout import Layout
from maintd.errors import BusyError
from maintd.health import continuity, definitions, fts_quick
from maintd.model import Counters, Figures, Finding, Harm
from maintd.search import backfill
from maintd.sqlite.connection import Connection, quote, roll_back, value, without_triggers
from maintd.sqlite.faults import PASSING, RAISED_BY_TRIGGER, SIGNS_OF_DAMAGE, Catching, Fault, catching_damage
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import Shape, garbled, name_list
from maintd.visit import Visit

PATIENCE_S = 2.0
SPARE_ROWID = 2**62


class Probe:
    """Gathers evidence and records nothing."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.figures: Figures = {}
        self.search_rows_left: int | None = None
        self.layout: Layout | None = None
        self.marks: Counters | None = None

    def read(self) -> None:
        visit = self._visit
        with catching_damage() as damage, visit.db.read() as reader:
            self.layout = layout = Layout(reader, visit.record.schema, unreproducible=visit.record.unreproducible)
        if damage:
            self.findings += definitions.diagnose(visit.target.path, str(damage))
            return
        if not (layout.app.stock and visit.target.upkeep) and (bad := self._garbled_triggers(layout)):
            self.findings += [Finding(Harm.SCHEMA, name, "its definition is garbled") for name in bad]
            self.layout = None
            return
        self.findings += [Finding(Harm.SEARCH, lost.name, f"this {lost.type} is missing") for lost in layout.lost]
        if complaint := self._attempt("its tables", partial(self._read_tables, layout=layout)):
            self.findings.append(Finding(Harm.TABLE, "its tables", complaint, rows_affected=True))
        if unfilled := backfill.unfilled(layout):
            self._attempt("its tables", partial(self._note_unfilled, indexes=unfilled))
        for index in layout.indexes:
            if index.left_alone:
                self.notes.append(f"{index.name} is not compared with its source: {index.left_alone}.")
            if index.definition in layout.lost or not index.can_tokenize:
                continue
            if complaint := self._attempt(index.name, partial(self._audit, layout=layout, index=index)):
                self.findings.append(fts_quick.finding(index, complaint))

    def _note_unfilled(self, reader: Connection, indexes: list[SearchIndex]) -> None:
        self.search_rows_left = left = backfill.rows_left(reader, indexes)
        self.notes.append(backfill.describe(left))

    def _garbled_triggers(self, layout: Layout) -> list[str]:
        """A read-only connection parses none, and here no write follows that would meet a bad one."""
        known = set(self._visit.record.schema)
        new = [trigger for trigger in layout.stored.of_type("trigger") if trigger not in known]
        tables = {trigger.table.lower() for trigger in new}
        owners = [owner for owner in layout.stored.definitions if owner.name.lower() in tables]
        return [bad.name for bad in garbled([*owners, *new]) if bad in new]

    def _read_tables(self, reader: Connection, layout: Layout) -> None:
        """Also the rows that the audits read, so that damage to them is not put down to an index."""
        self.marks = continuity.read_counters(reader, layout, self._visit.target.path)
        for table in {i.source.table for i in layout.indexes if i.derived and i.source and i.source.table}:
            if rowid := Shape.of(reader, table).rowid:
                for end in ("min", "max"):
                    value(reader, f"SELECT {end}({quote(rowid)}) FROM {quote(table)} NOT INDEXED")

    @staticmethod
    def _audit(reader: Connection, layout: Layout, index: SearchIndex) -> str | None:
        if complaint := fts_quick.parts(index, layout.stored):
            return complaint
        if index.switched_off:
            return fts_quick.opens(reader, index)
        if index.module == "fts5" and (complaint := fts_quick.structure(reader, index)):
            return complaint
        value(reader, f"SELECT rowid FROM {quote(index.name)} LIMIT 0")  # opening it reads its settings
        if index.rebuildable and index.reproducible and not index.left_alone:
            return fts_quick.known_rows(reader, index)
        fts_quick.search(reader, index)
        return None

    def _attempt(self, name: str, look: Callable[[Connection], str | None]) -> str | None:
        with Catching(Fault.UNSUPPORTED) as lacking, catching_damage() as damage, self._visit.db.read() as reader:
            return look(reader)
        if lacking:
            self.notes.append(f"{name} could not be checked: {lacking}.")
        return str(damage)

    def write(self) -> None:
        if self.layout is None:
            return
        try:
            with Catching(*PASSING) as obstacle, catching_damage() as damage:
                self._write(self.layout)
        except BusyError as error:
            self._could_not_write(error.cause.rstrip("."), "busy")
            return
        if obstacle:
            self._could_not_write(str(obstacle), "busy" if obstacle.fault is Fault.BUSY else "blocked")
        if damage:
            # A read-only connection does not parse triggers, so only the writer meets a bad one.
            self.figures["write_probe"] = "failed"
            self.findings, self.layout = definitions.diagnose(self._visit.target.path, str(damage)), None

    def _could_not_write(self, reason: str, outcome: str) -> None:
        self._visit.control.check()
        self.notes.append(f"The write probe could not run: {reason}.")
        self.figures["write_probe"] = outcome

    def _write(self, layout: Layout) -> None:
        usable = [index for index in layout.indexes if not index.off_limits and index.name in layout.stored]
        usable = [index for index in usable if not index.option("compress")]  # by a function of the application's
        like_the_application, failure = layout.app.write_like_the_application, Catching()
        self.figures |= {"write_probe": "passed", "write_lock_s": 0}
        visit = self._visit
        if not (visit.private or (layout.app.stock and visit.target.upkeep)):
            is_writable = all(os.access(place, os.W_OK) for place in (visit.db.path, visit.db.path.parent))
            if visit.target.upkeep and not is_writable:
                self._could_not_write("the file or its folder is read-only", "blocked")
            return
        if layout.app.stock:
            failure = self._rolled_back(like_the_application)
        if failure or not layout.app.stock:
            for index in usable:
                if error := self._rolled_back(partial(_insert_into, index=index)):
                    self._blame([index], error)
        if not failure or self.findings:
            return
        bare = self._rolled_back(like_the_application, triggers=False)
        if bare.fault is Fault.DAMAGE:
            self.figures["write_probe"] = "failed"
            self.findings.append(Finding(Harm.TABLE, "its tables", f"a write fails: {bare}", rows_affected=True))
        elif bare or not _points_to(usable, failure):
            self._could_not_write(str(bare or failure), "impossible")
        else:
            self._blame(usable, failure)

    def _blame(self, indexes: list[SearchIndex], failure: Catching) -> None:
        if failure.fault is not Fault.UNSUPPORTED:
            self.figures["write_probe"] = "failed"
            self.findings += [fts_quick.finding(index, f"a write fails: {failure}") for index in indexes]

    def _rolled_back(self, write: Callable[[Connection], object], *, triggers: bool = True) -> Catching:
        db = self._visit.db
        with db.writer() as writer, nullcontext() if triggers else without_triggers(writer):
            value(writer, "SELECT 1 FROM sqlite_master LIMIT 1")  # parse the schema before taking the lock
            db.lock(writer, PATIENCE_S)
            began = time.monotonic()
            try:
                with Catching(*SIGNS_OF_DAMAGE, Fault.UNSUPPORTED) as failure:
                    write(writer)
                    # FTS5 keeps new entries in memory until a commit or a savepoint, and it is writing them that fails.
                    writer.execute("SAVEPOINT flush")
            finally:
                roll_back(writer)
                held = time.monotonic() - began
                self.figures["write_lock_s"] = round(max(self.figures.get("write_lock_s", 0), held), 5)
        if failure:
            self._visit.reopen()  # after one index has failed, the others fail on that connection too
        return failure


def _points_to(indexes: list[SearchIndex], failure: Catching) -> bool:
    """Whether a trigger failed inside one of these. Any other may just have refused the probe's own row."""
    if not indexes or getattr(failure.error, "extendedresult", None) == RAISED_BY_TRIGGER:
        return False
    said = str(failure)
    is_bare = said in ("constraint failed", "SQL logic error")  # as FTS5 passes on what its own tables tell it
    return failure.fault is Fault.DAMAGE or is_bare or "fts5" in said or any(index.name in said for index in indexes)


def _insert_into(writer: Connection, index: SearchIndex) -> None:
    texts = ", ".join("'write probe'" for _ in index.columns)
    columns = f"rowid, {name_list(index.columns)}" if index.columns else "rowid"
    writer.execute(f"INSERT INTO {quote(index.name)} ({columns}) VALUES ({SPARE_ROWID}{', ' if texts else ''}{texts})")
