"""Building a new database from every row that a damaged one still holds."""

from maintd.salvage.build import salvage
from maintd.salvage.hints import Hints
from maintd.salvage.report import SalvageReport, TableReport

__all__ = ["Hints", "SalvageReport", "TableReport", "salvage"]
