"""Where Hermes keeps its stores."""

import os
import re
from pathlib import Path

STORE = "state.db"
_PROFILE = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


def hermes_home() -> Path:
    return Path(os.environ.get("HERMES_HOME", "").strip() or "~/.hermes").expanduser().absolute()


def _name(home: Path) -> str:
    is_profile = home.parent.name == "profiles" and _PROFILE.fullmatch(home.name)
    return f"hermes-{home.name}" if is_profile else "hermes"


def hermes_stores() -> dict[Path, str]:
    """Where the home and each of its profiles would keep a store, whether or not it is there, and its name."""
    root = hermes_home()
    try:
        profiles = sorted(home for home in (root / "profiles").iterdir() if _PROFILE.fullmatch(home.name))
    except OSError:
        profiles = []
    return {home / STORE: _name(home) for home in (root, *profiles)}
