"""Every public name, parameter, command and flag, one to a line. At a release, from its checkout:

python -m tests.compatibility.interface > tests/compatibility/NUMBER/interface.txt
"""

import ast
import enum
import importlib
import inspect
import pkgutil

import click

import maintd
from tests.support.references import commands


def _assigned(statement):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    return []


def _public(body):
    return [(name, statement) for statement in body for name in _assigned(statement) if not name.startswith("_")]


def parameters(thing):
    """As `(a, b=, *, c)`, where `=` marks a default. Empty for what is not called, or has no signature."""
    if isinstance(thing, click.Command) or not callable(thing):
        return ""
    try:
        signature = inspect.signature(thing)
    except ValueError:
        return ""
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in signature.parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=")


def _names(module):
    yield module.__name__
    for name in getattr(module, "__all__", ()):
        yield f"{module.__name__}:{name}"
    for name, statement in _public(ast.parse(inspect.getsource(module)).body):
        thing = getattr(module, name)
        called = isinstance(statement, ast.FunctionDef | ast.ClassDef) and not (
            inspect.isclass(thing) and issubclass(thing, enum.Enum)
        )
        yield f"{module.__name__}:{name} {parameters(thing) if called else ''}".rstrip()
        if isinstance(statement, ast.ClassDef):
            for member, definition in _public(statement.body):
                if hasattr(thing, member):  # a field without a default shows among the class's parameters
                    shown = parameters(getattr(thing, member)) if isinstance(definition, ast.FunctionDef) else ""
                    yield f"{module.__name__}:{name}.{member} {shown}".rstrip()


def flags(context):
    return [flag for option in context.command.params if isinstance(option, click.Option) for flag in option.opts]


def lines():
    found = pkgutil.walk_packages(maintd.__path__, "maintd.")
    for name in ["maintd", *sorted(module.name for module in found if "._" not in module.name)]:
        yield from dict.fromkeys(_names(importlib.import_module(name)))
    for context in commands():
        yield " ".join(["$", context.command_path, *flags(context)])


if __name__ == "__main__":
    print(*lines(), sep="\n")
