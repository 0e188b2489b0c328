"""Cron lines for APScheduler, whose own parser takes weekday 0 for Monday and fires twice in autumn."""

from datetime import datetime

from apscheduler.triggers.base import BaseTrigger

from maintd.config import cron


class CronTrigger(BaseTrigger):  # type: ignore[misc]
    def __init__(self, expression: str, timezone: str | None) -> None:
        self.expression = expression
        self.timezone = timezone

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return cron.next_slot(self.expression, self.timezone, max(now, previous_fire_time or now))
