"""`backups verify` and the daemon's scrub: heal what can be healed, prove the rest good, and rehearse a restore."""

from collections.abc import Callable
from functools import partial

from maintd.base import units
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import Exit, MaintdError
from maintd.model import JobResult, Status
from maintd.repository import catalog, healing, proof, sources
from maintd.restore import origins
from maintd.sqlite import raw
from maintd.sqlite.faults import SqliteError, explain
from maintd.visit import Visit


def begin(target: Target, control: Control, *, offsite: bool, heal: bool, drill: bool) -> Callable[[Visit], JobResult]:
    """Do the part that involves the remote, and return the part that needs the run lock."""
    report = None
    if target.backup.offsite and (offsite or heal):
        report = healing.run(target, control, read_offsite=offsite, heal=heal)
    return partial(_finish, report=report, offsite=offsite, heal=heal, drill=drill)


def _finish(visit: Visit, *, report: healing.Report | None, offsite: bool, heal: bool, drill: bool) -> JobResult:
    """What no mark beside a copy can tell `status` goes into the figure `troubles`, until that part is done again."""
    visit.control.check()
    if report and report.failure and report.failure.exit_code is Exit.BUSY:
        raise report.failure
    result = _verify(visit)
    troubles = {"verify": ""} | result.figures.get("troubles", {})
    if report:
        trouble = _take_in(result, report, offsite, heal)
        if offsite:
            troubles["verify_offsite"] = trouble
    elif heal and result.figures.get("bad"):
        result.summary += " backup.offsite is not set, so there is nothing to heal from."
    if drill:
        troubles["verify_drill"] = _drill(visit, result)
    if any(troubles.values()) and result.exit_code is Exit.OK:
        result.status, result.exit_code = Status.FAILED, Exit.FAILED
    result.figures["troubles"] = troubles
    return result


def _verify(visit: Visit) -> JobResult:
    try:
        return proof.of_everything(visit)
    except (MaintdError, OSError, SqliteError) as error:
        failure = _unless_busy(visit, error)
    result = JobResult(status=Status.FAILED, summary=str(failure), exit_code=failure.exit_code)
    if catalog.backups(visit.target):
        result.figures["troubles"] = {"verify": str(failure)}
    return result


def _unless_busy(visit: Visit, error: MaintdError | OSError | SqliteError) -> MaintdError:
    """Being kept waiting, or asked to stop, says nothing about the copies."""
    failure = explain(error, visit.scratch("verify.db") if isinstance(error, SqliteError) else visit.target.backup_dir)
    if failure.exit_code is Exit.BUSY:
        raise failure
    return failure


def _take_in(result: JobResult, report: healing.Report, offsite: bool, heal: bool) -> str:
    """Returns what is wrong off-site."""
    result.figures |= {"healed": report.healed_here, "healed_offsite": report.healed_there}
    said, wrong = [], []
    if report.healed_here:
        said.append(f"Healed from off-site: {', '.join(report.healed_here)}.")
    if report.healed_there:
        said.append(f"Sent again: {', '.join(report.healed_there)}.")
    if report.bad:
        advice = "Delete them there once you need nothing of them." if heal else "Add --heal to replace them."
        wrong.append(f"Damaged or lost off-site: {', '.join(report.bad)}. {advice}")
    if report.gone:
        wrong.append(f"Lost off-site, and not on this machine either: {', '.join(report.gone)}.")
    if report.failure:
        wrong.append(str(report.failure))
        result.figures["unfinished"] = True
    if offsite:
        bad = report.bad + report.gone
        result.figures |= {"offsite_read": report.read, "offsite_unread": report.unread, "offsite_bad": bad}
        if not wrong:
            said.append(f"Read {report.read:,} off-site: all good.")
        if report.unread:
            said.append(f"{report.unread:,} more there cannot be judged without their key, or a newer maintd.")
    result.summary = " ".join([result.summary, *said, *wrong, *report.notes])
    return " ".join(wrong)


def _drill(visit: Visit, result: JobResult) -> str:
    """All that `restore` does, short of putting the store in place. Returns what went wrong."""
    if (backup := catalog.newest_good(visit.target)) is None:
        return ""
    plain = visit.scratch("verify.db")
    try:
        origin = sources.open_copy(visit, backup, plain)
        origins.make_whole(visit, plain, origin.schema, origin.cuts_at_nul, search_settings=origin.search_settings)
    except (MaintdError, OSError, SqliteError) as error:
        failure = f"A trial restore of {backup.path.name} failed. {_unless_busy(visit, error)}"
        result.summary += f" {failure}"
        return failure
    result.figures |= {"drill": backup.path.name, "drill_bytes": raw.total_bytes(plain)}
    size = units.size(result.figures["drill_bytes"])
    result.summary += f" A trial restore of {backup.path.name} gave a store of {size} that passes the full check."
    return ""
