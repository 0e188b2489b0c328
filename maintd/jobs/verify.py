"""`backups verify` and the daemon's monthly one: prove the copies good, heal what can be, and rehearse a restore."""

from maintd.base import units
from maintd.config import hints
from maintd.errors import Exit, MaintdError
from maintd.model import JobResult, Problem, Status
from maintd.repository.verify import Report, Verification, label
from maintd.restore import origins
from maintd.sqlite import raw
from maintd.sqlite.faults import SqliteError, explain
from maintd.visit import Visit

_PARTS = {
    "verify": ("the copies could not be verified", "backups verify"),
    "verify_offsite": ("the off-site copies failed verification", "backups verify --offsite --heal"),
    "verify_drill": ("a trial restore failed", "backups verify --drill"),
}


def everything(visit: Visit) -> JobResult:
    return run(visit, offsite=True, heal=True, drill=True)


def run(visit: Visit, *, offsite: bool, heal: bool, drill: bool) -> JobResult:
    """What no note on a copy can tell `status` is raised as a problem, until that part is done again."""
    repository, verification = visit.repository, Verification(visit.repository)
    has_remote, report = bool(visit.target.backup.offsite), verification.report
    try:
        verification.here()
    except (MaintdError, OSError, SqliteError) as error:
        failure = _unless_busy(visit, error)
        failed = JobResult(status=Status.FAILED, summary=str(failure), exit_code=failure.exit_code)
        _report(failed, visit, {"verify": str(failure)})
        return failed
    cut_short = None
    try:
        if has_remote and heal:
            verification.heal_here()
        if has_remote and offsite:
            verification.there(heal=heal)
    except (MaintdError, OSError) as error:
        cut_short = _unless_busy(visit, error)

    result, troubles = _of_this_machine(visit, report), {"verify": " ".join(report.unjudged[:3])}
    if has_remote and (offsite or heal):
        trouble = _add_remote(result, report, cut_short, offsite=offsite, heal=heal)
        if offsite:
            troubles["verify_offsite"] = trouble
    elif heal and report.bad:
        result.summary += " backup.offsite is not set, so there is nothing to heal from."
    if drill and repository.newest_backup():
        troubles["verify_drill"] = _drill(visit, result)
    if any(troubles.values()) or cut_short:
        result.status, result.exit_code = Status.FAILED, Exit.FAILED
    _report(result, visit, troubles)
    result.finished = cut_short is None
    return result


def _report(result: JobResult, visit: Visit, troubles: dict[str, str]) -> None:
    """By each part that was done, what is wrong with it, if anything."""
    for part, trouble in troubles.items():
        title, again = _PARTS[part]
        result.cleared.append(part)
        if trouble:
            result.raised.append(Problem("bad_copy", title, trouble, hints.command(visit.target, again), part))


def _unless_busy(visit: Visit, error: MaintdError | OSError | SqliteError) -> MaintdError:
    """Being kept waiting, or asked to stop, says nothing about the copies."""
    failure = explain(error, visit.scratch("verify.db") if isinstance(error, SqliteError) else visit.repository.place)
    if failure.exit_code is Exit.BUSY:
        raise failure
    return failure


def _of_this_machine(visit: Visit, report: Report) -> JobResult:
    backups, archives, chains = (
        sum(copy.kind == kind for copy in report.here) for kind in ("backup", "archive", "points")
    )
    bad = {label(copy): problem for copy, problem in report.bad.items()}
    result = JobResult(figures={"backups": backups, "archives": archives, "chains": chains, "bad": bad})
    if bad:
        advice = "Take a fresh backup with `maintd run-now backup`, and run `maintd doctor`."
        result.summary = " ".join([*bad.values(), advice])
    elif not (backups or chains):
        result.summary = f"There is no backup in {visit.repository.place}. Take one with `maintd run-now backup`."
    else:
        counts = f"{units.count(backups, 'backup')} and {units.count(archives, 'archive')}"
        points = f", read {units.count(chains, 'chain')} of points and checked the last point" if chains else ""
        counts += ", with the other files" if any(copy.kind == "files" for copy in report.here) else ""
        result.summary = f"Unpacked and checked {counts}{points}: all good."
        return result
    result.status, result.exit_code = Status.FAILED, Exit.FAILED
    return result


def _add_remote(result: JobResult, report: Report, cut_short: MaintdError | None, *, offsite: bool, heal: bool) -> str:
    """Returns what is wrong off-site."""
    result.figures |= {"healed": report.healed_here, "healed_offsite": report.healed_there}
    said, wrong = [], []
    if report.healed_here:
        said.append(f"Healed from off-site: {', '.join(report.healed_here)}.")
    if report.healed_there:
        said.append(f"Sent again: {', '.join(report.healed_there)}.")
    if report.bad_there:
        advice = "Delete them there once you need nothing of them." if heal else "Add --heal to replace them."
        wrong.append(f"Damaged or lost off-site: {', '.join(report.bad_there)}. {advice}")
    if report.gone:
        wrong.append(f"Lost off-site, and not on this machine either: {', '.join(report.gone)}.")
    wrong += report.unsent
    if cut_short:
        wrong.append(str(cut_short))
        result.figures["unfinished"] = True
    if offsite:
        bad = report.bad_there + report.gone
        result.figures |= {"offsite_read": report.read, "offsite_unread": report.unread, "offsite_bad": bad}
        if not wrong:
            said.append(f"Read {report.read:,} off-site: all good.")
        if report.unread:
            said.append(f"{report.unread:,} more there need their key or a newer maintd, or are in cold storage.")
    result.summary = " ".join([result.summary, *said, *wrong, *report.notes])
    return " ".join(wrong)


def _drill(visit: Visit, result: JobResult) -> str:
    """All that `restore` does, short of putting the store in place. Returns what went wrong."""
    backup, plain = visit.repository.newest_backup(), visit.scratch("verify.db")
    assert backup
    try:
        opened = visit.repository.open(backup, plain)
        origins.make_whole(visit, plain, opened.schema, opened.cuts_at_nul, search_settings=opened.search_settings)
    except (MaintdError, OSError, SqliteError) as error:
        failure = f"A trial restore of {backup.name} failed. {_unless_busy(visit, error)}"
        result.summary += f" {failure}"
        return failure
    result.figures |= {"drill": backup.name, "drill_bytes": raw.total_bytes(plain)}
    size = units.size(result.figures["drill_bytes"])
    result.summary += f" A trial restore of {backup.name} gave a store of {size} that passes the full check."
    return ""
