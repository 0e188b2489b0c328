"""`config init`, `config check`, `config show` and `alerts test`."""

import os
from importlib import resources

import click
from rich.console import Console
from rich.text import Text

from maintd.base import files, units
from maintd.base.clock import now
from maintd.cli import output
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.cli.offsite import offsite
from maintd.config import display, hints, source
from maintd.config.secrets import mask
from maintd.errors import Exit, UsageError
from maintd.report import alerts as alerting
from maintd.report import delivery


@click.group()
def config() -> None:
    """Write, check and show the configuration, and set up off-site copies."""


config.add_command(offsite)


@config.command()
@dry_run_option
@common_options
def init(invocation: Invocation, dry_run: bool) -> None:
    """Write a commented configuration file with the defaults.

    Each --db becomes a [[database]]. An existing file is never replaced. With --dry-run, prints the text instead.
    """
    file = (invocation.config_file or source.user_file()).expanduser().absolute()
    text = resources.files("maintd.config").joinpath("template.toml").read_text()
    for path in invocation.databases:
        text += display.database_entry({"path": display.written_path(path.expanduser().absolute())})
    if not dry_run:
        if os.path.lexists(file):
            raise UsageError(f"{file} exists already.", "Edit it, or move it away first.")
        files.make_folder(file.parent)
        files.publish(file, text.encode(errors="replace"))
    said = text.rstrip() if dry_run else f"Wrote {file}. Edit it, then run `maintd config check`."
    document = {"file": file, "text": text, "dry_run": dry_run}
    invocation.emit(document, lambda console: console.print(output.verbatim(said), soft_wrap=True))


@config.command()
@common_options
def check(invocation: Invocation) -> None:
    """Check the configuration, and list the databases that it covers.

    Also checks that each database and secret is there, and that Apprise understands each URL. Sends nothing.
    """
    loaded = invocation.config
    loaded.require_secrets()
    for target in loaded.targets:
        if not target.path.is_file():
            raise UsageError(
                f"The database {target.path} {'is not a file' if target.path.exists() else 'does not exist'}.",
                f"Correct the path or, if the file was lost, run `{hints.command(target, 'restore')}`.",
            )
    alerting.require_valid_urls(loaded)

    def render(console: Console) -> None:
        verdict = f"{loaded.file} is valid." if loaded.file else "There is no configuration file; the defaults apply."
        console.print(f"{verdict} Managing {units.count(len(loaded.targets), 'database')}.", soft_wrap=True)
        rows = output.table("", "", indent=2)
        for target in loaded.targets:
            rows.add_row(target.name, str(target.path))
        console.print(rows)

    databases = [{"name": target.name, "path": target.path} for target in loaded.targets]
    invocation.emit({"file": loaded.file, "valid": True, "databases": databases}, render)


@config.command()
@common_options
def show(invocation: Invocation) -> None:
    """Print the settings in force, with secrets masked."""
    loaded = invocation.config
    notes = [f"From {loaded.file}" if loaded.file else "The defaults: there is no configuration file"]
    notes += [f"Left out: {missing.cause}" for missing in loaded.missing_secrets]
    text = "".join(f"# {note}\n" for note in notes) + display.as_toml(loaded)
    document = {"file": loaded.file, "state_home": loaded.state_home} | display.as_document(loaded)
    invocation.emit(document, lambda console: console.print(output.verbatim(text), soft_wrap=True))


@click.group()
def alerts() -> None:
    """Try out the alerts."""


@alerts.command()
@dry_run_option
@common_options
def test(invocation: Invocation, dry_run: bool) -> None:
    """Send a test message to each alert URL, and ping each heartbeat URL.

    Exits 1 if any of them fails.
    """
    loaded = invocation.config
    loaded.require_secrets()
    scopes = loaded.targets if invocation.databases else loaded.scopes
    urls = list(dict.fromkeys(url for scope in scopes for url in scope.alerts.urls))
    heartbeats = list(dict.fromkeys(scope.alerts.heartbeat_url for scope in scopes if scope.alerts.heartbeat_url))
    if not urls and not heartbeats:
        raise UsageError("No alerts are set up.", "Set alerts.urls in the file that `maintd config init` writes.")
    message = None if dry_run else alerting.test_message(loaded.targets, now())
    results = [("alert", url, result) for url, result in zip(urls, delivery.send(urls, message), strict=True)]
    for target in () if dry_run else loaded.targets:
        alerting.note_test(target, {url: result for _, url, result in results})
    results += [("heartbeat", url, delivery.VALID if dry_run else delivery.ping(url)) for url in heartbeats]
    deliveries = [
        {"kind": kind, "url": mask(url), "ok": result in (delivery.SENT, delivery.VALID), "result": result}
        for kind, url, result in results
    ]
    code = Exit.OK if all(each["ok"] for each in deliveries) else Exit.FAILED

    def render(console: Console) -> None:
        rows = output.table("", "", "")
        for each in deliveries:
            said = Text(str(each["result"]), "green") if each["ok"] else Text(f"failed: {each['result']}", "bold red")
            rows.add_row(str(each["kind"]), str(each["url"]), said)
        console.print(rows)

    invocation.emit({"deliveries": deliveries, "exit_code": code}, render)
    invocation.exit(code)
