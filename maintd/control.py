"""The two wires between long work and whoever started it: progress out, stop in."""

import threading

from maintd.errors import StoppedError


class Control:
    """Silent by itself. The command line subclasses it to draw progress bars and to ask questions."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.unattended = False
        """The daemon started the work, and not a person or their script."""

    def check(self) -> None:
        if self.stop.is_set():
            raise StoppedError

    def sleep(self, seconds: float) -> None:
        self.stop.wait(max(seconds, 0))
        self.check()

    def step(self, name: str, total: float | None = None) -> None:
        """Begin a named step. Being killed here, or anywhere else, must be harmless."""
        self.check()

    def advance(self, amount: float) -> None:
        """Count work towards the current step's total. Any thread may call it."""
        self.check()

    def confirm(self, question: str) -> bool:
        """Ask a person. Where there is none, the answer is no."""
        return False
