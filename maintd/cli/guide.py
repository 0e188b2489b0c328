"""What `maintd --help` says: every command, the everyday ones first, on one screen of 80 by 24."""

HELP = """\
Usage: maintd COMMAND [--db PATH] [--config FILE] [--json] [OPTIONS]
Keep a live SQLite database backed up, small and writable.

Everyday commands:
  add       Find databases, and start protecting them
  status    How each database stands, and how far back it can go
  log       When what changed, or every version of one row
  diff      What differs between two times:     maintd diff --rows '1h ago'
  sql       Query the past:                     maintd sql --at 14:05 QUERY
  find      Find a text in any copy:            maintd find tax return
  revert    Take back edits, keep later work:   maintd revert --since 14:05
  undelete  Put back what was deleted, keep later work
  restore   Bring back a session, a moment, a snapshot or a machine
  snapshot  Take a named backup, as before an upgrade
  run-now   Back up, archive and delete old sessions, and shrink

More commands, each with its own --help:
  Look      check, doctor, size, history, backups, archive, demo
  Mend      repair, undo, accept, import-transcripts, forget
  Set up    install, uninstall, remove, config, alerts, daemon, mcp

Exit codes: 0 done or healthy, 1 a job failed, 2 usage or configuration,
3 the database needs attention, 75 busy. `maintd --version` gives the version.
"""
