"""Where a finished Run goes: log, history, alerts, metrics."""

from maintd.config.settings import Target
from maintd.model import Run


def publish(target: Target, run: Run | None) -> None:
    """Record and announce a run. Without one, do only what is due: reminders, retries, the heartbeat. Never raises."""
    # Every command imports this package for its logs, and most need none of the rest.
    from maintd.report import publisher

    publisher.publish(target, run)
