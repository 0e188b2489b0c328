"""Continuous backup: changes are found by page and stored by row. docs/internals/points.md has the design."""

from maintd.points.capture import Captured, Capturer
from maintd.points.chain import Chain, Point, describe
from maintd.points.changes import UnwrittenChangeError
from maintd.points.facts import Facts
from maintd.points.log import PointLog
from maintd.points.materialise import materialise

__all__ = [
    "Captured",
    "Capturer",
    "Chain",
    "Facts",
    "Point",
    "PointLog",
    "UnwrittenChangeError",
    "describe",
    "materialise",
]
