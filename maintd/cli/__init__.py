"""The command line: parse, call, print. This is the one place where an error becomes a message and an exit code."""

import errno
import gc
import sys
from collections import UserDict
from pkgutil import resolve_name
from typing import Any, NoReturn

import click

from maintd import __version__
from maintd.base import startup, umask
from maintd.errors import Exit, MaintdError, StoppedError, UsageError

# Imported on use, so that no command pays for another's libraries.
COMMANDS: dict[str, str] = {
    "accept": "maintd.cli.recover:accept",
    "add": "maintd.cli.adding:add",
    "alerts": "maintd.cli.settings:alerts",
    "archive": "maintd.cli.archive:archive",
    "backups": "maintd.cli.backups:backups",
    "check": "maintd.cli.maintain:check",
    "config": "maintd.cli.settings:config",
    "daemon": "maintd.cli.service:daemon",
    "demo": "maintd.cli.demo:demo",
    "diff": "maintd.cli.past:diff",
    "doctor": "maintd.cli.doctor:doctor",
    "find": "maintd.cli.find:find",
    "forget": "maintd.cli.forget:forget",
    "history": "maintd.cli.status:history",
    "import-transcripts": "maintd.cli.archive:import_transcripts",
    "install": "maintd.cli.service:install",
    "log": "maintd.cli.past:log",
    "mcp": "maintd.cli.mcp:mcp",
    "remove": "maintd.cli.adding:remove",
    "repair": "maintd.cli.recover:repair",
    "restore": "maintd.cli.recover:restore",
    "revert": "maintd.cli.changes:revert",
    "run-now": "maintd.cli.maintain:run_now",
    "size": "maintd.cli.doctor:size",
    "snapshot": "maintd.cli.snapshot:snapshot",
    "sql": "maintd.cli.past:sql",
    "status": "maintd.cli.status:status",
    "undelete": "maintd.cli.changes:undelete",
    "undo": "maintd.cli.recover:undo",
    "uninstall": "maintd.cli.service:uninstall",
}

_NEXT_STEPS = {
    errno.ENOSPC: "Free some space and try again.",
    errno.EDQUOT: "Free some space and try again.",
    errno.EROFS: "Make that filesystem writable, or choose another folder.",
    errno.EACCES: "Check its owner and permissions.",
    errno.EPERM: "Check its owner and permissions.",
}
HELP = """\
Usage: maintd COMMAND [--db PATH] [--config FILE] [--json] [OPTIONS]
Keep a live SQLite database backed up, small and writable.

Everyday commands:
  add       Find databases, and start protecting them
  status    How each database stands, and how far back it can go
  log       When what changed, or every version of one row
  diff      What differs between two times:     maintd diff --rows '1h ago'
  sql       Query the past:                     maintd sql --at 14:05 QUERY
  find      Find a text in any copy:            maintd find tax return
  revert    Take back edits, keep later work:   maintd revert --since 14:05
  undelete  Put back what was deleted, keep later work
  restore   Bring back a session, a moment, a snapshot or a machine
  snapshot  Take a named backup, as before an upgrade
  run-now   Back up, archive and delete old sessions, and shrink

More commands, each with its own --help:
  Look      check, doctor, size, history, backups, archive, demo
  Mend      repair, undo, accept, import-transcripts, forget
  Set up    install, uninstall, remove, config, alerts, daemon, mcp

Exit codes: 0 done or healthy, 1 a job failed, 2 usage or configuration,
3 the database needs attention, 75 busy. `maintd --version` gives the version.
"""
"""Every command, the everyday ones first, on one screen of 80 by 24."""


class _ImportedOnUse(UserDict[str, Any]):
    def __init__(self, places: dict[str, str]) -> None:
        self.data = places

    def __getitem__(self, name: str) -> Any:
        startup.load(self.data[name].partition(":")[0])
        return resolve_name(self.data[name])


class _Commands(click.Group):
    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(HELP)


@click.group(
    "maintd",
    cls=_Commands,
    commands=_ImportedOnUse(COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="maintd %(version)s")
def group() -> None:
    from maintd.report import log

    log.setup()


def main() -> NoReturn:
    umask.restrict()
    try:
        code = group.main(prog_name="maintd", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        code = Exit.USAGE
    except Exception as error:  # noqa: BLE001 (a traceback could quote a row, and helps no user)
        from maintd.cli import output

        code = output.fail(_explain(error), as_json="--json" in sys.argv[1:])
    gc.freeze()  # or Python would search everything for garbage once more on its way out
    sys.exit(int(code) if isinstance(code, int) else 0)


def _explain(error: Exception) -> MaintdError:
    if isinstance(error, MaintdError):
        return error
    if isinstance(error, click.Abort):
        return StoppedError()
    if isinstance(error, click.ClickException):
        context = error.ctx if isinstance(error, click.UsageError) else None
        return UsageError(
            error.format_message().strip(), f"See `{context.command_path if context else 'maintd'} --help`."
        )
    if isinstance(error, OSError) and error.strerror:
        cause = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG):
            return UsageError(cause, "Check the path.")
        return MaintdError(cause, _NEXT_STEPS.get(error.errno or 0, "Run `maintd doctor`."))

    from maintd.report.log import crash_fields

    crash = crash_fields(error)
    return MaintdError(
        f"maintd met an unexpected {crash['error']} at {' < '.join(reversed(crash['where'][-3:]))}.",
        crash.get("traceback", "Run `maintd check`, and please report this. MAINTD_DEBUG=1 shows the details."),
    )
