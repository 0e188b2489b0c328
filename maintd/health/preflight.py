"""What can be told without opening the database: the path, the holders, the size and the header."""

import os
import stat

from maintd import apps
from maintd.apps.base import App
from maintd.base import files
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import MaintdError, UsageError
from maintd.health import continuity, definitions
from maintd.model import Finding, Harm
from maintd.repository.folder import Folder
from maintd.search import notes
from maintd.sqlite import holders, nul, raw, unlocked
from maintd.sqlite.connection import LIBRARY_VERSION
from maintd.sqlite.faults import catching_damage
from maintd.sqlite.pages import has_sqlite_page
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


def require_file(target: Target) -> None:
    try:
        mode = target.path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        restorable = (
            " If it was lost, `maintd restore` brings it back." if Folder(target, Control()).newest_backup() else ""
        )
        raise UsageError(f"{target.path} does not exist.", f"Check the path.{restorable}") from None
    if not stat.S_ISREG(mode):
        raise UsageError(f"{target.path} is not a file.", "Give the path of the database file itself.")
    if not os.access(target.path, os.R_OK):
        raise MaintdError(f"No permission to read {target.path}.", "Run maintd as the database's owner.")


def unsafe_holders(target: Target) -> list[Finding]:
    return [Finding(Harm.HOLDER, str(holder), holder.danger or "") for holder in holders.unsafe(target.path)]


def recall(visit: Visit) -> None:
    continuity.recall(visit)


def application_sqlite(visit: Visit, header: raw.Header) -> int:
    """The header names the last SQLite to write it, which after a run is ours."""
    is_ours = header.library_version == LIBRARY_VERSION
    return (is_ours and visit.record.application_sqlite) or header.library_version


def app_of(visit: Visit) -> App:
    """Of a file in any state. Only for use once `look` has found no unsafe holder."""
    path, stored = visit.target.path, []
    if raw.Header.of(path).valid:
        with catching_damage():
            stored = [row.definition for row in definitions.read_regardless(path)]
    return apps.detect(Schema(visit.record.schema).plus(stored))


def look(visit: Visit) -> list[Finding]:
    """With any finding here, the database must not be opened: even a read could destroy evidence or writes."""
    path, record = visit.target.path, visit.record
    require_file(visit.target)
    recall(visit)
    header, size = raw.Header.of(path), files.size_of(path)
    if not header.valid and record.marks is None and not (header.data.startswith(raw.MAGIC) or has_sqlite_page(path)):
        what = "is empty" if size == 0 else "is not an SQLite database, or is an encrypted one"
        raise UsageError(f"{path} {what}, and maintd has no record of it.", "Check the path. Nothing was changed.")
    if header.valid:
        notes.assume_nul_rule(record, nul.rule_of_library(header.library_version))
        if header.library_version != LIBRARY_VERSION:
            record.application_sqlite = header.library_version
    if not visit.private:
        unlocked.caught(path).update(record.unlocked_writers)
        unsafe = unsafe_holders(visit.target)
        record.unlocked_writers = sorted(unlocked.caught(path))
        if unsafe:
            return unsafe
    if not header.valid:
        detail = "the file is empty" if size == 0 else "the file's header is destroyed"
        return [Finding(Harm.FILE, path.name, detail, rows_affected=True)]
    return []
