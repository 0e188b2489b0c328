"""The sample keys that ANALYZE keeps. They quote rows long after those are gone, and only help the query planner."""

from collections.abc import Callable

from maintd.rows.contents import Scan
from maintd.sqlite.connection import Connection, among, column, listed, rows
from maintd.sqlite.database import Database

TABLES = ("sqlite_stat2", "sqlite_stat3", "sqlite_stat4")


def tables(connection: Connection) -> list[str]:
    return column(connection, f"SELECT name FROM main.sqlite_master WHERE name {among()}", listed(TABLES))


def samples(connection: Connection, scan: Scan) -> list[bytes]:
    queries = (f"SELECT CAST(ifnull(sample, '') AS BLOB) FROM {scan(table)}" for table in tables(connection))
    return [sample for query in queries for sample in column(connection, query)]


def drop_samples(db: Database, is_unwanted: Callable[[bytes], bool] = lambda _: True) -> None:
    """All of an index's, if any of them is unwanted."""
    with db.read() as reader:
        found = tables(reader)
    for table in found:
        with db.slice() as writer:
            sampled = rows(writer, f"SELECT idx, CAST(ifnull(sample, '') AS BLOB) FROM {table}")
            indexes = {index for index, sample in sampled if is_unwanted(sample)}
            writer.execute(f"DELETE FROM {table} WHERE idx {among()}", (listed(indexes),))
