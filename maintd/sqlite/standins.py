"""Stand-ins for the collations and functions that only the application has, so that its schema can be used.

A stand-in that is really called raises, as unsupported. SQLite finishes the statement before a collation's error
shows, so write with one only inside a transaction. A `lenient` stand-in answers NULL or "equal" instead: that is only
for a caller who throws those answers away.
"""

import re
from collections.abc import Callable, Container
from typing import Any

import apsw

BUILT_IN_COLLATIONS = ("BINARY", "NOCASE", "RTRIM")
_MISSING = re.compile(r"(?:no such|unknown) (collation sequence|function): ?(.+?)(?:\(\))?$")


def lend_collations(connection: apsw.Connection, *, lenient: bool = False, besides: Container[str] = ()) -> None:
    """Without its key's collation, a WITHOUT ROWID table cannot even be read from end to end."""

    def lend(db: apsw.Connection, name: str) -> None:
        # In a UTF-16 file SQLite asks for these too, and then finds them.
        if name.upper() not in BUILT_IN_COLLATIONS and name not in besides:
            db.create_collation(name, _stand_in("collation", name, lenient))

    connection.collation_needed(lend)


def execute(connection: apsw.Connection, sql: str, *, lenient: bool = False) -> list[str]:
    """Run a statement, lending the connection whatever it lacks for that. Returns the names of what was lent."""
    lent: list[str] = []
    while True:
        try:
            connection.execute(sql, can_cache=False).fetchall()
        except apsw.SQLError as error:
            missing = _MISSING.search(str(error))
            if not missing or missing[2] in lent:
                raise
            kind, name = missing.groups()
            if kind == "function":
                connection.create_scalar_function(name, _stand_in(kind, name, lenient), deterministic=True)
            else:
                connection.create_collation(name, _stand_in("collation", name, lenient))
            lent.append(name)
        else:
            return lent


def _stand_in(kind: str, name: str, lenient: bool) -> Callable[..., Any]:
    def answer(*_: object) -> int | None:
        if not lenient:
            raise apsw.SQLError(f"no such {kind}: {name}")
        return None if kind == "function" else 0

    return answer
