"""The package works away from the checkout, however it got there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import click
import pytest

from tests.support import stores

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_run_now_and_the_data_files(store, tmp_path, origin):
    """Building needs no network: the build backend and the dependencies are borrowed from this environment."""
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if origin == "wheel":
        subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, CHECKOUT], check=True)
        (package,) = tmp_path.glob("maintd-*.whl")
    elif (CHECKOUT / ".git").exists():
        package = f"git+{CHECKOUT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    subprocess.run([*pip, "install", *offline, "--target", tmp_path / "site", package], check=True)

    def installed(*args):
        # -S keeps the editable install of the checkout out of sight.
        path = os.pathsep.join([str(tmp_path / "site"), str(Path(click.__file__).parents[1])])
        command = [sys.executable, "-S", tmp_path / "site" / "bin" / "maintd", *args]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True, capture_output=True
        )

    installed("config", "init")
    run = json.loads(installed("run-now", "--json").stdout)["runs"][0]
    assert run["bytes_after"] < run["bytes_before"] / 2
    stores.assert_sound(store)
