"""Where Hermes keeps its other files. A store that is a link to another disk leaves them beside the link."""

import os
from pathlib import Path

from maintd.config import discovery


def as_hermes_names_it(database: Path) -> Path:
    links = (store for store in discovery.hermes_stores() if os.path.realpath(store) == str(database))
    return next((link for link in links if link.is_symlink()), database)


def home_of(database: Path) -> Path:
    return as_hermes_names_it(database).parent
