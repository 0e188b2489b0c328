"""How far the points are behind the database, here and off-site, and why. Only those who capture and send write it.

Each note's modification time is the moment up to which that copy is known to be whole, so moving it on costs no flush.
"""

import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, get_args

import msgspec

from maintd.base import files
from maintd.base.clock import now
from maintd.config.settings import Target
from maintd.errors import AttentionError, DeferredError, MaintdError

Place = Literal["local", "offsite"]
_EPOCH = datetime.fromtimestamp(0, UTC)


class Lag(msgspec.Struct, kw_only=True):
    current_at: datetime | None = None
    """All that was committed before this is in a point."""
    interval_s: float | None = None
    """Set while the configured interval would cost too much."""
    trouble: str | None = None
    kind: Literal["refused", "attention", "failed"] | None = None
    """Refused: this database cannot be captured. Attention: damage, missing history or an unsafe holder."""
    since: datetime | None = None
    """When the trouble began."""


def read(target: Target, place: Place) -> Lag | None:
    """None if nobody has tried yet."""
    with suppress(OSError, msgspec.DecodeError, UnicodeError), _file(target, place).open("rb") as file:
        lag = msgspec.json.decode(file.read(), type=Lag)
        seconds = os.fstat(file.fileno()).st_mtime
        lag.current_at = _EPOCH + timedelta(seconds=seconds) if seconds else None
        return lag
    return None


def caught_up(target: Target, place: Place, at: datetime, interval_s: float | None = None) -> None:
    _write(target, place, Lag(interval_s=interval_s), at)


def fell_behind(target: Target, place: Place, error: MaintdError) -> None:
    before, lag = read(target, place) or Lag(), Lag(trouble=str(error), kind="failed")
    if isinstance(error, DeferredError | AttentionError):
        lag.kind = "refused" if isinstance(error, DeferredError) else "attention"
    lag.since = before.since if before.kind == lag.kind else now()
    _write(target, place, lag, before.current_at)


def clear_partials(target: Target) -> None:
    """What a crash left. A note that is being written just now is lost, and written again the next time."""
    for place in get_args(Place):
        files.partial_of(_file(target, place)).unlink(missing_ok=True)


def _write(target: Target, place: Place, lag: Lag, current_at: datetime | None) -> None:
    file, data, seconds = _file(target, place), msgspec.json.encode(lag), current_at.timestamp() if current_at else 0
    with suppress(OSError):  # a full disk is no reason to stop capturing
        if file.exists() and file.read_bytes() == data:
            os.utime(file, (seconds, seconds))
            return
        files.make_folder(file.parent)
        with files.publishing(file) as partial:
            partial.write_bytes(data)
            os.utime(partial, (seconds, seconds))


def _file(target: Target, place: Place) -> Path:
    return target.state_dir / f"points-{place}.json"
