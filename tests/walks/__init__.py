"""Seeded walks through maintd's commands, each held against an oracle that shares no code with maintd.

Only `command` and `faults` import maintd, and they run in other processes than the oracle.
"""
