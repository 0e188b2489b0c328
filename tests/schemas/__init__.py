"""Generated databases go through every operation, and the application's own SQLite judges the outcome."""
