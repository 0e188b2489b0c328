"""Whatever only reads a database's past."""
