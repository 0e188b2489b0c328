"""Building a new database from every row that a damaged one still holds."""

from maintd.repair.salvage.build import salvage
from maintd.repair.salvage.report import SalvageReport, TableReport

__all__ = ["SalvageReport", "TableReport", "salvage"]
