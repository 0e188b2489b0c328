"""`config offsite`: a key, a round trip, the settings and the recovery sheet."""

import os
import shlex
import socket
import uuid
from pathlib import Path

import click
from rich.console import Console

from maintd.base import files
from maintd.base.clock import now
from maintd.cli import output
from maintd.cli.adding import ask, tell_daemon, yes_option
from maintd.cli.common import Invocation, common_options, dry_run_option
from maintd.config import display, editing, load, secrets
from maintd.config.editing import SettingsFile
from maintd.config.settings import Access
from maintd.control import Control
from maintd.daemon import installation
from maintd.errors import Exit, MaintdError, UsageError
from maintd.repository import encryption
from maintd.restore.new_machine import visiting_remote

SHEET = """\
# maintd recovery sheet for {host}, made on {day}
#
# Keep this away from that machine: on paper, or in a password manager. Whoever has it and
# can reach the remote can read the copies. Without it nobody can: maintd keeps no copy of it.
#
# On a new machine:
#   1. Install maintd and rclone. {access}
#   2. Save this sheet, or only its last line, as sheet.txt.
#   3. maintd restore --all --from {remote} --identity sheet.txt
#
# To rehearse, add --to FOLDER: then nothing is written anywhere else.
#
# public key: {public}
{secret}
"""


@click.command()
@click.argument("remote")
@click.option("--sheet", type=click.Path(path_type=Path), metavar="FILE", help="Write it there instead of printing it.")
@yes_option
@dry_run_option
@common_options
def offsite(invocation: Invocation, remote: str, sheet: Path | None, yes: bool, dry_run: bool) -> None:
    """Send encrypted copies to REMOTE: an rclone destination, or a folder on another disk.

    Makes a key, tries a round trip, writes backup.offsite and backup.encrypt_to, and gives a recovery sheet. The sheet
    holds the only copy of the secret key, and serves as `restore --identity`.
    """
    if invocation.databases:
        raise UsageError("This sets the remote for all databases.", "Leave --db out.")
    config = editing.load_or_defaults(invocation.config_file)
    file, address = editing.file_of(config), _address(remote)
    sheet = sheet and _place_for_sheet(sheet, address)
    statement = f"This sends encrypted copies to {secrets.mask(address)}, and writes that into {file}."
    if config.backup.offsite not in (None, address):
        statement += f" Nothing more goes to {secrets.mask(config.backup.offsite or '')}."
    document = {"file": file, "remote": secrets.mask(address), "sheet_file": sheet, "dry_run": dry_run}
    if dry_run:
        invocation.emit(document, lambda console: console.print(f"{statement} Dry run: nothing was changed."))
        return
    ask(invocation, statement, yes=yes)

    secret = encryption.new_secret_key()
    public = encryption.public_key(secret)
    text = _sheet_text(address, secret, public)
    keeps_all = _round_trip(address, secret, public, invocation.control)
    with editing.changing(config) as settings:
        _write(settings, display.written_path(Path(address)) if address.startswith("/") else remote.strip(), public)
        if sheet:  # first, so that nothing is ever encrypted to a key that nobody has
            _save_sheet(sheet, text)
    changed = load(invocation.config_file)
    said, code = tell_daemon(changed, takes=changed.targets)
    first = "It is sending the first copies, and `maintd status` shows when they are there."
    if code or not said:
        first = "Nothing has been sent yet: run `maintd install`, or `maintd run-now backup`."
    notes = [f"The round trip to {secrets.mask(address)} worked, and the settings are in {file}.", keeps_all]
    if config.backup.encrypt_to:
        notes.append("The earlier keys stay, and open new copies too. Keep them: this sheet opens no older copy.")
    if others := [t.name for t in changed.targets if t.backup.offsite != address or public not in t.backup.encrypt_to]:
        notes.append(f"The sheet does not cover {', '.join(others)}: each has its own backup.offsite or encrypt_to.")
        code = Exit.FAILED
    if (manager := installation.installed()) and (lacking := manager.lacks(changed)):
        notes.append(f"The daemon lacks this shell's {', '.join(lacking)}: run `maintd install` again to pass that on.")
        code = Exit.FAILED
    if beside := [t.name for t in changed.targets if _is_on_the_disk_of(t.path, address)]:
        notes.append(f"That folder is on the same disk as {', '.join(beside)}, and would be lost with it.")
    where = f"The recovery sheet is {sheet}. Move it off this machine" if sheet else "Save the sheet above elsewhere"
    notes += [f"{where}: it has the only copy of the key.", said, first]
    notes = [note for note in notes if note]

    def render(console: Console) -> None:
        if not sheet:
            console.print(output.verbatim(text), soft_wrap=True)
        console.print(output.lines(*notes))

    document |= {"public_key": public, "sheet": None if sheet else text}
    invocation.emit(document | {"notes": notes, "exit_code": code}, render)
    invocation.exit(code)


