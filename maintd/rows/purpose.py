"""What the name of a table or column says of its purpose. No schema declares that."""

import re

_PASSING = re.compile(r"(?<![a-z])(cache|queue|outbox|spool|temp|tmp)s?(?![a-z])")
_MIGRATIONS = re.compile(r"migration|alembic|flyway|databasechangelog|(schema|db|database)_?(version|history|changes)")
_RUNNING = re.compile(
    r"(?<![a-z])(updated?|modified|edited|changed|accessed|last|latest|mtime|count|num|total|revision|unread)(?![a-z])"
)
_BIRTH = re.compile(r"(?<![a-z])(created?|creation|inserted|added|started|sent|posted|timestamp|ts)(?![a-z])")


def is_passing(table: str) -> bool:
    """Whether its rows are not meant to stay."""
    return bool(_PASSING.search(_words(table)))


def lists_migrations(table: str) -> bool:
    """Whether it tells the application which schema it has. A row from another time would mislead it."""
    return bool(_MIGRATIONS.search(_words(table)))


def is_running(column: str) -> bool:
    """Whether it changes in the ordinary life of a row, as the time of its last use does."""
    return bool(_RUNNING.search(_words(column)))


def dates_its_row(column: str) -> bool:
    """Whether it says when the row was made, which an edit leaves as it is."""
    return bool(_BIRTH.search(_words(column)))


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
