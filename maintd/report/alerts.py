"""Telling a person: once per incident, with slow reminders, and again later when delivery fails."""

import hashlib
import socket
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import structlog

from maintd.base import units
from maintd.base.clock import now
from maintd.config import Config
from maintd.config.secrets import mask
from maintd.config.settings import Target
from maintd.errors import UsageError
from maintd.model import Problem, Run, Status
from maintd.report import delivery, history, problems
from maintd.report.log import printable
from maintd.report.status import Alert, DatabaseStatus, Notice

REMINDER = timedelta(days=1)
MILD_REMINDER = timedelta(days=7)
PATIENCE = {"backup_overdue": timedelta(hours=1)}
"""A machine that was off is about to catch up."""
FIRST_RETRY = timedelta(seconds=30)
"""Longer than a delivery can take, so that two processes never send the same alert."""
SLOWEST_RETRY = timedelta(hours=1)
TRIES_IN_ORDER = 3
OUTBOX_SIZE = 20
OUTBOX_AGE = timedelta(days=7)
MILD = ("job_deferred", "low_disk", "notes_lost", "settings_unusual", "clock")
_ONCE = ("rows_vanished",)
"""The backup is safe, so there is no hurry, and the deletion may well have been meant."""

log = structlog.get_logger()


def _compose(targets: list[Target], severity: str, title: str, lines: list[str], command: str, at: datetime) -> Alert:
    host = socket.gethostname()
    facts = [f"Host: {host}", *(f"Database: {target.name} ({target.path})" for target in targets)]
    about = f"{host}, {targets[0].name}" if len(targets) == 1 else host
    return Alert(
        id=uuid.uuid4().hex,
        severity=severity,
        title=printable(f"maintd on {about}: {title}"),
        body="\n".join(map(printable, [*lines, *facts, f"Time: {units.when(at, zone=True)}", f"Next: {command}"])),
        raised_at=at,
    )


def require_valid_urls(config: Config) -> None:
    urls = list(dict.fromkeys(url for scope in config.scopes for url in scope.alerts.urls))
    for number, (url, result) in enumerate(zip(urls, delivery.send(urls, None), strict=True), start=1):
        if result == delivery.INVALID:
            raise UsageError(
                f"{config.file}: Apprise does not understand URL {number} of alerts.urls ({mask(url)}).",
                "Compare it with the form that Apprise's documentation gives for that service.",
            )


def test_message(targets: list[Target], at: datetime) -> Alert:
    return _compose(targets, "info", "test alert", ["Alerts reach you. This is only a test."], "maintd status", at)


def raise_due(target: Target, db_status: DatabaseStatus, found: list[Problem], run: Run | None, at: datetime) -> None:
    """Put what is news into the outbox."""
    was_told = any(notice.told_at for notice in db_status.notices.values())
    db_status.notices = {problem.key: db_status.notices.get(problem.key, Notice(at)) for problem in found}
    status = problems.command(target, "status")
    repairs = [result for result in run.jobs if _repaired(result.job, result.status, result.figures)] if run else []
    if repairs and not db_status.unhealthy:
        db_status.outbox.append(_compose([target], "success", "repaired", [repairs[-1].summary], status, at))
    elif (
        was_told
        and not any(notice.told_at for notice in db_status.notices.values())
        and not _ripe(db_status, found, at)
    ):
        db_status.outbox.append(_compose([target], "success", "all clear", ["What was reported is over."], status, at))

    if due := _ripe(db_status, found, at):
        first = db_status.notices[due[0].key]
        title = due[0].title
        if first.told_at:
            title = f"still, after {units.span((at - first.since).total_seconds())}: {title}"
        # One message covers all that is open, which also keeps the reminders in step.
        told = [*due, *(problem for problem in found if problem not in due and db_status.notices[problem.key].told_at)]
        lines = [problems.sentence(problem) for problem in told]
        severity = "warning" if all(problem.kind in MILD for problem in due) else "failure"
        db_status.outbox.append(_compose([target], severity, title, lines, due[0].command, at))
        for problem in told:
            db_status.notices[problem.key].told_at = at
    db_status.outbox = [alert for alert in db_status.outbox if at - alert.raised_at < OUTBOX_AGE][-OUTBOX_SIZE:]


