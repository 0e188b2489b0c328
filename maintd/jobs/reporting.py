"""What a database's folder on the remote says beside its copies: how it stands, and its settings."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import pairwise

import msgspec

from maintd import state
from maintd.base import files
from maintd.base.clock import now
from maintd.base.units import DAY
from maintd.config import carried, cron
from maintd.config.carried import Carried
from maintd.config.settings import Schedule, Target
from maintd.errors import MaintdError
from maintd.model import Health, JobResult, Run, Status
from maintd.report import history, problems, publisher
from maintd.repository.repository import Repository

FILE = "report.json"
FORMAT = 1
_UNSCHEDULED_GAP_S = 7 * DAY
_SLOTS_TRIED = 16


class Trouble(msgspec.Struct, frozen=True):
    kind: str
    title: str


class Report(msgspec.Struct, kw_only=True):
    """`report.json`. These fields are a stored format."""

    format: int = FORMAT
    written_at: datetime
    longest_gap_s: float
    """Between two backups, by its schedule."""
    health: Health | None = None
    size_bytes: int = 0
    last_backup_at: datetime | None = None
    problems: list[Trouble] = []
    settings: Carried


def decode(data: bytes) -> Report | None:
    """None if it is damaged, or of a later format."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        report = msgspec.json.decode(data, type=Report)
        return report if report.format <= FORMAT else None
    return None


def is_due(target: Target) -> bool:
    """Whether the problems or the settings have changed since the last was sent."""
    with suppress(OSError, MaintdError):
        return (target.state_dir / "reported").read_bytes() != _gist(target, history.db_status(target).problems)
    return True


def send(repository: Repository, run: Run | None = None, troubles: Sequence[str] = ()) -> None:
    """Under the mirror's lock. `run` is one that has got as far as sending, and is not in the history yet."""
    target, at = repository.target, now()
    db_status, record = history.db_status(target), state.load(target)
    if run:
        sending = JobResult(job="offsite", status=Status.FAILED if troubles else Status.OK)
        so_far = msgspec.structs.replace(run, jobs=[*run.jobs, sending])
        db_status.absorb(so_far, incident_open=record.incident is not None)
    db_status.note_measures(publisher.measure(target), at)
    found = problems.find(target, db_status, at)
    is_private = bool(target.backup.encrypt_to) or repository.mirror.remote.is_crypt
    report = Report(
        written_at=at,
        longest_gap_s=_longest_gap_s(target.schedule, at),
        health=db_status.diagnosis.health if db_status.diagnosis else None,
        size_bytes=db_status.measures.size_bytes,
        last_backup_at=db_status.measures.backup_at,
        problems=[Trouble(problem.kind, problem.title) for problem in found if _is_for_others(problem.key)],
        settings=carried.pack(target, with_secrets=is_private),
    )
    repository.mirror.put_small(FILE, msgspec.json.encode(report))
    with suppress(OSError):  # it is then sent again
        gist = _gist(target, [problem.key for problem in found])
        files.publish(files.make_folder(target.state_dir) / "reported", gist)


def _is_for_others(problem_key: str) -> bool:
    """That the remote is behind is over once it can be told so."""
    return problem_key != "points_behind:offsite"


def _gist(target: Target, problem_keys: list[str]) -> bytes:
    # The daemon's last send for a database that has been removed must not take that news back.
    settings = carried.pack(replace(target, managed=True), with_secrets=True)
    facts = (sorted(filter(_is_for_others, problem_keys)), settings, ascii(target.backup.offsite))
    return hashlib.sha256(ascii(facts).encode()).hexdigest().encode()


def _longest_gap_s(schedule: Schedule, at: datetime) -> float:
    lines = [line for line in (schedule.backup, schedule.maintain) if line]
    if not lines:
        return _UNSCHEDULED_GAP_S
    slots = [at]
    for _ in range(_SLOTS_TRIED):
        slots.append(min(cron.next_slot(line, schedule.timezone, slots[-1]) for line in lines))
    return max((later - earlier).total_seconds() for earlier, later in pairwise(slots))
