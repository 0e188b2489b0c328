"""The one way to a write. Each kind of work names what it needs, and gets no further until all of that holds."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from maintd.apps import base
from maintd.apps.permits import WHOLE, Operation, Permits
from maintd.errors import AttentionError, DeferredError
from maintd.health import continuity, incident, moment, pages, preflight
from maintd.health.diagnose import diagnose, refuse_on, verdict
from maintd.model import Harm
from maintd.sqlite import admission, holders, leftovers, reserved
from maintd.sqlite.pages import wal_is_foreign
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


@dataclass(frozen=True)
class _Needs:
    """All work needs holders that are safe."""

    history: bool = True
    """The file opens, and no history is missing from it."""
    sound_pages: bool = True
    """And then what a killed run left in the file is swept first."""
    own_wal: bool = False
    """For work that checks no pages: the WAL is not one that another file left behind."""
    mends_search: bool = False
    """It may go on where only a search index is damaged, and then keeps a raw copy as a repair does."""
    permit: Operation | None = None
    backup: bool = False
    """One that this run has verified."""
    raw_copy: bool = False
    lock: base.Work | None = None
    """The application's own, which keeps its upkeep and ours apart."""


_WORK = {
    "checkpoint": _Needs(sound_pages=False, own_wal=True),
    "prune": _Needs(permit=Operation.CHANGE_ROWS, backup=True, lock="prune"),
    "add rows": _Needs(permit=Operation.PUT_BACK, lock="prune"),
    # The one deletion that is meant to leave no copy.
    "forget": _Needs(permit=Operation.CHANGE_ROWS, lock="prune"),
    "rebuild": _Needs(mends_search=True, lock="rebuild"),
    "shrink": _Needs(lock="prune"),
    "vacuum": _Needs(permit=Operation.VACUUM, lock="prune"),
    "repair": _Needs(history=False, sound_pages=False, raw_copy=True, lock="repair"),
    "repair without a copy": _Needs(history=False, sound_pages=False, lock="repair"),
    # Its raw copy is taken under the write lock, when nothing more can change.
    "replace": _Needs(history=False, sound_pages=False),
}


def require(visit: Visit, work: str) -> None:
    """What can be asked before the work is planned. It takes no lock, and writes nothing."""
    needs = _WORK[work]
    if needs.history:
        refuse_on(preflight.look(visit))
        continuity.require_history(visit)
    else:
        refuse_on(preflight.unsafe_holders(visit.target))
    if needs.backup and visit.plain_backup is None:
        raise DeferredError("Nothing is pruned without a verified backup from this run.", "See the backup job.")
    if needs.own_wal:
        _require_own_wal(visit)
    if needs.sound_pages:
        if visit.record.incident:
            _require_healed(visit, but_for_search=needs.mends_search)
        pages.require_sound(visit, visit.layout())


def _require_own_wal(visit: Visit) -> None:
    """The proof reads every frame, so it is not sought for a WAL that is in use."""
    path = visit.target.path
    if visit.wal_is_as_found() and not holders.find(path) and wal_is_foreign(path):
        raise AttentionError(
            f"The WAL beside {path} belongs to another file, and a checkpoint would ruin the database.",
            "Run `maintd repair` before the application starts.",
        )


def _require_healed(visit: Visit, *, but_for_search: bool) -> None:
    """Upkeep would wipe the evidence. The application may have healed itself since, though."""
    diagnosis = diagnose(visit, quick=False)
    derived = all(finding.harm is Harm.SEARCH and not finding.rows_affected for finding in diagnosis.findings)
    if not diagnosis.healthy and not (but_for_search and derived):
        raise AttentionError(verdict(diagnosis))


@contextmanager
def writing(visit: Visit, work: str, objects: Iterable[str] = (WHOLE,)) -> Iterator[None]:
    """`objects` are those for which the work needs a permit."""
    needs, path = _WORK[work], visit.target.path
    require(visit, work)
    # A checkpoint moves pages as they are.
    if work != "checkpoint" and path.exists() and (reason := reserved.against_writing(path)):
        raise DeferredError(f"Nothing is written to {path}: {reason}.", "Backups and `maintd restore --to` work.")
    if needs.permit:
        Permits(visit.layout()).require(needs.permit, objects)
    with ExitStack() as stack:
        if needs.lock:
            stack.enter_context(preflight.app_of(visit).locking(path, needs.lock, visit.control))
        if needs.raw_copy or (needs.mends_search and visit.record.incident):
            incident.keep_raw_copy(visit)
        stack.enter_context(admission.admitted(path))
        if needs.sound_pages:
            sweep(visit)
        yield


def sweep(visit: Visit) -> None:
    """Remove our own objects, or only empty them while a change of schema has to wait."""
    with visit.db.read() as reader:
        if not leftovers.find(reader):
            return
        is_touchy = moment.minds_schema_changes(Schema.read(reader))
    leftovers.sweep(visit.db, lambda: not (is_touchy and holders.is_open(visit.target.path)))


def may_change_schema(visit: Visit) -> bool:
    """Whether that is sure to get none of the application's statements refused. Only mending damage may ignore it."""
    return not (moment.minds_schema_changes(visit.layout().stored) and holders.is_open(visit.target.path))
