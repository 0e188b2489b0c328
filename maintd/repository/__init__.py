"""Copies at rest: format, catalog, rotation and off-site."""
