"""The little of Hermes's `config.yaml` that bears on retention. That needs no YAML library."""

import re
from pathlib import Path

from maintd.sqlite.schema import Schema
from maintd.units import DAY

DEFAULT_DAYS = 90


def own_retention_s(database: Path, schema: Schema) -> float | None:
    """After how long Hermes deletes sessions by itself, or None if it does not."""
    try:
        text = (database.parent / "config.yaml").read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        text = ""
    section = re.search(r"(?m)^sessions:(.*(?:\n(?:[ \t].*)?)*)", re.sub(r"#.*", "", text))
    settings = dict(re.findall(r"""(\w+):[ \t]*["']?([\w.]+)""", section[1] if section else ""))
    # The releases that keep prompts in a table of their own are those that prune by default.
    default = "true" if "system_prompts" in schema else "false"
    if settings.get("auto_prune", default).lower() not in ("true", "yes", "on", "1"):
        return None
    days = settings.get("retention_days", "")
    return DAY * (float(days) if re.fullmatch(r"\d+(\.\d+)?", days) else DEFAULT_DAYS)
