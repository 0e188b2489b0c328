"""A `[[database.expire]]` rule as SQL, once it has been found to fit the database."""

from dataclasses import dataclass
from datetime import UTC, datetime

from maintd.base.units import DAY
from maintd.config.settings import ExpireRule
from maintd.config.values import suggestion
from maintd.errors import UsageError
from maintd.rows.closure import EVERY_ROW, label
from maintd.rows.retention import EditContext
from maintd.sqlite import sqltext
from maintd.sqlite.connection import Connection, among, listed, literal, quote, rows
from maintd.sqlite.constraints import compile_strictly
from maintd.sqlite.faults import Catching, Fault
from maintd.sqlite.schema import Shape

PLAUSIBLE = "BETWEEN 631152000 AND 4200000000"
"""From 1990 to 2103. Seconds read as milliseconds fall in 1970, and the reverse far beyond."""
UNCHANGED = "Nothing was pruned."
_OTHER_EPOCH_S = 3650 * DAY
"""Times counted from 1980, as in GPS, read as just over ten years too old. Apple's, from 2001, read as 31."""
_MANY_ROWS = 100
_WAY_ON = 'If that is right, set keep_where = "false" in the rule'


@dataclass(frozen=True)
class Condition:
    table: str
    old: str
    kept: str
    implausible: str
    suspicion: str | None = None
    """Why the rule may well not mean what it says."""


def subject(connection: Connection, context: EditContext, rule: ExpireRule) -> tuple[str, str]:
    """The rule's table as the schema spells it, and SQL for a row's time: a column, or an expression in brackets."""
    shadows = {shadow for index in context.indexes for shadow in index.shadows}
    tables = [table.name for table in context.schema.tables if table.name not in shadows]
    table = _spelt(rule.table, tables, f"{context.target.path} has no ordinary table")
    columns = [row[1] for row in rows(connection, f"PRAGMA main.table_xinfo({quote(table)})")]
    if rule.column.startswith("(") and rule.column not in columns:
        return table, _expression(connection, table, rule.column, "column")
    return table, quote(_spelt(rule.column, columns, f"{table} has no column"))


def condition(connection: Connection, context: EditContext, rule: ExpireRule) -> Condition:
    table, time = subject(connection, context, rule)
    column = f"({time} COLLATE BINARY)"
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
        "0"
        if rule.older_than_s is None
        else f"{seconds} {PLAUSIBLE} AND {seconds} < {context.now_s - rule.older_than_s}"
    )
    kept = f"({_expression(connection, table, rule.keep_where, 'keep_where')} IS TRUE)" if rule.keep_where else "0"
    dates = f"SELECT count(*), max({seconds}), total({kept}) FROM main.{quote(table)} WHERE {seconds} {PLAUSIBLE}"
    suspicion = _suspicion(rule, context.now_s, *rows(connection, dates)[0])
    return Condition(table, f"ifnull({old}, 0)", kept, f"NOT ifnull({seconds} {PLAUSIBLE}, 0)", suspicion)


def restored_lately(context: EditContext, table: str, shape: Shape) -> str:
    """SQL that is true of the rows that were brought back less than a retention period ago."""
    period = max(rule.older_than_s or 0 for rule in context.target.expire if rule.table.lower() == table.lower())
    keys = [
        name.removeprefix(f"{table}:")
        for name, at in context.record.restored_sessions.items()
        if name.startswith(f"{table}:") and at > context.now_s - period
    ]
    if EVERY_ROW in keys:
        return "1"
    return f"{label(shape)} {among(literal(listed(keys)))}" if keys else "0"


def _suspicion(rule: ExpireRule, now_s: float, count: int, newest_s: float | None, kept: float) -> str | None:
    """A few rows that are all old are an ordinary sight. Many are not, and neither is a newest row of ten years ago."""
    if newest_s is None or rule.older_than_s is None or newest_s >= now_s - rule.older_than_s:
        return None
    if (rule.keep_where or "").strip().lower() == "false":
        return None
    newest = f"its newest row dates from {datetime.fromtimestamp(newest_s, UTC):%Y-%m-%d}"
    if rule.unit != "iso" and now_s - newest_s > _OTHER_EPOCH_S:
        return f"{newest}, so {rule.column} may not count from 1970 (Apple's times count from 2001). {_WAY_ON}"
    if count >= _MANY_ROWS and not kept:
        return f"all {count:,} dated rows would go, for {newest}. {_WAY_ON}, or use the application once"
    return None


def _spelt(name: str, known: list[str], complaint: str) -> str:
    found = next((other for other in known if other.lower() == name.lower()), None)
    if found is None:
        raise UsageError(f"An expire rule names {name!r}, and {complaint} of that name.", suggestion(name, known))
    return found


def _seconds(column: str, unit: str) -> str:
    if unit == "iso":  # the date functions would also take a bare number, or "now"
        return f"iif({column} GLOB '[0-9][0-9][0-9][0-9]-*', ifnull(unixepoch({column}), {_other_zones(column)}), NULL)"
    number = f"iif(CAST({column} AS REAL) = {column}, CAST({column} AS REAL), NULL)"
    return f"{number} / 1000" if unit == "ms" else number


def _other_zones(column: str) -> str:
    """SQLite reads "Z" and "+02:00". Go prints "+0200 CEST m=+12.5", and others "+0200", "+02" or "UTC"."""
    zone = f"ltrim(ltrim(substr({column}, 20), '.0123456789'))"
    offset = (
        f"CASE WHEN {zone} || ' ' GLOB '[+-][0-9][0-9][0-9][0-9] *' "
        f"THEN substr({zone}, 1, 3) || ':' || substr({zone}, 4, 2) "
        f"WHEN {zone} GLOB '[+-][0-9][0-9]' THEN {zone} || ':00' WHEN {zone} IN ('UTC', 'GMT') THEN 'Z' END"
    )
    return f"unixepoch(substr({column}, 1, 19) || {offset})"


def _expression(connection: Connection, table: str, expression: str, key: str) -> str:
    problem = None
    sql = f"({expression}\n)"
    if not sqltext.is_one_expression(expression):
        problem = "it is not one expression"
    else:
        with Catching(Fault.STATEMENT, Fault.UNSUPPORTED, Fault.OTHER) as refusal:
            compile_strictly(connection, f"SELECT 1 FROM main.{quote(table)} WHERE {sql}")
        problem = str(refusal)
    if problem:
        raise UsageError(f"{key} of the rule for {table} is refused: {problem}. {UNCHANGED}", "Correct it.")
    return sql
