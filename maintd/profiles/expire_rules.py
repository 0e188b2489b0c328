"""A `[[database.expire]]` rule as SQL, once it has been found to fit the database."""

from dataclasses import dataclass
from itertools import accumulate

from maintd.config.settings import ExpireRule
from maintd.config.values import suggestion
from maintd.errors import UsageError
from maintd.profiles.retention import Circumstances
from maintd.sqlite import sqltext
from maintd.sqlite.connection import Connection, quote, rows
from maintd.sqlite.constraints import compile_strictly
from maintd.sqlite.faults import Catching, Fault

PLAUSIBLE = "BETWEEN 631152000 AND 4200000000"
"""From 1990 to 2103. Seconds read as milliseconds fall in 1970, and the reverse far beyond."""
UNCHANGED = "Nothing was pruned."


@dataclass(frozen=True)
class Condition:
    table: str
    old: str
    kept: str
    implausible: str


def condition(connection: Connection, given: Circumstances, rule: ExpireRule) -> Condition:
    shadows = {shadow for index in given.indexes for shadow in index.shadows}
    tables = [table.name for table in given.schema.tables if table.name not in shadows]
    table = _spelt(rule.table, tables, f"{given.target.path} has no ordinary table")
    columns = [row[1] for row in rows(connection, f"PRAGMA main.table_xinfo({quote(table)})")]
    column = quote(_spelt(rule.column, columns, f"{table} has no column"))

    seconds = _seconds(column, rule.unit)
    counts = ", ".join(f"total({_seconds(column, unit)} {PLAUSIBLE})" for unit in ("s", "ms", "iso"))
    dated = f"{column} NOT IN (0, '')"
    total, *fitting = rows(connection, f"SELECT count(*), {counts} FROM main.{quote(table)} WHERE {dated}")[0]
    fits = dict(zip(("s", "ms", "iso"), fitting, strict=True))
    if 2 * fits[rule.unit] < total:
        best = max(fits, key=lambda unit: fits[unit])
        raise UsageError(
            f'With unit = "{rule.unit}", most dates in {table}.{rule.column} are implausible. {UNCHANGED}',
            f'They look like unit = "{best}".' if 2 * fits[best] >= total else "Name a column that holds a time.",
        )
    old = (
        "0" if rule.older_than_s is None else f"{seconds} {PLAUSIBLE} AND {seconds} < {given.now_s - rule.older_than_s}"
    )
    kept = _kept(connection, table, rule.keep_where) if rule.keep_where else "0"
    return Condition(table, f"ifnull({old}, 0)", kept, f"NOT ifnull({seconds} {PLAUSIBLE}, 0)")


def _spelt(name: str, known: list[str], complaint: str) -> str:
    found = next((other for other in known if other.lower() == name.lower()), None)
    if found is None:
        raise UsageError(f"An expire rule names {name!r}, and {complaint} of that name.", suggestion(name, known))
    return found


def _seconds(column: str, unit: str) -> str:
    if unit == "iso":  # the date functions would also take a bare number, or "now"
        return f"iif({column} GLOB '[0-9][0-9][0-9][0-9]-*', unixepoch({column}), NULL)"
    number = f"iif(CAST({column} AS REAL) = {column}, CAST({column} AS REAL), NULL)"
    return f"{number} / 1000" if unit == "ms" else number


def _kept(connection: Connection, table: str, expression: str) -> str:
    """One expression inside a SELECT can only read. So it must not close our bracket or start a statement."""
    words = [token.word for token in sqltext.tokenize(expression)]
    depths = list(accumulate((word == "(") - (word == ")") for word in words))
    problem = None
    sql = f"(({expression}\n) IS TRUE)"
    if not words or ";" in words or min(depths) < 0 or depths[-1]:
        problem = "it is not one expression"
    else:
        with Catching(Fault.STATEMENT, Fault.UNSUPPORTED) as refusal:
            compile_strictly(connection, f"SELECT 1 FROM main.{quote(table)} WHERE {sql}")
        problem = str(refusal)
    if problem:
        raise UsageError(f"keep_where of the rule for {table} is refused: {problem}. {UNCHANGED}", "Correct it.")
    return sql
