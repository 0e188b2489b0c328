"""`mcp`, and its registration with the agent, which `install` offers too."""

import os
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from maintd import state
from maintd.cli import output
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.config import discovery, hints
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import Exit, MaintdError, UsageError
from maintd.mcp import protocol
from maintd.mcp.tools import Tools

ASKING_HOME = "MAINTD_ASKING_HOME"
"""Hermes fills it in. A profile that is cloned gets its model's entry too, and must not be served by it."""


@click.command()
@click.option(
    "--register", is_flag=True, help="Do not serve: add this server to the config.yaml of each Hermes profile."
)
@dry_run_option
@common_options
def mcp(invocation: Invocation, register: bool, dry_run: bool) -> None:
    """Let an agent search and read what was pruned from its store.

    A read-only MCP server on standard input and output, for Hermes to start. It never shows what a person
    deleted or had forgotten. Whoever may talk to the agent can have it search all the rest.
    """
    if register:
        lines, code = registered(invocation, invocation.targets, agreed=True, dry_run=dry_run)
        if not lines:
            raise UsageError("None of these databases is a Hermes store.", "Choose one with --db.")
        document = {"recall": lines, "dry_run": dry_run, "exit_code": code}
        invocation.emit(document, lambda console: console.print(output.lines(*lines), soft_wrap=True))
        invocation.exit(code)
    if dry_run:
        raise UsageError("--dry-run applies only to --register.", "The server itself changes nothing.")
    tools = Tools(_own_store(invocation), Control())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        protocol.serve(tools.by_name(), sys.stdin.buffer, sys.stdout.buffer, tools.load_ahead)
    except (KeyboardInterrupt, BrokenPipeError):  # the client has gone
        pass
    finally:
        tools.close()


def _own_store(invocation: Invocation) -> Target:
    """Hermes does not tell a server its profile, so where there are several stores none is guessed."""
    if invocation.databases:
        target = invocation.one_target()
    elif os.environ.get("HERMES_HOME", "").strip() or not invocation.config.targets:
        target = invocation.config.target_for(discovery.hermes_home() / discovery.STORE)
    elif sum(store.exists() for store in discovery.hermes_stores()) > 1:
        raise UsageError("Hermes has several profiles, and a server is for one.", "Run `maintd mcp --register`.")
    else:
        target = invocation.one_target()
    if not (target.path.exists() or target.state_dir.exists()):
        raise UsageError(f"{target.path} does not exist.", "Name the agent's store with --db.")
    asking = Path(os.environ.get(ASKING_HOME, ""))
    if asking.parent.name == "profiles" and os.path.realpath(asking / discovery.STORE) != os.path.realpath(target.path):
        raise UsageError(
            f"The profile {asking.name} has started the server of another store, {target.path}.",
            f"Run `maintd mcp --register --db {shlex.quote(str(asking / discovery.STORE))}`.",
        )
    return target


def registered(
    invocation: Invocation, targets: Sequence[Target], *, agreed: bool | None, dry_run: bool = False
) -> tuple[list[str], Exit]:
    """Register the server for each store that has an agent. With `agreed` unknown it asks. Returns what to say."""
    from maintd import apps
    from maintd.daemon import installation

    lines, code = [], Exit.OK
    for target in targets if agreed is not False else ():
        command = [*installation.program(), "mcp", "--db", str(target.path)]
        command += ["--config", str(target.config_file)] if target.config_file else []
        places = {name: os.environ[name] for name in installation.XDG_FOLDERS if os.environ.get(name)}
        environment, is_wanted = places | {ASKING_HOME: "${HERMES_HOME}"}, bool(agreed)
        try:
            entry = apps.server_entry(target.path, state.load(target).schema, command, environment)
            if entry is None:
                continue
            question = (
                f"Let the agent of {target.name} search the conversations that maintd prunes? Whoever may talk to it "
                f"can then ask for any of them. This adds an entry to {entry.file}."
            )
            if entry.is_current:
                lines.append(f"{entry.file} already lets the agent recall what is pruned.")
            elif dry_run:
                lines.append(f"Would add the server to {entry.file}.")
            elif is_wanted := agreed or entry.exists or invocation.control.confirm(question):
                entry.save()
                lines.append(f"Added the server to {entry.file}. Hermes needs its `mcp` extra, and a restart.")
            else:
                lines.append(
                    hints.aimed("To let the agent recall what is pruned, run `maintd mcp --register`.", target)
                )
        except (MaintdError, OSError) as error:
            said = str(error) if isinstance(error, MaintdError) else f"{error.filename}: {error.strerror}."
            lines.append(hints.aimed(f"Recall was not set up for {target.name}. {said}", target))
            code = Exit.FAILED if is_wanted else code
    return lines, code
