"""Scripts that run in child processes. Only they use the standard sqlite3 module and the Hermes library."""
