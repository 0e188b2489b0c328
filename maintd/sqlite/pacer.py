"""Keeps our writes short, and far enough apart that a waiting application gets in between."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from maintd.control import Control

WORK_S = 0.020
"""Work per slice. With its commit, a slice takes about 25 ms."""
PRIVATE_WORK_S = 1.0
STEP_BYTES = 256_000
"""Rows moved between two looks at the clock."""
TRIGGER_STEP_BYTES = STEP_BYTES // 10
"""Where search triggers fire: a trigram index costs about ten times as much as the rest of writing a row."""
WHOLE_STEPS = 8
"""What belongs together goes in one transaction if it takes no more steps than this, so nobody sees part of it."""
ROW_OVERHEAD_BYTES = 200

T = TypeVar("T")


def in_steps(sized: Iterable[tuple[T, int]], step_bytes: int) -> Iterator[list[T]]:
    """Items, each given with its size, in runs that just reach `step_bytes`. Reads no further than it must."""
    step, room = [], step_bytes
    for item, size in sized:
        step.append(item)
        room -= size
        if room <= 0:
            yield step
            step, room = [], step_bytes
    if step:
        yield step


def pause_after(held_s: float) -> float:
    """SQLite's busy handler sleeps longer the longer it has waited; the pause must outlast its next sleep."""
    if held_s > 1:
        return 1.1  # the application has given up once, and retries up to a second later
    if held_s > 0.22:
        return 0.105
    if held_s > 0.12:
        return 0.055
    return 0.030 if held_s > 0.033 else 0.025


class Pacer:
    def __init__(self, control: Control, *, gentle: bool = True) -> None:
        self._gentle = gentle
        self._control = control
        self._began = 0.0
        self._rest_until = 0.0

    def rest(self) -> None:
        self._control.sleep(self._rest_until - time.monotonic())

    def locked(self) -> None:
        self._began = time.monotonic()

    @property
    def has_time(self) -> bool:
        return time.monotonic() - self._began < (WORK_S if self._gentle else PRIVATE_WORK_S)

    def unlocked(self, *, alone: bool = False) -> None:
        """With nobody else there, there is nobody to pause for."""
        ended = time.monotonic()
        if self._gentle and not alone:
            self._rest_until = ended + pause_after(ended - self._began)
