"""The text of the systemd units. The files in systemd/ are this text for the usual paths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from maintd.errors import UsageError

NAME = "maintd.service"

_TEMPLATE = """\
# `maintd install{flag}` writes this unit with the paths of your installation, and replaces it when run again.
# Keep changes of your own in a drop-in: systemctl{scope} edit maintd

[Unit]
Description=maintd: SQLite backups, upkeep and repair
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={command}
ExecReload=kill -HUP $MAINPID
{identity}# Secrets that the configuration takes from variables.
EnvironmentFile=-{environment_file}
Restart=on-failure
RestartSec=10
# The pings come from a scheduled job, so they prove the scheduler alive.
WatchdogSec=120
# The daemon stops its own children, between two slices of work.
KillMode=mixed
TimeoutStopSec=15
SyslogIdentifier=maintd
# No Nice= or idle I/O class: a starved maintd would hold the application's write lock for longer.

UMask=0077
NoNewPrivileges=yes
LockPersonality=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
RestrictNamespaces=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6
SystemCallArchitectures=native
SystemCallFilter=@system-service
{sandbox}
[Install]
WantedBy={wanted_by}
"""
_USER_SANDBOX = """\
# Nothing more: in a user unit, mount sandboxing implies PrivateUsers=, which hides who holds a database.
"""
_SYSTEM_SANDBOX = """\
# PrivateUsers=, ProcSubset=, ProtectProc= or another Group= would hide who holds a database.
ProtectSystem=full
PrivateDevices=yes
ProtectClock=yes
ProtectKernelModules=yes
"""


@dataclass(frozen=True)
class Unit:
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    account: str | None = None
    """Whom a system unit runs as. None makes it a user unit."""

    def text(self) -> str:
        identity = [f"User={self.account}\n"] if self.account else []
        identity += [f"Environment={_word(f'{name}={value}')}\n" for name, value in self.environment.items()]
        program, *arguments = self.command
        # systemd expands variables in the arguments, but not in the program's path.
        command = " ".join([_word(program), *(_word(argument).replace("$", "$$") for argument in arguments)])
        # Root needs its capabilities to read and hand over other people's files.
        powerless = "CapabilityBoundingSet=\n" if self.account != "root" else ""
        return _TEMPLATE.format(
            flag=" --system" if self.account else "",
            scope="" if self.account else " --user",
            command=command,
            identity="".join(identity),
            environment_file="%E/maintd/environment",
            sandbox=_SYSTEM_SANDBOX + powerless if self.account else _USER_SANDBOX,
            wanted_by="multi-user.target" if self.account else "default.target",
        )


def _word(text: str) -> str:
    if not text.isprintable():
        raise UsageError(f"{text!r} holds a character that a systemd unit cannot.", "Rename it.")
    escaped = text.replace("%", "%%").replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"' if any(character in text for character in " '\"\\;") else escaped
