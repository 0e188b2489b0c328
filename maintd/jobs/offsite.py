"""Bringing the mirror up to date. It needs neither the database nor its run lock."""

from maintd.base import units
from maintd.errors import BusyError, MaintdError
from maintd.jobs import reporting
from maintd.model import JobResult, Run, Status
from maintd.repository import lag
from maintd.repository.copy import SENT, Kind
from maintd.repository.mirror import Shipment
from maintd.repository.repository import Repository
from maintd.visit import Visit


def run(visit: Visit) -> JobResult:
    repository = visit.repository
    if not visit.target.backup.offsite:
        return JobResult(status=Status.SKIPPED, summary="backup.offsite is not set.")
    mirror = repository.mirror
    if visit.dry_run:
        return JobResult(summary=f"Would copy new backups, archives and points to {mirror.remote}.")
    repository.require_disk()
    if not (repository.exists and any(copy.good for copy in repository.local(*SENT))):
        return JobResult(status=Status.SKIPPED, summary="There is no good backup to copy yet.")
    shipment = send(repository, SENT, thorough=True, run=visit.run)

    whole = [copy for copy in shipment.sent if copy.kind != "points"]
    there = [copy for copy in mirror.sent() if copy.kind != "points"]
    rotated = sum(copy.kind != "points" for copy in shipment.removed)
    summary = f"Sent and read back {units.count(len(whole), 'file')} ({units.size(shipment.sent_bytes)})"
    summary += f"; {len(there)} kept on {mirror.remote}" + (f", {rotated} rotated away." if rotated else ".")
    if shipment.refusal:
        summary += f" What is due to go there stays, for the remote's own rules to remove. {shipment.refusal}"
    readable = sum(not file.encrypted for copy in there for file in copy.offsite)
    if visit.target.backup.encrypt_to and readable:
        summary += f" Only there, and still unencrypted: {units.count(readable, 'file')}."
    if repository.local("secrets") and not mirror.transfer.encrypts:
        summary += " The application's keys stay here: they are sent only encrypted. See `maintd config offsite`."
    figures = {"sent": len(whole), "sent_bytes": shipment.sent_bytes, "kept": len(there), "rotated": rotated}
    return JobResult(summary=summary, figures=figures)


def send(
    repository: Repository, kinds: tuple[Kind, ...], *, thorough: bool, patience_s: float = 60, run: Run | None = None
) -> Shipment:
    """Raises unless all has arrived. Either way `status` learns how far the off-site points reach."""
    target = repository.target
    local = lag.read(target, "local")
    try:
        with repository.mirror.locked(patience_s):
            shipment = repository.mirror.send(kinds, thorough=thorough)
            if run or reporting.is_due(target):
                reporting.send(repository, run, shipment.troubles)
        if shipment.troubles:
            raise MaintdError(" ".join(shipment.troubles[:3]))
    except BusyError:
        raise
    except MaintdError as error:
        if local:
            lag.fell_behind(target, "offsite", error)
        raise
    if local and local.current_at:
        lag.caught_up(target, "offsite", local.current_at)
    return shipment
