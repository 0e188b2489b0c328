"""The last rungs: build a new store from what the file holds, or from a backup, check it, and write it back."""

import functools
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec

from maintd.base import files
from maintd.errors import AttentionError
from maintd.model import Harm
from maintd.repair import catchup
from maintd.repair.case import Case, Rung
from maintd.repository import raw_copies
from maintd.restore import origins, undo
from maintd.restore.writeback import replace_store, write_back
from maintd.salvage import Hints, SalvageReport, salvage
from maintd.search import backfill
from maintd.sqlite import holders, overwrite, raw
from maintd.sqlite.connection import open_reader, open_scratch, rows
from maintd.sqlite.faults import SqliteError
from maintd.sqlite.schema import Schema

WRITE_BYTES_PER_S = 100e6
SHORT_STALL_S = 1.0
"""A store that would take longer to write back goes without its search indexes, which are then filled in."""
_TRIES = 3
"""After a migration the lock is given up and salvage starts again, but not for ever."""


class _Salvage:
    def __init__(self, case: Case) -> None:
        self._case, self._visit = case, case.visit
        self._copy, self._new = case.visit.scratch("damaged.db"), case.visit.scratch("new.db")
        self._rejects = case.visit.scratch("rejected.jsonl")
        self._backup = functools.cache(self._unpack_backup)
        self._consented = case.options.allow_loss
        self._spare = case.visit.scratch("damaged-again.db")
        self._steady = True
        """Whether the copy shows one moment."""
        self._may_start_again = True
        self._backup_is_point = False
        self._search_later = False
        self._pin = ExitStack()
        self._kept_early: Path | None = None
        """A raw copy in the repository that differs from our own only in its WAL."""
        self._locked = False
        """While the application waits, so it is no time to ask a remote."""

    def run(self) -> str | None:
        case = self._case
        for tries_left in reversed(range(_TRIES)):
            try:
                if not self._attempt(may_start_again=tries_left > 0):
                    return None
            except catchup.MigratedError:
                if not tries_left:
                    raise
            else:
                break
        case.written_back = True
        case.remarks.append(self._report.summary())
        only_derived = self._report.lossless and not any(f.rows_affected for f in case.diagnosis.findings)
        return "rebuild_store" if only_derived else None

    def _attempt(self, *, may_start_again: bool) -> bool:
        """False if no row survives."""
        case, visit = self._case, self._visit
        self._may_start_again, self._locked, self._kept_early = may_start_again, False, None
        visit.reopen()
        visit.control.step("copying bytes")
        self._steady = raw.copy(visit.target.path, self._copy, visit.control)
        began = time.monotonic()
        report = self._report = self._salvage(self._new)
        salvage_s = time.monotonic() - began
        if report.survivors == 0 and any(finding.rows_affected for finding in case.diagnosis.findings):
            case.nothing_survived = True
            return False
        if not report.lossless:
            self._consented = not self._backup_is_better(report) and case.consents(f"{report.summary()} Go ahead?")
            if not self._consented:
                raise self._needs_consent(report)
        whole_s = files.size_of(self._copy) / WRITE_BYTES_PER_S
        is_long = whole_s > min(SHORT_STALL_S, visit.target.vacuum.max_stall_s)
        self._search_later = is_long and holders.is_open(visit.target.path)
        self._make_whole(self._new)
        self._follower = catchup.Follower(
            self._new, visit.record.cuts_at_nul, visit.record.unreproducible, visit.control
        )
        with self._pin:
            is_pinned = self._pin_wal()
            is_quick = self._take_late_writes(None)
            locked_s = files.size_of(self._new) / WRITE_BYTES_PER_S + (0 if is_quick else salvage_s)
            with case.stalling(locked_s, "Writing the repaired store back", self._pin.close):
                if is_quick and is_pinned and holders.is_open(visit.target.path) and self._needs_keeping():
                    self._kept_early = raw_copies.keep(visit.repository, "damaged", self._copy)
                if is_quick:  # once more, for what came during that
                    self._take_late_writes(None)
                wal_mode = bool(visit.record.wal if report.wal is None else report.wal)
                write_back(visit, self._new, self._under_lock, wal_mode=wal_mode)
        return True

    def _pin_wal(self) -> bool:
        """While we read, the WAL does not start over. So from one copy to the next, only the WAL is new."""
        path = self._visit.target.path
        if files.size_of(raw.sidecar(path, "-wal")) and holders.is_open(path):
            with suppress(SqliteError):
                reader = self._pin.enter_context(closing(open_reader(path)))
                rows(reader, "BEGIN; PRAGMA schema_version")
                return True
        return False

    def _salvage(self, out: Path) -> SalvageReport:
        raw.remove(out)
        self._rejects.unlink(missing_ok=True)
        record, hurt = self._visit.record, {finding.name for finding in self._case.diagnosis.findings}
        report = salvage(
            self._copy,
            out,
            known=self._case.known.definitions,
            backup=self._backup,
            rejects=self._rejects,
            control=self._visit.control,
            hints=Hints(record.unreproducible, record.breaches, hurt, lambda: self._backup_is_point),
        )
        shown = msgspec.to_builtins(report)
        self._case.figures["salvage"] = {key: shown[key] for key in shown if key not in ("schema", "search_settings")}
        return report

    def _make_whole(self, store: Path) -> None:
        settings = self._visit.record.search_settings | self._report.search_settings
        schema = Schema(self._report.schema)
        later = self._search_later and backfill.suits(schema)
        donor = None if later else self._copy
        origins.make_whole(self._visit, store, schema, donor=donor, later=later, search_settings=settings)

    def _unpack_backup(self) -> Path | None:
        plain = self._visit.scratch("backup.db")
        origin = origins.newest(self._visit, plain, offsite=not self._locked)
        if origin:
            self._backup_is_point = origin.point is not None
            self._case.figures["copy_asked"] = origin.title
        return origin.plain if origin else None

    def _backup_is_better(self, report: SalvageReport) -> bool:
        """Whether a few recent rows or many older ones are worth more is for a person to say."""
        backup = self._visit.repository.newest_backup()
        saved = sum(backup.manifest.rows.values()) if backup and backup.manifest else 0
        return self._case.options.unattended and report.survivors < saved / 2

    def _take_late_writes(self, true_header: bytes | None) -> bool:
        """Bring the new store level with the file. Returns whether the changed pages were enough for that."""
        visit, path = self._visit, self._visit.target.path
        visit.control.step("catching up")
        if raw.same(path, self._copy, skip=0 if true_header is None else raw.HEADER_BYTES):
            return True
        earlier, later = self._copy, self._spare
        is_extended = self._steady and true_header is None and raw.extend_copy(path, earlier, later)
        if not (is_extended or raw.copy(path, later, visit.control) or self._locked):
            return False
        if not is_extended:
            self._kept_early = None
        if true_header is not None:
            overwrite.put_header(later, true_header)
        was_steady, self._steady = self._steady, True
        self._copy, self._spare = later, earlier
        try:
            if was_steady:
                self._count(self._follower.follow(earlier, later, self._report.tables))
                return True
            catchup.require_same_schema(earlier, later, visit.control)
        except catchup.MigratedError:
            if self._may_start_again:
                raise
            self._salvage_again(whole=True)
            return False
        except catchup.CannotFollowError:
            pass
        finally:
            raw.remove(earlier)
        self._salvage_again(whole=False)
        return False

    def _salvage_again(self, *, whole: bool) -> None:
        """Take the difference if it can be copied row by row, and else the whole second store."""
        visit, late = self._visit, self._visit.scratch("late.db")
        self._report = self._salvage(late)
        if not (self._report.lossless or self._consented):
            raise self._needs_consent(self._report)
        if not whole:
            with suppress(catchup.CannotFollowError):
                self._count(catchup.catch_up(self._new, late, visit.record.cuts_at_nul, visit.record.unreproducible))
                return
        self._make_whole(late)
        # Through SQLite, because the write-back has the first store open.
        with (
            closing(open_scratch(late)) as source,
            closing(open_scratch(self._new)) as store,
            store.backup("main", source, "main") as backup,
        ):
            backup.step()

    def _count(self, late_rows: int) -> None:
        self._case.figures["late_rows"] = self._case.figures.get("late_rows", 0) + late_rows

    def _under_lock(self, true_header: bytes | None) -> None:
        visit = self._visit
        self._locked = True
        self._take_late_writes(true_header)
        self._pin.close()
        if self._search_later:
            backfill.mark_again(self._new)
        if self._needs_keeping():
            undo.offer(visit, "repair", self._keep_damaged())
        if files.size_of(self._rejects):
            kept = raw_copies.keep_files(visit.repository, "rejected", [self._rejects]) / self._rejects.name
            self._case.figures["rejected_rows_file"] = str(kept)
            self._case.remarks.append(f"Rows that could not be placed are in {kept}.")

    def _needs_keeping(self) -> bool:
        """The incident's copy may be days old, and what we could not read of the rows since then is not in it."""
        if self._report.lossless or self._case.options.no_backup:
            return False
        earlier = self._visit.record.undo
        return not (earlier and raw.same(Path(earlier.raw_copy), self._copy))

    def _keep_damaged(self) -> Path:
        """The application is waiting, so only the WAL is copied where that is enough."""
        if not (self._kept_early and self._kept_early.exists()):
            return raw_copies.keep(self._visit.repository, "damaged", self._copy)
        wal, kept_wal = (raw.sidecar(copy, "-wal") for copy in (self._copy, self._kept_early))
        files.copy(wal, kept_wal, like=self._visit.target.path)
        return self._kept_early

    def _needs_consent(self, report: SalvageReport) -> AttentionError:
        best = next(self._visit.repository.at(None, offsite=False), None)
        instead = f", or `maintd restore` to return to {best.title}" if best else ""
        return AttentionError(
            f"{self._visit.target.path} is damaged: {self._case.diagnosis.summary()}. "
            f"{report.summary()} No row has been changed.",
            f"Run `maintd repair --allow-loss` to go ahead{instead}.",
        )


