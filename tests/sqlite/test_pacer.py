"""The pauses between slices."""

from itertools import accumulate

from maintd.sqlite.pacer import pause_after

SLEEPS_MS = (1, 2, 5, 10, 15, 20, 25, 25, 25, 50, 50, *[100] * 9)
"""Those of SQLite's busy handler."""


def test_a_writer_that_waited_for_any_part_of_a_slice_wakes_within_the_pause():
    tries_ms = list(accumulate(SLEEPS_MS))
    for held_ms in range(1, 1001):
        asleep_ms = max(min(at for at in tries_ms if at >= waited) - waited for waited in range(1, held_ms + 1))
        assert pause_after(held_ms / 1000) * 1000 >= asleep_ms + 5, held_ms
