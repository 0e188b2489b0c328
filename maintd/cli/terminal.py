"""Progress bars and questions, where a person is watching."""

import signal
import sys
from contextlib import suppress

import click
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from maintd.cli.output import PlainConsole
from maintd.control import Control
from maintd.daemon.signals import STOP_SIGNALS
from maintd.errors import StoppedError
from maintd.report.log import printable


class TerminalControl(Control):
    def __init__(self) -> None:
        super().__init__()
        self._bar: tuple[Progress, TaskID] | None = None

    def step(self, name: str, total: float | None = None) -> None:
        super().step(name, total)
        if not sys.stderr.isatty():
            return
        if self._bar:
            progress, task = self._bar
            progress.remove_task(task)
        else:
            columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
            console = PlainConsole(stderr=True)
            progress = Progress(*columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False)
            progress.start()
        self._bar = progress, progress.add_task(name, total=total)

    def advance(self, amount: float) -> None:
        if bar := self._bar:
            # Another thread may have begun the next step meanwhile.
            with suppress(KeyError):
                bar[0].advance(bar[1], amount)
        super().advance(amount)

    def clear(self) -> None:
        """Take the bar down. The next step brings it back."""
        bar, self._bar = self._bar, None
        if bar:
            bar[0].stop()

    def confirm(self, question: str) -> bool:
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            return False
        self.clear()
        # No work is under way, so a signal may end the wait at once.
        handlers = {number: signal.signal(number, signal.default_int_handler) for number in STOP_SIGNALS}
        try:
            click.echo(f"{printable(question)} [y/N] ", nl=False, err=True)
            return sys.stdin.readline().strip().lower() in ("y", "yes")
        except KeyboardInterrupt:
            raise StoppedError from None
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
