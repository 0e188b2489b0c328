"""Which backups to keep. A pure decision, used for the local folder and the off-site one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, Protocol, TypeVar

from maintd.config.settings import BackupSettings


class Copy(Protocol):
    @property
    def created_at(self) -> datetime: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def good(self) -> bool: ...


C = TypeVar("C", bound=Copy)


@dataclass(frozen=True)
class Rotation(Generic[C]):
    keep: list[tuple[C, str]]
    """Each with its reason."""
    remove: list[C]


def rotate(
    newest_first: Sequence[C], settings: BackupSettings, pinned: Callable[[C], str | None] = lambda _: None
) -> Rotation[C]:
    """Days, weeks and months without a backup do not count, so a long pause, or a clock that jumps, costs no history.

    A copy for which `pinned` gives a reason stays, whatever the settings say.
    """
    good = [at for at, copy in enumerate(newest_first) if copy.good]
    if not good:
        return Rotation([(copy, "no good backup") for copy in newest_first], [])
    reasons: dict[int, str] = {}
    for reason, period, count in (
        ("monthly", "%Y-%m", settings.keep_monthly),
        ("weekly", "%G-%V", settings.keep_weekly),
        ("daily", "%Y-%j", settings.keep_daily),
    ):
        last_of: dict[str, int] = {}
        for at in good:
            last_of.setdefault(newest_first[at].created_at.strftime(period), at)
        reasons |= dict.fromkeys(list(last_of.values())[:count], reason)
    reasons |= dict.fromkeys(good[: settings.keep_last], "last")
    reasons[good[0]] = "newest"
    # A bad one takes nobody's place, but part of it may still be of use, so it stays while its neighbours do.
    reasons |= {at: "bad" for at in range(max(reasons)) if at not in good}
    pins = {at: why for at, copy in enumerate(newest_first) if (why := pinned(copy))}
    reasons |= pins

    def over_limit() -> bool:
        limit = settings.max_size_bytes
        return limit is not None and sum(newest_first[at].size_bytes for at in reasons) > limit

    for at in sorted(reasons, key=lambda at: (at in good, -at)):
        if at != good[0] and at not in pins and over_limit():
            del reasons[at]
    return Rotation(
        [(newest_first[at], reasons[at]) for at in sorted(reasons)],
        [copy for at, copy in enumerate(newest_first) if at not in reasons],
    )
