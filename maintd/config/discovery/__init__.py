"""Where Hermes keeps its stores."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

STORE = "state.db"
_USUAL_HOME = "~/.hermes"
USUAL_STORE = Path(_USUAL_HOME, STORE)
_PROFILE = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


def hermes_home() -> Path:
    return Path(os.environ.get("HERMES_HOME", "").strip() or _USUAL_HOME).expanduser().absolute()


def _name(home: Path) -> str:
    is_profile = home.parent.name == "profiles" and _PROFILE.fullmatch(home.name)
    return f"hermes-{home.name}" if is_profile else "hermes"


def hermes_stores(also: Iterable[Path] = ()) -> dict[Path, str]:
    """Where the home and each of its profiles would keep a store, whether or not it is there, and its name.

    Paths in `also` count too if they are a profile's, although its folder may not exist yet on a new machine.
    """
    root = hermes_home()
    try:
        homes = sorted((root / "profiles").iterdir())
    except OSError:
        homes = []
    inside = Path(os.path.realpath(root / "profiles"))
    homes += [root / "profiles" / path.parent.name for path in also if path == inside / path.parent.name / STORE]
    profiles = [home for home in homes if _PROFILE.fullmatch(home.name)]
    return {home / STORE: _name(home) for home in (root, *profiles)}
