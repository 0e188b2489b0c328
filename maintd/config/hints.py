"""Every command that maintd prints acts, when pasted, on the database that it was printed for."""

import re
import shlex

from maintd.config.settings import Target
from maintd.errors import MaintdError

_HINT = re.compile(r"`maintd ([^`]+)`")
_ABOUT_NO_DATABASE = ("alerts", "config", "daemon", "install", "uninstall")


def command(target: Target, words: str) -> str:
    """For status and alerts, which may be read in any shell. `words` are quoted already."""
    return _with_options(target, words, name_database=True)


def aimed(text: str, target: Target) -> str:
    """Give each `maintd ...` in a message the options that it needs."""

    def aim(hint: re.Match[str]) -> str:
        return f"`{_with_options(target, hint[1], name_database=target.needs_naming)}`"

    return _HINT.sub(aim, text)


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
