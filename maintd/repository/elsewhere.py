"""What only the remote holds. A search of this machine's copies must not deny it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from maintd.base import units
from maintd.errors import MaintdError
from maintd.points import Chain
from maintd.repository import makers, offsite, offsite_points, sources, timeline
from maintd.repository.catalog import Kind
from maintd.visit import Visit


def _chain_names(visit: Visit) -> set[str]:
    here = {chain.path.name for chain in timeline.log_of(visit.target).chains() if not chain.problem}
    return {chain.path.name for chain in offsite_points.chains(visit.target, visit.control)} - here


def chains(visit: Visit) -> Iterator[Chain]:
    """Newest first. Each is downloaded as it is asked for."""
    if names := _chain_names(visit):
        yield from (chain for chain in makers.chains(visit, None) if chain.path.name in names)


def unsearched(visit: Visit, kinds: Sequence[Kind] = offsite.KINDS, *, points: bool = True) -> str | None:
    """A sentence, unless the remote is known to hold no more than this machine."""
    counts = Counter[str]()
    try:
        for kind in kinds:
            counts[kind] = len(list(sources.find(visit, kind, places=["offsite"])))
        counts["point chain"] = len(_chain_names(visit)) if points else 0
    except MaintdError as error:
        visit.control.check()
        return f"The remote may hold more of {visit.target.name}, and could not be asked. {error.cause}"
    more = " and ".join(units.count(count, noun) for noun, count in (+counts).items())
    return f"Not searched: {more} of {visit.target.name} that only the remote has. Add --offsite." if more else None
