"""run-now, check and demo."""

import click

from maintd import runner
from maintd.cli import output
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.model import JOBS

wait_option = click.option(
    "--wait",
    type=click.FloatRange(0),
    default=runner.WAIT_S,
    metavar="SECONDS",
    show_default=True,
    help="How long to wait for another maintd that is at work on the database.",
)


@click.command("run-now")
@click.argument("jobs", nargs=-1, type=click.Choice((*JOBS, "capture")), metavar="[JOB]...")
@wait_option
@dry_run_option
@common_options
def run_now(invocation: Invocation, jobs: tuple[str, ...], wait: float, dry_run: bool) -> None:
    """Run the maintenance jobs once, beside the running application. This deletes what has expired.

    Hermes sessions that have been idle for longer than prune.older_than (60 days by default) move to an archive,
    where Hermes no longer finds them. See first with --dry-run.

    The jobs go in the order backup, prune, fts, checkpoint, vacuum, truncate; all of them unless you name some.
    Naming prune brings backup with it. The job capture, which stores one point as the daemon does every few
    seconds, runs only when named, and first.
    """
    control, runs = invocation.control, []
    others = tuple(job for job in jobs or JOBS if job != "capture")
    for target in invocation.targets:
        if "capture" in jobs:
            runs.append(runner.run(target, control, "capture", dry_run=dry_run))
        if others:
            runs.append(runner.run_jobs(target, control, others, dry_run=dry_run, wait_s=wait))
    invocation.finish(runs)


@click.command()
@click.option("--quick", is_flag=True, help="Only the probe, which the daemon runs every minute.")
@wait_option
@common_options
def check(invocation: Invocation, quick: bool, wait: float) -> None:
    """Diagnose the database, and change nothing. Exits 3 if it needs attention."""
    invocation.finish([runner.check(t, invocation.control, quick=quick, wait_s=wait) for t in invocation.targets])


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def demo(as_json: bool) -> None:
    """Maintain, damage, heal and undelete from a sample store in a temporary folder, beside a live writer."""
    from rich.console import Console

    from maintd.demo import story

    invocation = Invocation(None, [], as_json=as_json)

    def tell(news: story.News) -> None:
        def render(console: Console) -> None:
            if isinstance(news, str):
                console.print(news)
            else:
                output.render_run(console, news)
            console.line()

        if not as_json:
            invocation.emit(None, render)

    try:
        outcome = story.play(invocation.control, tell)
    finally:
        invocation.clear_progress()
    if as_json:
        output.print_json(outcome)
    invocation.exit(outcome.exit_code)
