"""Reading a database file without SQLite, for when SQLite will not or must not be believed.

Nothing here writes, and nothing raises on bad bytes. https://sqlite.org/fileformat2.html is the specification.
"""

from maintd.sqlite.pages.foreign import wal_is_foreign
from maintd.sqlite.pages.geometry import has_sqlite_page

__all__ = ["has_sqlite_page", "wal_is_foreign"]
