"""maintd keeps a live SQLite database backed up, small and writable."""

__version__ = "0.2.0"
