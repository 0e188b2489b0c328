"""Stand-ins for the collations and functions that only the application has, so that its schema can be parsed."""

import re
from typing import Any

from maintd.sqlite.connection import Connection
from maintd.sqlite.faults import SqliteError, unsupported

_MISSING = re.compile(r"(?:no such|unknown) (collation sequence|function): ?(.+?)(?:\(\))?$")


def execute(connection: Connection, sql: str, *, lenient: bool = False) -> list[str]:
    """Run a statement, lending the connection whatever it lacks for that. Returns the names of what was lent.

    A stand-in that is really called raises, as unsupported, so it can never decide a value or an order.
    A `lenient` one answers NULL or "equal" instead: that is only for a caller who throws those answers away.
    """
    lent: list[str] = []
    while True:
        try:
            connection.execute(sql, can_cache=False).fetchall()
        except SqliteError as error:
            missing = _MISSING.search(str(error))
            if not missing or missing[2] in lent:
                raise
            _lend(connection, missing[1], missing[2], lenient)
            lent.append(missing[2])
        else:
            return lent


def _lend(connection: Connection, kind: str, name: str, lenient: bool) -> None:
    def answer(*_: object) -> Any:
        if not lenient:
            raise unsupported(f"no such {kind}: {name}")
        return None if kind == "function" else 0

    if kind == "function":
        connection.create_scalar_function(name, answer, deterministic=True)
    else:
        connection.create_collation(name, answer)
