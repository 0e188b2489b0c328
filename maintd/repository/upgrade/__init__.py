"""What earlier releases stored, before there were repositories. Only this package knows their layout.

A database's copies lay in `backup.dir`, or in `backups/maintd/` beside it, among those of any other database and with
their marks as files. On a remote they lay in a folder that had only the database's name.
"""

import hashlib
import os

Maker = tuple[str, str]
"""The host, and the database's path on it. That is all that said whose a copy was."""


def tag(maker: Maker) -> str:
    """Stood for a maker in the name of an encrypted copy."""
    return hashlib.sha256(os.fsencode("\0".join(maker))).hexdigest()[:8]


def remote_key(folder: str, its_tag: str) -> str:
    """Names the copies of one maker on a remote, as a folder names a repository."""
    return f"{folder}+{its_tag}"