def _address(typed: str) -> str:
    try:
        address = secrets.remote(typed, Path.cwd())
    except ValueError as error:
        raise UsageError(f"REMOTE {error}") from None
    if not address.isprintable():
        raise UsageError("REMOTE holds a line break or another character that cannot be printed.", "Type it again.")
    if address.startswith("/"):
        folder = Path(address)
        if not folder.parent.is_dir():
            raise UsageError(f"There is no folder {folder.parent}.", "Check the path, and that its disk is mounted.")
        return os.path.normpath(address)
    return address


def _is_on_the_disk_of(database: Path, address: str) -> bool:
    if not address.startswith("/"):
        return False
    return files.nearest(Path(address)).stat().st_dev == files.nearest(database).stat().st_dev


def _place_for_sheet(typed: Path, address: str) -> Path:
    sheet = typed.expanduser().absolute()
    if os.path.lexists(sheet):
        raise UsageError(f"{sheet} exists already, and may hold the key to older copies.", "Choose another name.")
    if not sheet.parent.is_dir():
        raise UsageError(f"There is no folder {sheet.parent}.", "Check the path given with --sheet.")
    if address.startswith("/") and sheet.resolve().is_relative_to(Path(address).resolve()):
        raise UsageError("The sheet would lie among the copies that it opens.", "Choose another place for it.")
    return sheet


def _sheet_text(address: str, secret: str, public: str) -> str:
    """A file of comments and one key, as `age -i` takes it too."""
    access = "Let rclone reach the remote again, with `rclone config`."
    if address.startswith("/"):
        access = "Mount the disk that has the folder below."
    day = f"{now().astimezone():%Y-%m-%d}"
    remote = shlex.quote(address)
    return SHEET.format(host=socket.gethostname(), day=day, access=access, remote=remote, public=public, secret=secret)


def _save_sheet(sheet: Path, text: str) -> None:
    with files.create(sheet) as file:
        file.write(text.encode())
    files.sync(sheet)
    files.sync(sheet.parent)


def _round_trip(address: str, secret: str, public: str, control: Control) -> str:
    """All that the mirror will do there. Returns a sentence if the remote will not delete, as a locked bucket."""
    name, sample = f"maintd-trial-{uuid.uuid4().hex[:12]}", os.urandom(1024)
    with visiting_remote(address, Access((secret,)), control, encrypt_to=(public,)) as transfer:
        file, remote = transfer.scratch(name), transfer.remote
        file.write_bytes(sample)
        remote.create()
        (sent,) = transfer.send({name: file}, name)
        if transfer.read_small([name], name) != {name: sample}:
            raise MaintdError(f"{remote} did not give back what was sent.", "Check that its key may read.")
        try:
            remote.delete([sent.place])
        except MaintdError:
            control.check()
            return f"It does not let maintd delete, so {name} and old copies stay until its own rules remove them."
        remote.remove_empty(name)
    return ""


def _write(settings: SettingsFile, remote: str, public: str) -> None:
    earlier = settings.meaning.get("backup", {}).get("encrypt_to", [])
    settings.set("backup", "offsite", remote)
    settings.set("backup", "encrypt_to", [*(earlier if isinstance(earlier, list) else [earlier]), public])
