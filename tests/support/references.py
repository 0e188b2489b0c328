"""The files that are generated from the code. `make docs` writes them, and a test holds them true."""

from pathlib import Path

import click

from maintd import cli
from maintd.daemon.unit import Unit
from tests.support import picture

ROOT = Path(__file__).parents[2]
INTRODUCTION = """\
# Commands

<!-- Generated from the commands' own help by `make docs`. -->

Options follow the command. Every command takes these:

| Option | Meaning |
|---|---|
| `--config FILE` | Read this file instead of the [default one](configuration.md). |
| `--db PATH` | Only this database: a path, which needs no configuration file, or its name. Repeatable. |
| `--json` | Print one JSON document. Its fields are only ever added to. |

Results go to standard output and [logs](monitoring.md#log-events) to standard error. With `--json`, a command
that cannot start prints `{"error": {"cause": ..., "next_step": ...}, "exit_code": ...}`.

| Exit code | Meaning |
|---|---|
| 0 | Done, or healthy |
| 1 | A job failed, or a part was left undone |
| 2 | Usage or configuration, including a path that does not exist |
| 3 | The database needs attention: it is damaged, history went missing, or a holder is unsafe |
| 75 | Busy or interrupted: try again later |

For shell completion, add one line to your shell's start-up file:

```sh
eval "$(_MAINTD_COMPLETE=bash_source maintd)"  # ~/.bashrc
eval "$(_MAINTD_COMPLETE=zsh_source maintd)"   # ~/.zshrc
_MAINTD_COMPLETE=fish_source maintd | source   # ~/.config/fish/config.fish
```
"""
COMMON = ("--config", "--db", "--json", "--help")


def commands(group=cli.group, parent=None):
    """The context of every command that does something, with subcommands in place of their group."""
    context = parent or click.Context(group, info_name="maintd")
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        inner = click.Context(command, parent=context, info_name=name)
        yield from commands(command, inner) if isinstance(command, click.Group) else [inner]


def _section(context):
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    lines = [f"## {context.command_path.removeprefix('maintd ')}", "", f"`{usage}`", ""]
    for paragraph in (command.help or "").strip().split("\n\n"):
        text = "\n".join(line.strip() for line in paragraph.splitlines())
        lines += [f"```\n{text[1:].strip()}\n```" if text.startswith("\b") else text, ""]
    records = [option.get_help_record(context) for option in command.params if isinstance(option, click.Option)]
    rows = [record for record in records if record and record[0].split()[0] not in COMMON]
    if rows:
        cells = [[cell.replace("|", "\\|") for cell in row] for row in rows]
        lines += ["| Option | Meaning |", "|---|---|", *(f"| `{name}` | {meaning} |" for name, meaning in cells), ""]
    return "\n".join(lines)


def generated():
    command = ["/usr/local/bin/maintd", "daemon"]
    return {
        ROOT / "docs" / "commands.md": "\n".join([INTRODUCTION, *map(_section, commands())]),
        ROOT / "config" / "defaults.toml": (ROOT / "maintd" / "config" / "template.toml").read_text(),
        ROOT / "systemd" / "user" / "maintd.service": Unit(command).text(),
        ROOT / "systemd" / "system" / "maintd.service": Unit(
            command, {"XDG_RUNTIME_DIR": "/run/user/1000"}, "hermes"
        ).text(),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    readme = ROOT / "README.md"
    readme.write_text(picture.BLOCK.sub(lambda _: picture.draw(), readme.read_text(), count=1))
