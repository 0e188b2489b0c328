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
# The daemon stops its own children between two slices of work, and then sends its last points.
KillMode={kill_mode}
TimeoutStopSec=45
SyslogIdentifier=maintd
# No Nice= or idle I/O class: a starved maintd would hold the application's write lock for longer.

{sandbox}
[Install]
WantedBy={wanted_by}
"""
_SANDBOX = """\
UMask=0077
NoNewPrivileges=yes
LockPersonality=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
RestrictNamespaces=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6
SystemCallArchitectures=native
SystemCallFilter=@system-service
"""
_NO_SANDBOX = """\
# No sandbox: `stop_command` and `start_command` would inherit it, and sudo, snaps and Podman do not work in one.
# KillMode=process lets what they start outlive maintd.
"""
_USER_SANDBOX = """\
# Nothing more: in a user unit, mount sandboxing implies PrivateUsers=, which hides who holds a database.
"""
_SYSTEM_SANDBOX = """\
# PrivateUsers=, ProcSubset=, ProtectProc= or another Group= would hide who holds a database.
# No ProtectSystem=: databases lie in /etc and /usr too, and one can be added at any time.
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
    runs_commands: bool = False
    """Some database has a `stop_command`."""

    def text(self) -> str:
        identity = [f"User={self.account}\n"] if self.account else []
        identity += [f"Environment={_word(f'{name}={value}')}\n" for name, value in self.environment.items()]
        program, *arguments = self.command
        # systemd expands variables in the arguments, but not in the program's path.
        command = " ".join([_word(program), *(_word(argument).replace("$", "$$") for argument in arguments)])
        return _TEMPLATE.format(
            flag=" --system" if self.account else "",
            scope="" if self.account else " --user",
            command=command,
            identity="".join(identity),
            environment_file="%E/maintd/environment",
            kill_mode="process" if self.runs_commands else "mixed",
            sandbox=self._sandbox(),
            wanted_by="multi-user.target" if self.account else "default.target",
        )

    def _sandbox(self) -> str:
        if self.runs_commands:
            return _NO_SANDBOX
        if not self.account:
            return _SANDBOX + _USER_SANDBOX
        # Root needs its capabilities to read and hand over other people's files.
        powerless = "CapabilityBoundingSet=\n" if self.account != "root" else ""
        return _SANDBOX + _SYSTEM_SANDBOX + powerless


def _word(text: str) -> str:
    if not text.isprintable():
        raise UsageError(f"{text!r} holds a character that a systemd unit cannot.", "Rename it.")
    escaped = text.replace("%", "%%").replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"' if any(character in text for character in " '\"\\;") else escaped
