"""A whole home and remote as each release left them. Never regenerate the archives: add one.

Each home, /home/example on the host `example`, has a Hermes store with the default folder, and a shop and a wiki that
share `backup.dir`. All three were pruned, backed up twice and sent off-site. The shop lost most of its orders in
between, and the wiki was then restored. 0cb4439 also captured points, forgot a session and encrypted Hermes's copies.
"""

import hashlib
import tarfile
from pathlib import Path

RELEASES = ("a88d04a", "0cb4439")
KEY = Path(__file__).with_name("offsite-1") / "key.txt"
DATABASES = (".hermes/state.db", "shop/shop.db", "wiki/wiki.db")
_HOME, _REMOTE = "/home/example", "/srv/example/remote"


def unpack(release, folder):
    """To `home` and `remote` in the folder. The state and the settings follow the home to its new path."""
    with tarfile.open(Path(__file__).with_name(f"release-{release}.tar.gz")) as sample:
        sample.extractall(folder, filter="data")
    home, remote = folder / "home", folder / "remote"
    states = home / ".local/state/maintd/databases"
    for database in DATABASES:
        old, new = (hashlib.sha256(f"{root}/{database}".encode()).hexdigest()[:12] for root in (_HOME, home))
        (states / old).rename(states / new)
    for file in (home / ".config/maintd/config.toml", *states.glob("*/record.json")):
        file.write_text(file.read_text().replace(_HOME, str(home)).replace(_REMOTE, str(remote)))
    return home, remote


def stored(home):
    """The bytes of every backup, archive, point and raw copy under a home, wherever it lies, by the end of its path."""
    found = {}
    for pattern in ("*.db.zst", "*.points", "raw/*/*.db"):
        for file in home.rglob(pattern):
            if not any(part.endswith(".partial") for part in file.parts):
                is_backup = file.name.endswith(".zst") and file.parent.name != "archives"
                name = file.name if is_backup else f"{file.parent.name}/{file.name}"
                found.setdefault(name, []).append(file.read_bytes())
    return found


def old_layout(home):
    """What is still in the folders that the releases used."""
    shared = [path for path in (home / "copies").iterdir() if not (path / "repository.json").exists()]
    return [file for path in (home / ".hermes/backups", *shared) for file in (path, *path.rglob("*")) if file.is_file()]
