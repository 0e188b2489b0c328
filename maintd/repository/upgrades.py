"""The state from before the application changed its schema.

Whoever first sees the change only notes which copy has that state. The next backup makes a snapshot of it.
"""

from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import datetime, timedelta
from pathlib import Path

import structlog
from msgspec.structs import asdict

from maintd.errors import BadCopyError, MaintdError, NoSpaceError
from maintd.model import Definition, SearchSettings
from maintd.points.chain import describe
from maintd.repository import container, keep, opening
from maintd.repository.copy import BEFORE_UPGRADE, Copy, Label
from maintd.repository.notes import Upgrade
from maintd.repository.repository import Repository
from maintd.sqlite.connection import open_frozen, open_scratch, quote, rows
from maintd.sqlite.fts import UNFILLED
from maintd.sqlite.schema import Schema, is_virtual

_ONE_MIGRATION = timedelta(minutes=10)
"""Changes in points that follow each other this closely are its steps."""
_CARRIED = ("schema", "left_out", "wal", "cuts_at_nul", "marks", "search_settings", "last_point")


def own_tables(schema: Iterable[Definition]) -> set[Definition]:
    """Those that hold the application's rows. A change to an index, a view or a trigger loses nothing."""
    tables = [definition for definition in schema if definition.type == "table"]
    derived = ("sqlite_", *(f"{table.name}_" for table in tables if is_virtual(table)))
    return {table for table in tables if not (is_virtual(table) or table.name.startswith(derived))}


def notice(repository: Repository, schema: Iterable[Definition], user_version: int, at: datetime) -> None:
    """The database was seen with this schema. Note the last state before that moment, if it has another."""
    with suppress(MaintdError, OSError):  # the copy that is being taken matters more
        before = next(repository.at(at - timedelta(microseconds=1), offsite=False), None)
        # Going back to an older schema is no upgrade.
        if before is None or before.taken_at.timestamp() * 1e9 <= repository.notes().era:
            return
        if _differs(before, schema, user_version):
            _note(repository, before, at)


def _differs(before: Copy, schema: Iterable[Definition], user_version: int) -> bool:
    if before.point:
        facts = describe(before.point)
        return own_tables(facts.schema) != own_tables(schema) or facts.header.user_version != user_version
    return before.manifest is not None and own_tables(before.manifest.schema) != own_tables(schema)


def _note(repository: Repository, before: Copy, at: datetime) -> None:
    with repository.changing_notes() as noted:
        last = noted.upgrades[0] if noted.upgrades else None
        if last and before.taken_at in (last.before_at, last.seen_at) and at - last.seen_at < _ONE_MIGRATION:
            last.seen_at = at
            return
        noted.upgrades.insert(0, Upgrade(before.key, before.taken_at, at))
        staying = keep.few_of([upgrade.before_at for upgrade in noted.upgrades])
        noted.upgrades = [noted.upgrades[place] for place in staying]


def make_snapshots(repository: Repository, until: datetime) -> None:
    """Under the run lock, just before a backup of that moment gets its serial, so that the serials stay in order."""
    for upgrade in reversed(repository.notes().upgrades):
        backups = [copy for copy in repository.local("backup") if copy.good]
        made = {copy.taken_at for copy in backups if copy.label == BEFORE_UPGRADE}
        if upgrade.before_at >= until or any(copy.taken_at > upgrade.before_at for copy in backups):
            continue  # its serial would be out of order, so the note goes on holding it
        try:
            if upgrade.before_at not in made and (copy := repository.before(upgrade)):
                _make_snapshot(repository, copy)
        except NoSpaceError:  # the backup comes first
            return
        except BadCopyError as error:
            structlog.get_logger().warning("backup.unusable", file=upgrade.key, reason=error.cause)
        with repository.changing_notes() as noted:
            noted.upgrades = [other for other in noted.upgrades if other.before_at != upgrade.before_at]


def _make_snapshot(repository: Repository, copy: Copy) -> None:
    plain = repository.scratch("before-upgrade.db")
    try:
        opened = repository.open(copy, plain)
        if copy.point:
            facts = describe(copy.point)
            known = asdict(facts) | {"wal": opened.wal, "last_point": (copy.serial, copy.point.number)}
            known["search_settings"] = _take_out_settings(plain, facts.left_out)
        else:
            assert opened.copy.manifest
            known = asdict(opened.copy.manifest)
        with closing(open_frozen(plain)) as connection:
            counts = opening.count_rows(connection)
        details = {field: known[field] for field in _CARRIED if field in known} | {"stayed": repository.notes().stayed}
        path, manifest = repository.next_container(
            "backup", created_at=opened.taken_at, label=Label(BEFORE_UPGRADE), rows=counts, **details
        )
        container.pack(plain, path, manifest, repository.control, like=repository.target.path)
    finally:
        plain.unlink(missing_ok=True)


def _take_out_settings(plain: Path, indexes: list[str]) -> SearchSettings:
    """A point has those of a search index as a table, which in a backup would pass for the remains of a lost index."""
    settings: SearchSettings = {}
    with closing(open_scratch(plain)) as connection:
        schema = Schema.read(connection)
        for index in (index for index in indexes if f"{index}_config" in schema):
            table = quote(f"{index}_config")
            query = f"SELECT k, v FROM {table} WHERE k NOT IN ('version', ?) AND typeof(v) NOT IN ('blob', 'null')"
            if stored := dict(rows(connection, query, UNFILLED)):
                settings[index] = stored
            connection.execute(f"DROP TABLE {table}")
    return settings
