"""maintd keeps a live SQLite database backed up, small and writable."""

from maintd import _moved

__version__ = "0.1.0"

_moved.install()
