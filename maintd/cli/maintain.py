"""run-now and check."""

import click

from maintd import runner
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
