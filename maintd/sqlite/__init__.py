"""Connections, pacing, faults, schema, holders and raw pages."""
