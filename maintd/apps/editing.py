"""All that retention, and bringing history back, must know about one database."""

import time

from maintd.apps.layout import Layout
from maintd.apps.permits import Operation, Permits
from maintd.config.settings import Target
from maintd.rows.retention import EditContext
from maintd.state import Record


def of(target: Target, record: Record, layout: Layout, archives: tuple[str, ...] = ()) -> EditContext:
    permits = Permits(layout)
    reasons = {table.name: permits.refusal(Operation.CHANGE_ROWS, table.name) for table in layout.stored.tables}
    refusals = {table: reason for table, reason in reasons.items() if reason}
    return EditContext(target, record, layout.stored, layout.indexes, time.time(), refusals, archives)
