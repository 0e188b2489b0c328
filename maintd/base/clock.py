"""The one clock."""

from datetime import UTC, datetime

_EPOCH = datetime.fromtimestamp(0, UTC)


def now() -> datetime:
    """A plain datetime even under a frozen clock, whose subclass msgspec would refuse to encode."""
    return _EPOCH + (datetime.now(UTC) - _EPOCH)
