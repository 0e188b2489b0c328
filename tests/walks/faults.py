"""Faults that maintd once had, put back to show that the walks notice. Each lasts until the process ends."""

FAULTS = {}
