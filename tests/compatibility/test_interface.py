"""What a release let programs import, call and type must go on working."""

import inspect
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

from maintd._moved import MOVED
from tests.compatibility.interface import flags
from tests.support.references import commands

RELEASED = [line for file in Path(__file__).parent.glob("*/interface.txt") for line in file.read_text().splitlines()]


def broken_by(now, then):
    """What a call written for the parameters `then` would meet in the signature `now`."""
    old = inspect.signature(eval(f"lambda {then[1:-1].replace('=', '=0')}: 0"))
    named = [p for p in old.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    for given in (named, [p for p in named if p.default is p.empty]):
        positional = [p.name for p in given if p.kind is not p.KEYWORD_ONLY]
        try:
            bound = now.bind(*positional, **{p.name: p.name for p in given if p.kind is p.KEYWORD_ONLY})
        except TypeError as error:
            return str(error)
        if any(name != argument for name, argument in bound.arguments.items()):
            return f"its parameters are now {now}"
    return None


def test_every_released_name_imports_and_takes_its_old_arguments():
    broken = {}
    for line in RELEASED:
        name, _, parameters = line.partition(" ")
        if name != "$":
            try:
                thing = resolve_name(name if ":" in name else f"{name}:")
            except (ImportError, AttributeError) as error:
                broken[name] = str(error)
                continue
            if parameters and (problem := broken_by(inspect.signature(thing), parameters)):
                broken[name] = problem
    assert len(RELEASED) > 1_000
    assert broken == {}


@pytest.mark.parametrize(
    "now", ["lambda b, a=0, *, c: 0", "lambda a, b, *, c: 0", "lambda a, b=0: 0", "lambda a, *, c: 0"]
)
def test_a_changed_signature_is_noticed(now):
    assert broken_by(inspect.signature(eval(now)), "(a, b=, *, c)")
    assert not broken_by(inspect.signature(lambda a, b=0, more=0, *, c: 0), "(a, b=, *, c)")


def test_every_released_command_takes_its_old_flags():
    now = {context.command_path: flags(context) for context in commands()}
    typed = [line.removeprefix("$ ").split(" --") for line in RELEASED if line.startswith("$")]
    assert typed
    for command, *old in typed:
        assert {f"--{flag}" for flag in old} <= set(now[command]), command


@pytest.mark.parametrize("old", [*MOVED, "maintd.repair.salvage.build"])
def test_a_module_that_moved_is_the_same_under_both_names(old):
    new = MOVED.get(old, "maintd.salvage.build")
    package, _, last = old.rpartition(".")
    code = f"from {package} import {last} as a; import {old} as b, {new} as c; assert a is b is c, (a, b, c)"
    subprocess.run([sys.executable, "-c", f"{code}; assert c.__spec__.name == {new!r}"], check=True)
