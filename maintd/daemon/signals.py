"""Signals, handled in a thread of their own.

Python runs a handler only when the main thread returns from C, which one SQLite statement can put off for minutes.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from maintd.errors import Exit

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
LAST_SEND_S = 25.0
"""How much longer a daemon that is stopped may take to send its last points."""
GRACE_S = 4.0


def handle(actions: Mapping[signal.Signals, Callable[[], object]]) -> None:
    """Call from the main thread, once."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in actions:
        signal.signal(number, lambda *_: None)

    def dispatch() -> None:
        while True:
            if action := actions.get(signal.Signals(os.read(reading, 1)[0])):
                action()

    threading.Thread(target=dispatch, name="signals", daemon=True).start()


@contextmanager
def left_to_child(terminate: Callable[[], object]) -> Iterator[None]:
    """While we wait for a user's program, it decides when to end. A terminal gives it Ctrl-C by itself."""
    wakeup = signal.set_wakeup_fd(-1)
    before = signal.signal(signal.SIGTERM, lambda *_: terminate())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)


def stop_or_exit(stop: threading.Event, last_words: Callable[[], object] = lambda: None) -> None:
    """On SIGTERM or SIGINT set `stop`, and end the process if the work has not. Being killed anywhere is safe."""

    def insist() -> None:
        stop.set()
        time.sleep(GRACE_S)
        # In a thread, because a blocked standard error must not keep us alive.
        saying = threading.Thread(target=last_words, daemon=True)
        saying.start()
        saying.join(0.2)
        os._exit(Exit.BUSY)

    handle(dict.fromkeys(STOP_SIGNALS, insist))
