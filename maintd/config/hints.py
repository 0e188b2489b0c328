"""Every command that maintd prints acts, when pasted, on the database that it was printed for."""

import re
import shlex
from typing import Any, TypeVar, cast

from msgspec import Struct, structs

from maintd.config.settings import Target
from maintd.errors import MaintdError

_T = TypeVar("_T")
_HINT = re.compile(r"`maintd ([^`]+)`")
_ABOUT_NO_DATABASE = ("alerts", "config", "daemon", "install", "uninstall")


def command(target: Target, words: str) -> str:
    """For status and alerts, which may be read in any shell. `words` are quoted already."""
    return _with_options(target, words, name_database=True)


def aimed(value: _T, target: Target) -> _T:
    """Give each `maintd ...` the options that it needs, in a message or anywhere in a result.

    The runner does this to all that it makes public. It is not for a result that holds a user's text.
    """
    return cast(_T, _aimed(value, target))


def _aimed(value: Any, target: Target) -> Any:
    if type(value) is str:
        return _HINT.sub(lambda hint: f"`{_with_options(target, hint[1], name_database=target.needs_naming)}`", value)
    if type(value) is list:
        return [_aimed(item, target) for item in value]
    if type(value) is dict:
        return {key: _aimed(item, target) for key, item in value.items()}
    if isinstance(value, Struct):
        return structs.replace(value, **_aimed(structs.asdict(value), target))
    return value


def aim_error(error: MaintdError, target: Target) -> None:
    error.cause, error.next_step = aimed(error.cause, target), aimed(error.next_step, target)
    error.args = (aimed(str(error), target),)


def _with_options(target: Target, words: str, *, name_database: bool) -> str:
    given, options = words.split(), []
    if name_database and given[0] not in _ABOUT_NO_DATABASE and not {"--db", "--all"}.intersection(given):
        options += ["--db", str(target.path)]
    if target.config_file and "--config" not in given:
        options += ["--config", str(target.config_file)]
    return f"maintd {words} {shlex.join(options)}".rstrip()
