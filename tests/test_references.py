"""The reference pages, units and examples say what the code does."""

import ast
import json
import re
import subprocess
import sys
import tomllib

import pytest

from maintd import cli
from maintd.config import display, keys, load
from maintd.report import metrics, problems
from tests.support import app, picture
from tests.support.cli import maintd
from tests.support.references import ROOT, generated


def table(page):
    """The second cell of each row, by the name in its first."""
    return dict(re.findall(r"(?m)^\| `([^`]+)` \|([^|]*)\|", (ROOT / "docs" / page).read_text()))


def test_generated_files_are_current():
    stale = [str(path.relative_to(ROOT)) for path, text in generated().items() if path.read_text() != text]
    assert stale == [], "run `make docs`"


def test_every_key_is_documented_with_its_default():
    sections = keys.SECTIONS | {"": keys.TOP, "database": keys.DATABASE, "database.expire": keys.EXPIRE}
    documented = table("configuration.md")
    assert documented.keys() == {f"{name}.{key}".lstrip(".") for name, section in sections.items() for key in section}
    defaults = display.as_document(load(ROOT / "config" / "defaults.toml"))
    for section in keys.SECTIONS:
        for key, value in defaults[section].items():
            assert documented[f"{section}.{key}"].strip(" `") == ("" if value is None else json.dumps(value))


@pytest.mark.parametrize("page", ["configuration.md", "monitoring.md"])
def test_the_examples_in_the_manual_load(configure, page):
    examples = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs" / page).read_text())
    assert examples
    for example in examples:
        assert len(load(configure(example)).targets) == len(tomllib.loads(example).get("database", []))


def test_every_problem_and_metric_is_documented():
    assert table("monitoring.md").keys() == {*problems.KINDS, *(f"maintd_{name}" for name in metrics.GAUGES)}


def logged_events():
    for file in (ROOT / "maintd").rglob("*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if isinstance(call, ast.Call) and re.search(r"\b(info|warning|error|say|_log)$", ast.unparse(call.func)):
                texts = [argument.value for argument in call.args if isinstance(argument, ast.Constant)]
                yield from (text for text in texts if re.fullmatch(r"[a-z_]+\.[a-z_]+", str(text)))


def test_every_log_event_is_documented():
    assert sorted(table("log-events.md")) == sorted(set(logged_events())), "update docs/log-events.md"


def test_the_python_example_runs(tmp_path):
    app.script(tmp_path / "app.db", "CREATE TABLE notes AS SELECT 'hello' AS body")
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text())
    done = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True)
    assert "backup ok Verified app-" in done.stdout, done.stderr


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text())
    assert named
    assert [name for name in named if not any((ROOT / top / name).exists() for top in ("", "maintd", "tests"))] == []


def test_the_readmes_picture_is_what_status_prints():
    def shape(text):
        return re.sub(r"[\d.:]*\d|[▁-█]|\b[MTWFS][a-u]{2}\b", "0", text)

    assert shape(picture.BLOCK.search((ROOT / "README.md").read_text())[0]) == shape(picture.draw()), "run `make docs`"


def test_the_help_has_every_command_once_and_fits_a_terminal():
    said = maintd("--help").out
    everyday = re.findall(r"(?m)^  ([a-z][a-z-]+)  ", said)
    others = ", ".join(re.findall(r"(?m)^  [A-Z].{8} (.+)", said)).split(", ")
    assert sorted(everyday + others) == sorted(cli.COMMANDS)
    assert len(said.splitlines()) < 24
    assert max(map(len, said.splitlines())) <= 80 and "..." not in said.partition("\n")[2]
