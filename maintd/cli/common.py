"""What every command shares: its options, its databases, and the way it ends."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click
import structlog
from rich.console import Console

from maintd.cli import output
from maintd.cli.terminal import TerminalControl
from maintd.config import Config, discovery, hints, load
from maintd.config.settings import Target
from maintd.daemon import signals
from maintd.errors import Exit, MaintdError, StoppedError, UsageError, worst_exit
from maintd.model import Run

dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")


class Invocation:
    def __init__(self, config_file: Path | None, databases: Sequence[Path], *, as_json: bool) -> None:
        self.config_file = config_file
        self.databases = databases
        self.json = as_json
        self._control: TerminalControl | None = None

    @functools.cached_property
    def config(self) -> Config:
        return load(self.config_file, self.databases)

    @functools.cached_property
    def targets(self) -> list[Target]:
        config = self.config
        for missing in config.missing_secrets:
            structlog.get_logger().warning("config.secret_missing", message=f"Going on without it: {missing.cause}")
        usual = discovery.hermes_home() / discovery.STORE
        if config.targets:
            return config.targets
        # On a new machine the store is not there yet, but its backups are.
        if not config.target_for(usual).managed:
            raise UsageError("There is no database to manage: Hermes's has been removed.", "Run `maintd add`.")
        if config.discover and (config.backup.offsite or config.backup.dir):
            return [config.target_for(usual)]
        reason = f"{usual} does not exist" if config.discover else f"{config.file} says discover = false and lists none"
        raise UsageError(
            f"There is no database to manage: {reason}.",
            "`maintd add` finds those of known applications, and `maintd add PATH` any other. Or name one with --db.",
        )

    def one_target(self) -> Target:
        if len(self.targets) > 1:
            paths = ", ".join(f"{target.name} ({target.path})" for target in self.targets)
            raise UsageError(f"This works on one database, and there are several: {paths}.", "Choose with --db.")
        return self.targets[0]

    @property
    def control(self) -> TerminalControl:
        """From the first use on, SIGTERM and SIGINT ask the work to stop instead of killing it."""
        if self._control is None:
            self._control = TerminalControl()
            signals.stop_or_exit(self._control.stop, self._last_words)
        return self._control

    def _last_words(self) -> None:
        self.clear_progress()
        output.fail(StoppedError(), as_json=self.json)

    def clear_progress(self) -> None:
        if self._control:
            self._control.clear()

    def emit(self, document: object, render: Callable[[Console], None]) -> None:
        """Print the command's one result: `document` with --json, else what `render` draws."""
        self.clear_progress()
        if self.json:
            output.print_json(document)
        else:
            output.print_for_people(render)

    def aim(self, error: MaintdError) -> None:
        """Point the commands that it suggests at our database, if we have got as far as knowing which."""
        if len(targets := vars(self).get("targets", ())) == 1:
            hints.aim_error(error, targets[0])

    def exit(self, code: Exit) -> NoReturn:
        raise click.exceptions.Exit(code)

    def finish(
        self, runs: list[Run], render_run: Callable[[Console, Run], None] = output.render_run, notes: Sequence[str] = ()
    ) -> NoReturn:
        """`notes` are about no one run."""

        def render(console: Console) -> None:
            output.each(runs, render_run)(console)
            for note in notes:
                console.print(f"\n{note}")

        code = worst_exit([run.exit_code for run in runs])
        self.emit({"runs": runs, "exit_code": code} | ({"notes": notes} if notes else {}), render)
        self.exit(code)


def common_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --config, --db and --json, and pass them to the command as `invocation`."""
    path = click.Path(path_type=Path, readable=False)

    @click.option("--config", "config_file", type=path, metavar="FILE", help="The configuration file.")
    @click.option("--db", "databases", type=path, multiple=True, help="Only this one, by path or name. Repeatable.")
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
    @functools.wraps(command)
    def with_invocation(config_file: Path | None, databases: Sequence[Path], as_json: bool, **options: Any) -> None:
        invocation = Invocation(config_file, databases, as_json=as_json)
        try:
            command(invocation=invocation, **options)
        except MaintdError as error:
            invocation.aim(error)
            raise
        finally:
            invocation.clear_progress()

    return with_invocation
