"""Bringing back rows that an expire rule has moved to the archives."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from maintd.apps import editing
from maintd.errors import Exit, NotHeldError
from maintd.health import pages
from maintd.model import JobResult, Status
from maintd.past.gathering import named_copy
from maintd.past.unexpired import Families
from maintd.repository.opening import OpenedCopy
from maintd.restore.put_back import PutBack, counted
from maintd.rows.closure import EVERY_ROW, Row
from maintd.rows.expired import Expired, Name
from maintd.visit import Visit

_PROBLEMS_SHOWN = 3
_MERE_NUMBER = re.compile(r"[\d,*]+|[\da-fA-F-]{32,}")


@dataclass
class _Tally:
    archives: list[str] = field(default_factory=list)
    rows: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)


def restore_rows(visit: Visit, text: str, archive: Path | str | None) -> JobResult:
    """From every archive that holds them, newest first: an interrupted prune leaves a row in two."""
    repository, name, tally = visit.repository, Name.of(text, visit.target), _Tally()
    here = named_copy(visit, str(archive)) if archive else repository.each(repository.local("archive"))
    _restore_from(visit, here, name, tally)
    if not (tally.archives or archive):
        _restore_from(visit, repository.each(repository.only_offsite("archive")), name, tally)
    if not tally.archives:
        raise NotHeldError(
            f"{archive or 'No archive'} holds {'no such' if archive else 'such an'} expired row.{repository.caveat()}",
            "Name it by its primary key, or as TABLE:KEY. `maintd find TEXT` shows both.",
        )
    sentences = [f"{'Would restore' if visit.dry_run else 'Restored'} {counted(tally.rows)}."] if tally.rows else []
    sentences += tally.problems[:_PROBLEMS_SHOWN]
    if more := len(tally.problems[_PROBLEMS_SHOWN:]):
        sentences.append(f"So do {more:,} more.")
    if tally.problems:
        sentences.append("`maintd archive export TABLE:KEY` prints such a row.")
    asked = _for_logs(name.text)
    return JobResult(
        status=Status.FAILED if tally.problems else Status.OK if tally.rows else Status.SKIPPED,
        exit_code=Exit.FAILED if tally.problems else Exit.OK,
        summary=(" ".join(sentences) or f"The database has {asked} already.") + repository.caveat(),
        figures={"session": asked, "from": tally.archives, "rows": dict(tally.rows), "left": len(tally.problems)},
    )


def _for_logs(name: str) -> str:
    """A key may be a user's text."""
    table, _, key = name.partition(":")
    return name if _MERE_NUMBER.fullmatch(key.strip()) else f"a row of {table}"


def _restore_from(visit: Visit, copies: Iterable[OpenedCopy], name: Name, tally: _Tally) -> None:
    for copy in copies:
        expired = Expired(copy.connection)
        if not (roots := expired.named(name)):
            continue
        tally.archives.append(copy.name)
        layout = pages.surveyed(visit)
        families = Families(visit, editing.of(visit.target, visit.record, layout), expired)
        with closing(families.wanted.connection):
            with families.reading(copy.plain):
                for root in roots:
                    visit.control.check()
                    families.plan(root)
            heads = {group[0].ref for group in families.wanted.groups}
            work = PutBack(visit, layout, families.wanted)
            work.write(_to_keep(expired, name, roots, families.missing))
            tally.rows += work.tally.added
            stay = [
                (expired.name(root), why.format(_for_logs(expired.name(row)))) for root, why, row in families.refused
            ]
            for (why, table), ids in work.wanted.left_out.items():
                stay += [
                    (work.wanted.name((table, id)), f"of it and its rows, {why}") for id in ids if (table, id) in heads
                ]
            tally.problems += [f"The archive keeps {_for_logs(root)}: {why}." for root, why in stay]
        visit.reopen()  # fetching and unpacking can take long, and need no connection


def _to_keep(expired: Expired, name: Name, roots: list[Row], missing: set[Row]) -> set[str]:
    """The names under which the rules will know what came back."""
    ruled = [row for row in missing if row[0].lower() in name.likely or row[0] == roots[0][0]]
    if name.text.partition(":")[2].strip() == EVERY_ROW:
        return {f"{table}:{EVERY_ROW}" for table, _ in ruled}
    return set(map(expired.name, ruled))
