"""`backups verify`: every backup and archive, every byte of the points, and the database in the newest point."""

from maintd.base import units
from maintd.errors import BadCopyError, Exit
from maintd.model import JobResult, Status
from maintd.repository import sources, timeline, verify
from maintd.visit import Visit


def of_everything(visit: Visit) -> JobResult:
    log = timeline.log_of(visit.target)
    verdicts = log.verify(visit.control)
    if not verdicts:
        return verify.every_copy(visit)
    bad = {chain.path.name: problem for chain, problem in verdicts.items() if problem}
    if (point := log.find()) and not verdicts.get(point.chain):
        try:
            sources.open_copy(visit, point, visit.scratch("verify.db"))
        except BadCopyError as error:
            point.chain.set_verdict(error.cause)
            bad[point.chain.path.name] = error.cause
    result = verify.every_copy(visit)
    result.figures["chains"] = len(verdicts)
    result.figures["bad"] |= bad
    if bad:
        result.status, result.exit_code = Status.FAILED, Exit.FAILED
        result.summary += f" Points are bad: {' '.join(bad.values())} The next capture makes up for the newest."
    else:
        result.summary += (
            f" Read {units.count(len(verdicts), 'chain')} of points, and checked the last point: all good."
        )
    return result
