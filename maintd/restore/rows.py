"""Bringing back rows that an expire rule has moved to the archives."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from maintd.apps import editing
from maintd.base import units
from maintd.errors import BusyError, Exit, NotHeldError
from maintd.model import JobResult, Status
from maintd.past.gathering import named_copy
from maintd.repository.opening import OpenedCopy
from maintd.restore.adding import adding
from maintd.rows.closure import EVERY_ROW, Row
from maintd.rows.expired import Expired, Name
from maintd.rows.unexpire import ARCHIVE, RowPutBack
from maintd.sqlite import holders
from maintd.sqlite.connection import attached
from maintd.visit import Visit

_PROBLEMS_SHOWN = 3


@dataclass
class _Tally:
    archives: list[str] = field(default_factory=list)
    rows: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)


def restore_rows(visit: Visit, text: str, archive: Path | str | None) -> JobResult:
    """From every archive that holds them, newest first: an interrupted prune leaves a row in two."""
    repository, name, tally = visit.repository, Name.of(text, visit.target), _Tally()
    _restore_from(
        visit, named_copy(visit, str(archive)) if archive else repository.each(repository.local("archive")), name, tally
    )
    if not (tally.archives or archive):
        _restore_from(visit, repository.each(repository.only_offsite("archive")), name, tally)
    if not tally.archives:
        raise NotHeldError(
            f"{archive or 'No archive'} holds {'no' if archive else 'an'} expired row {text}.{repository.caveat()}",
            "Name it by its primary key, or as TABLE:KEY. `maintd archive search TEXT` shows both.",
        )
    counts = " and ".join(f"{units.count(count, 'row')} of {table}" for table, count in tally.rows.items())
    sentences = [f"{'Would restore' if visit.dry_run else 'Restored'} {counts}."] if counts else []
    sentences += tally.problems[:_PROBLEMS_SHOWN]
    if more := len(tally.problems[_PROBLEMS_SHOWN:]):
        sentences.append(f"So do {more:,} more.")
    if tally.problems:
        sentences.append("`maintd archive export TABLE:KEY` prints such a row.")
    return JobResult(
        status=Status.FAILED if tally.problems else Status.OK if counts else Status.SKIPPED,
        exit_code=Exit.FAILED if tally.problems else Exit.OK,
        summary=(" ".join(sentences) or f"{name.text} is in the database already.") + repository.caveat(),
        figures={"session": name.text, "from": tally.archives, "rows": dict(tally.rows), "left": len(tally.problems)},
    )


def _restore_from(visit: Visit, copies: Iterable[OpenedCopy], name: Name, tally: _Tally) -> None:
    for copy in copies:
        expired = Expired(copy.connection)
        if not (roots := expired.named(name)):
            continue
        tally.archives.append(copy.name)
        layout = visit.layout()
        with visit.db.read() as reader:
            work = RowPutBack(reader, editing.of(visit.target, visit.record, layout), expired)
        expired.parents(roots[0])  # reads the archive's keys, which must not keep the application waiting
        for root in roots:
            visit.control.check()
            with visit.db.read() as reader:
                work.plan(reader, root)
        missing = [row for group in work.groups for row in group]
        if visit.dry_run:
            tally.rows.update(table for table, _ in missing)
        elif missing:
            if work.too_large_to_add_live() and holders.find(visit.target.path):
                raise BusyError(
                    f"{name.text} must return in one transaction, which would keep the application waiting.",
                    "Stop the application and try again.",
                )
            tables, kept = {table for table, _ in missing}, _to_keep(expired, name, roots, missing)
            with (
                adding(visit, layout, tables, kept),
                visit.db.writer() as writer,
                attached(writer, copy.plain, ARCHIVE),
            ):
                visit.control.step("restoring rows")
                visit.db.drain(work.steps, expecting=layout.stored)
            tally.rows += work.added
        tally.problems += work.problems
        visit.reopen()  # fetching and unpacking can take long, and need no connection


def _to_keep(expired: Expired, name: Name, roots: list[Row], missing: list[Row]) -> set[str]:
    """The names under which the rules will know what came back."""
    ruled = [row for row in missing if row[0].lower() in name.likely or row[0] == roots[0][0]]
    if name.text.partition(":")[2].strip() == EVERY_ROW:
        return {f"{table}:{EVERY_ROW}" for table, _ in ruled}
    return set(map(expired.name, ruled))
