"""Programs that some tests need besides Python. `.ci/install-programs` installs them."""

import os
import shutil
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parents[2] / ".cache" / "programs" / "bin"
SEARCH_PATH = os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", os.defpath), "/lib/systemd"])


def unavailable(reason):
    """Skip on a developer's machine. In CI a skipped test would pass unseen, so fail."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason)
    pytest.skip(reason)


def require(name):
    found = shutil.which(name, path=SEARCH_PATH)
    if not found:
        unavailable(f"{name} is not installed; run .ci/install-programs")
    return Path(found)
