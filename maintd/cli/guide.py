"""What `maintd --help` says of the commands, by what a person wants to do. It imports none of them."""

SECTIONS = {
    "Look": {
        "status": "How each database stands, and how far back it can go",
        "check": "Diagnose the database, and change nothing",
        "doctor": "What is wrong around the database, with remedies",
        "size": "Where the bytes are, and what pruning would free",
        "history": "Past runs",
        "backups": "List the backups, or prove that they are good",
        "archive": "List, search or export what has been pruned",
    },
    "Get back": {
        "find": "Find a text, title or id in the database and its copies",
        "diff": "What was added, changed and removed between two times",
        "undelete": "Put back what was deleted, and keep all later work",
        "restore": "Bring back a session, a moment, a backup or a machine",
        "repair": "Heal a damaged database by the mildest means that works",
        "undo": "Take back the last repair or restore",
        "import-transcripts": "Add messages that reached only Hermes's transcripts",
        "accept": "Say that a loss of rows or history was intended",
    },
    "Run": {
        "run-now": "Back up, archive and delete old sessions, and shrink",
        "forget": "Erase a conversation from the database and every copy",
        "daemon": "Run the schedule in the foreground",
        "demo": "The whole story on a sample store",
    },
    "Set up": {
        "install": "Install the systemd unit and start the daemon",
        "uninstall": "Stop the daemon and remove the unit",
        "config": "Write, check or show the configuration",
        "alerts": "Send a test alert",
    },
}
EXAMPLES = {
    "maintd run-now --dry-run": "What would be done, and what deleted",
    'maintd find "tax return"': "Where a lost conversation still is",
    'maintd restore --at "2h ago"': "The database as it was then",
    "maintd check --db app.db": "Another application's file",
}