def _from_backup(case: Case) -> None:
    visit = case.visit
    origin = origins.newest(visit, visit.scratch("backup.db"), offsite=True)
    if origin is None:
        raise AttentionError(
            f"No row survives in {visit.target.path}, and no good backup of it was found.",
            "If you have a copy elsewhere, run `maintd restore FILE`.",
        )
    news = f"No row survives in {visit.target.path}: all since {origin.title} is lost."
    if not case.consents(f"{news} Restore it?"):
        raise AttentionError(news, "Run `maintd repair --allow-loss` or `maintd restore` to return to it.")
    origins.make_whole(visit, origin.plain, origin.schema, origin.cuts_at_nul, search_settings=origin.search_settings)
    with visit.repository.captures_paused():
        kept = replace_store(visit, origin.plain, "repair", wal_mode=origin.wal, keep=not case.options.no_backup)
    if kept:
        case.figures["replaced_copy"] = str(kept)
    case.written_back = True
    case.figures["backup"] = str(origin.copy.path or origin.copy.name)
    case.remarks.append(f"No row survived, so {origin.title} was restored.")


RUNGS = (
    Rung(
        "salvage",
        lambda case: bool(case.diagnosis.harms - {Harm.HISTORY}) and not case.nothing_survived,
        lambda case: _Salvage(case).run(),
    ),
    Rung("restore_backup", lambda case: case.nothing_survived and not case.written_back, _from_backup),
)
