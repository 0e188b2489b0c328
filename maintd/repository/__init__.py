"""The copies of one database: where they lie, which to use, which to keep, and their mirror on a remote."""
