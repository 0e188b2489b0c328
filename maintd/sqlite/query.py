"""Running one statement that a person typed, which may only read, and only this database."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import apsw

from maintd.errors import UsageError
from maintd.sqlite.connection import Connection, column

MEMORY_BYTES = 192_000_000
_CACHE_KB = 32_000
_PRAGMAS_OF_A_NAME = frozenset({
    "foreign_key_check", "foreign_key_list", "index_info", "index_list", "index_xinfo", "table_info", "table_list",
    "table_xinfo",
})  # fmt: skip
_PRAGMAS_TO_READ = frozenset({
    "application_id", "collation_list", "compile_options", "data_version", "encoding", "function_list", "module_list",
    "pragma_list", "user_version",
})  # fmt: skip
"""None describes the pages, which are not those that the database had. FTS5 itself asks for `data_version`."""
_ONLY_READS = "Nothing was changed: `maintd restore --to FILE` makes a copy that you can write to."


class Query:
    def __init__(self, connection: Connection, sql: str, unfilled: set[str]) -> None:
        """It takes over a read-only connection. Reading a table in `unfilled` fails."""
        self.columns: list[str] = []
        self.tables: set[str] = set()
        """All that it has tried to read."""
        self._connection = connection
        self._sql = sql
        self._unfilled = unfilled
        self._refusal: UsageError | None = None
        self._begun = False

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Some errors show only after the last row, so use none before that."""
        connection = self._connection
        connection.drop_modules([name for name in column(connection, "PRAGMA module_list") if name != "dbstat"])
        connection.execute(f"PRAGMA query_only=ON; PRAGMA cache_size=-{_CACHE_KB}")
        connection.config(apsw.SQLITE_DBCONFIG_DEFENSIVE, 1)
        connection.limit(apsw.SQLITE_LIMIT_ATTACHED, 0)
        cursor = connection.cursor()
        cursor.exec_trace = self._admit
        connection.authorizer = self._authorize
        try:
            with _limited_memory():
                yield from cursor.execute(self._sql, can_cache=False)
        except (apsw.AuthError, apsw.SQLError) as error:
            raise self._refusal or error from None
        except (apsw.NoMemError, apsw.TooBigError, MemoryError):
            raise UsageError(
                f"The query needs more than {MEMORY_BYTES // 1_000_000} MB of memory.",
                "Ask for less at once, or use another tool on the copy that `maintd restore --to FILE` makes.",
            ) from None
        except apsw.BindingsError:
            raise UsageError("The query has a parameter, such as ?.", "Write its value in its place.") from None
        except UnicodeDecodeError:
            raise UsageError(
                "The answer holds text that is not valid Unicode.", "Select that column as CAST(name AS BLOB)."
            ) from None
        except ValueError:
            raise UsageError("The query holds a NUL, or bytes that are not UTF-8.", "Write those as x'00'.") from None
        finally:
            cursor.close(force=True)
            connection.authorizer = None
        if not self._begun:
            raise UsageError("There is no query.", "Give one, such as 'SELECT name FROM sqlite_master'.")

    def _admit(self, cursor: apsw.Cursor, sql: str, bindings: Any) -> bool:
        """Called before each statement runs, and for a comment after the last."""
        if not cursor.has_vdbe:
            return True
        if not cursor.is_readonly:
            raise UsageError("The past can only be read, and this statement writes.", _ONLY_READS)
        if self._begun:
            raise UsageError("That is more than one statement.", "Give one query at a time.")
        self._begun = True
        self.columns = [name for name, _ in cursor.get_description()]
        return True

    def _authorize(self, action: int, name: str | None, argument: str | None, *_: object) -> int:
        """Writes pass here, since an R-tree prepares its own even to be read. `_admit` stops the person's."""
        if action == apsw.SQLITE_READ and name:
            self.tables.add(name.lower())
            return apsw.SQLITE_DENY if name.lower() in self._unfilled else apsw.SQLITE_OK
        if action in (apsw.SQLITE_ATTACH, apsw.SQLITE_DETACH, apsw.SQLITE_TRANSACTION, apsw.SQLITE_SAVEPOINT):
            self._refusal = UsageError("Only a query can be run: no file is attached or written.", _ONLY_READS)
            return apsw.SQLITE_DENY
        if action == apsw.SQLITE_PRAGMA and name:
            pragma = name.lower()
            if pragma in _PRAGMAS_OF_A_NAME or (pragma in _PRAGMAS_TO_READ and argument is None):
                return apsw.SQLITE_OK
            if pragma != "page_size" or pragma in self._sql.lower():  # FTS3 asks, and does without
                self._refusal = UsageError(
                    f"PRAGMA {pragma} is not available here: only those that read the schema are.", _ONLY_READS
                )
            return apsw.SQLITE_DENY
        return apsw.SQLITE_OK


@contextmanager
def _limited_memory() -> Iterator[None]:
    """The limits are the whole process's."""
    soft = apsw.soft_heap_limit(-1)
    hard = apsw.hard_heap_limit(apsw.memory_used() + MEMORY_BYTES)
    try:
        yield
    finally:
        apsw.hard_heap_limit(hard)
        apsw.soft_heap_limit(soft)
