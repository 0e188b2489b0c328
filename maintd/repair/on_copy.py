"""The last rungs: build a new store from what the file holds, or from a backup, check it, and write it back."""

import functools
import shutil
import time
from contextlib import nullcontext
from pathlib import Path

import msgspec

from maintd import app_service, files
from maintd.backups import catalog, raw_copies
from maintd.errors import AttentionError
from maintd.model import Harm, now
from maintd.repair.case import Case, Rung
from maintd.repair.catchup import catch_up
from maintd.restore import origins, undo
from maintd.restore.writeback import replace_store, write_back
from maintd.salvage import SalvageReport, salvage
from maintd.sqlite import overwrite, raw
from maintd.sqlite.schema import Schema
from maintd.units import when

WRITE_BYTES_PER_S = 100e6


class _Salvage:
    def __init__(self, case: Case) -> None:
        self._case, self._visit = case, case.visit
        self._copy, self._new = case.visit.scratch("damaged.db"), case.visit.scratch("new.db")
        self._rejects = case.visit.scratch("rejected.jsonl")
        self._backup = functools.cache(self._unpack_backup)
        self._consented = case.options.allow_loss
        self._late_rows = 0
        self._locked = False
        """While the application waits, so it is no time to ask a remote."""

    def run(self) -> str | None:
        case, visit = self._case, self._visit
        visit.reopen()
        began = time.monotonic()
        visit.control.step("copying bytes")
        raw.copy(visit.target.path, self._copy, visit.control)
        report = self._salvage(self._new)
        locked_s = time.monotonic() - began + files.size_of(self._new) / WRITE_BYTES_PER_S
        if report.survivors == 0 and any(finding.rows_affected for finding in case.diagnosis.findings):
            case.nothing_survived = True
            return None
        if not report.lossless:
            self._consented = not self._backup_is_better(report) and case.consents(f"{report.summary()} Go ahead?")
            if not self._consented:
                raise self._needs_consent(report)
        self._report = report
        origins.make_whole(visit, self._new, Schema(report.schema), donor=self._copy)
        too_long = locked_s > visit.target.vacuum.max_stall_s and visit.held()
        if too_long and not visit.target.service:
            # Applications write in bursts. With luck nothing comes after this pass, and the lock is brief.
            self._take_late_writes(None)
        with app_service.stopped(visit) if too_long else nullcontext():
            write_back(
                visit,
                self._new,
                self._under_lock,
                wal_mode=bool(visit.record.wal if report.wal is None else report.wal),
            )
        case.written_back = True
        case.remarks.append(self._report.summary())
        only_derived = report.lossless and not any(finding.rows_affected for finding in case.diagnosis.findings)
        return "rebuild_store" if only_derived else None

    def _salvage(self, out: Path) -> SalvageReport:
        raw.remove(out)
        self._rejects.unlink(missing_ok=True)
        report = salvage(
            self._copy,
            out,
            known=self._case.known.definitions,
            backup=self._backup,
            rejects=self._rejects,
            control=self._visit.control,
        )
        shown = msgspec.to_builtins(report)
        self._case.figures["salvage"] = {key: shown[key] for key in shown if key != "schema"}
        return report

    def _unpack_backup(self) -> Path | None:
        plain = self._visit.scratch("backup.db")
        origin = origins.newest(self._visit, plain, also_the_applications=True, offsite=not self._locked)
        return origin.plain if origin else None

    def _backup_is_better(self, report: SalvageReport) -> bool:
        """Whether a few recent rows or many older ones are worth more is for a person to say."""
        backup = catalog.newest_good(self._visit.target)
        saved = sum(backup.manifest.rows.values()) if backup and backup.manifest else 0
        return self._case.options.unattended and report.survivors < saved / 2

    def _take_late_writes(self, true_header: bytes | None) -> None:
        """If anything was written since our copy, salvage again and take the difference."""
        visit, path = self._visit, self._visit.target.path
        visit.control.step("catching up")
        if raw.same(path, self._copy, skip=0 if true_header is None else raw.HEADER_BYTES):
            return
        raw.copy(path, self._copy, visit.control)
        if true_header is not None:
            overwrite.put_header(self._copy, true_header)
        late = visit.scratch("late.db")
        self._report = self._salvage(late)
        if not (self._report.lossless or self._consented):
            raise self._needs_consent(self._report)
        self._late_rows += catch_up(self._new, late, visit.record.cuts_at_nul)
        self._case.figures["late_rows"] = self._late_rows

    def _under_lock(self, true_header: bytes | None) -> None:
        visit, path = self._visit, self._visit.target.path
        self._locked = True
        self._take_late_writes(true_header)
        earlier = visit.record.undo
        kept_already = self._report.lossless or (earlier and raw.same(Path(earlier.raw_copy), self._copy))
        if not (kept_already or self._case.options.no_backup):
            # The incident's copy may be days old, and what we could not read of the rows since then is not in it.
            undo.offer(visit, "repair", raw_copies.keep(visit, "damaged", self._copy))
        if files.size_of(self._rejects):
            folder = files.make_folder(raw_copies.folder(visit.target), like=path)
            kept = folder / f"{visit.target.name}-{now().strftime(catalog.STAMP)}-rejected.jsonl"
            with files.publishing(kept, like=path) as partial:
                shutil.copyfile(self._rejects, partial)
            self._case.figures["rejected_rows_file"] = str(kept)
            self._case.remarks.append(f"Rows that could not be placed are in {kept}.")

    def _needs_consent(self, report: SalvageReport) -> AttentionError:
        backup = catalog.newest_good(self._visit.target)
        instead = f", or `maintd restore` to return to the backup of {when(backup.created_at)}" if backup else ""
        return AttentionError(
            f"{self._visit.target.path} is damaged: {self._case.diagnosis.summary()}. "
            f"{report.summary()} No row has been changed.",
            f"Run `maintd repair --allow-loss` to go ahead{instead}.",
        )


def _from_backup(case: Case) -> None:
    visit = case.visit
    origin = origins.newest(visit, visit.scratch("backup.db"), also_the_applications=True, offsite=True)
    if origin is None:
        raise AttentionError(
            f"No row survives in {visit.target.path}, and no good backup of it was found.",
            "If you have a copy elsewhere, run `maintd restore FILE`.",
        )
    news = f"No row survives in {visit.target.path}: all since the backup of {when(origin.created_at)} is lost."
    if not case.consents(f"{news} Restore that backup?"):
        raise AttentionError(news, "Run `maintd repair --allow-loss` or `maintd restore` to return to it.")
    origins.make_whole(visit, origin.plain, origin.schema, origin.cuts_at_nul, search_settings=origin.search_settings)
    if kept := replace_store(visit, origin.plain, "repair", wal_mode=origin.wal, keep=not case.options.no_backup):
        case.figures["replaced_copy"] = str(kept)
    case.written_back = True
    case.figures["backup"] = str(origin.path)
    case.remarks.append(f"No row survived, so the backup of {when(origin.created_at)} was restored.")


RUNGS = (
    Rung(
        "salvage",
        lambda case: bool(case.diagnosis.harms - {Harm.HISTORY}) and not case.nothing_survived,
        lambda case: _Salvage(case).run(),
    ),
    Rung("restore_backup", lambda case: case.nothing_survived and not case.written_back, _from_backup),
)