def _repaired(job: str, status: Status, figures: dict[str, object]) -> bool:
    return job == "repair" and status is Status.OK and "already_healthy" not in figures.values()


def _ripe(db_status: DatabaseStatus, found: list[Problem], at: datetime) -> list[Problem]:
    def is_ripe(problem: Problem) -> bool:
        notice = db_status.notices[problem.key]
        if notice.told_at and problem.kind in _ONCE:
            return False
        if notice.told_at:
            return abs(at - notice.told_at) >= (MILD_REMINDER if problem.kind in MILD else REMINDER)
        return abs(at - notice.since) >= PATIENCE.get(problem.kind, timedelta())

    return [problem for problem in found if is_ripe(problem)]


def _digest(url: str) -> str:
    return hashlib.sha256(url.encode(errors="replace")).hexdigest()[:8]


def note_test(target: Target, results: Mapping[str, str]) -> None:
    """Keep for `status` which URLs have failed a test."""

    def note(db_status: DatabaseStatus) -> None:
        db_status.failed_urls = [_digest(url) for url in target.alerts.urls if results[url] != delivery.SENT]

    history.update(target, note)


def failed_test(target: Target, db_status: DatabaseStatus) -> list[str]:
    """The URLs that have, as far as they are still set."""
    return [url for url in target.alerts.urls if _digest(url) in db_status.failed_urls]


def _is_due(alert: Alert, at: datetime) -> bool:
    wait = min(FIRST_RETRY * (1 << min(max(alert.attempts - 1, 0), 10)), SLOWEST_RETRY)
    return alert.attempted_at is None or abs(at - alert.attempted_at) >= wait


def send_due(target: Target, db_status: DatabaseStatus) -> None:
    """Deliver the outbox, oldest first, so that no URL hears "repaired" before "damaged"."""
    if not any(_is_due(alert, now()) for alert in db_status.outbox):
        return
    claimed: list[Alert] = []

    def claim(current: DatabaseStatus) -> None:
        if any(_is_due(alert, now()) for alert in current.outbox):
            claimed.extend(current.outbox)
        for alert in claimed:
            alert.attempts += 1
            alert.attempted_at = now()

    history.update(target, claim)
    _deliver(claimed, target.alerts.urls)

    def settle(current: DatabaseStatus) -> None:
        tried = {alert.id: alert for alert in claimed}
        current.outbox = [tried.get(alert.id, alert) for alert in current.outbox]
        reached = {digest for alert in claimed for digest in alert.delivered_to}
        current.failed_urls = [digest for digest in current.failed_urls if digest not in reached]
        if not target.alerts.some_left_out:  # else a maintd that has their secrets is still to serve those
            everywhere = set(map(_digest, target.alerts.urls))
            current.outbox = [alert for alert in current.outbox if not everywhere <= set(alert.delivered_to)]

    history.update(target, settle)


def _deliver(outbox: list[Alert], urls: Sequence[str]) -> None:
    """An alert that a service refuses again and again holds back no other: it is given up once the next arrives."""
    failing: set[str] = set()
    passed_over: dict[str, Alert] = {}
    for alert in outbox:
        waiting = [url for url in urls if _digest(url) not in alert.delivered_to and url not in failing]
        for url, result in zip(waiting, delivery.send(waiting, alert), strict=True):
            if result == delivery.SENT:
                alert.delivered_to.append(_digest(url))
                log.info("alert.sent", title=alert.title, url=mask(url))
                if refused := passed_over.pop(url, None):
                    refused.delivered_to.append(_digest(url))
                continue
            log.warning("alert.failed", title=alert.title, url=mask(url), reason=result, attempts=alert.attempts)
            if alert.attempts > TRIES_IN_ORDER and url not in passed_over:
                passed_over[url] = alert
            else:
                failing.add(url)
