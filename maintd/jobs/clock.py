"""Telling a wall clock that jumped from time that passed. A clock set years ahead would expire everything."""

import time
from pathlib import Path

from maintd.base.units import MINUTE
from maintd.state import ClockReading, Record

TOLERANCE_S = 10 * MINUTE
DRIFT = 0.001


def read() -> ClockReading:
    """CLOCK_BOOTTIME counts suspend; so does CLOCK_MONOTONIC on macOS."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        boot_id = ""
    return ClockReading(time.time(), time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)), boot_id)


def jumped(before: ClockReading, after: ClockReading) -> bool:
    wall, real = after.wall_s - before.wall_s, after.since_boot_s - before.since_boot_s
    if before.boot_id != after.boot_id or real < 0:
        return wall < -TOLERANCE_S  # the machine may have been off for any length of time
    return abs(wall - real) > TOLERANCE_S + DRIFT * real


def observe(record: Record) -> None:
    reading = read()
    if record.clock and jumped(record.clock, reading):
        record.clock_jumped = True
    record.clock = reading


def take_jump(record: Record) -> bool:
    """Whether the clock has jumped since this was last asked."""
    observe(record)
    has_jumped, record.clock_jumped = record.clock_jumped, False
    return has_jumped
