"""What Hermes's `config.yaml` says about retention."""

from pathlib import Path

from maintd.apps.hermes.home import home_of
from maintd.base.units import DAY
from maintd.sqlite.schema import Schema

DEFAULT_DAYS = 90


def own_retention_s(database: Path, schema: Schema) -> float | None:
    """After how long Hermes deletes sessions by itself, or None if it does not."""
    settings = _sessions_section(database)
    # The releases that keep prompts in a table of their own are those that prune by default.
    if str(settings.get("auto_prune", "system_prompts" in schema)).lower() not in ("true", "yes", "on", "1"):
        return None
    try:
        return DAY * float(str(settings.get("retention_days")))
    except ValueError:
        return DAY * DEFAULT_DAYS


def _sessions_section(database: Path) -> dict[str, object]:
    """With a file that it cannot read, Hermes runs on its defaults too."""
    import yaml  # the daemon's own process never needs it

    try:
        return dict(yaml.safe_load((home_of(database) / "config.yaml").read_bytes())["sessions"])
    except (OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
        return {}
