"""Putting the unit in place, and taking it away."""

import os
import pwd
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from maintd.base import files
from maintd.config import Config, source, values
from maintd.daemon.unit import NAME, Unit
from maintd.errors import MaintdError, UsageError

XDG_FOLDERS = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME")
LOCATIONS = ("HERMES_HOME", *XDG_FOLDERS, "TZ")
"""Variables that decide where things are, and which the service must therefore share with the shell."""
SET_BY_SYSTEMD = ("HOME", "USER", "LOGNAME", "PATH", "SHELL", "XDG_RUNTIME_DIR")
USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"
_FOR_THE_NETWORK = re.compile(r"(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE")
_FOR_A_REMOTE = re.compile(r"(AWS|AZURE|OS|ST)_\w+|GOOGLE_APPLICATION_CREDENTIALS|SSH_AUTH_SOCK")
"""What rclone takes from the environment with `env_auth`, or for SFTP."""
_FOR_COMMANDS = re.compile(r"DOCKER_\w+|CONTAINER_HOST|COMPOSE_\w+|KUBECONFIG")
PASSING = ("SSH_AUTH_SOCK", "AWS_SESSION_TOKEN")
"""Variables whose values end with a login."""


@dataclass(frozen=True)
class Manager:
    """The user's systemd, or the system's."""

    system: bool

    @property
    def _config_home(self) -> Path:
        return Path("/etc") if self.system else source.config_home()

    @property
    def unit_file(self) -> Path:
        return self._config_home / "systemd" / ("system" if self.system else "user") / NAME

    @property
    def environment_file(self) -> Path:
        return self._config_home / "maintd" / "environment"

    @property
    def unit_text(self) -> str:
        """Empty if none is installed."""
        try:
            return self.unit_file.read_text(errors="replace")
        except OSError:
            return ""

    @property
    def has_sandbox(self) -> bool:
        return "\nNoNewPrivileges=yes" in self.unit_text

    def lacks(self, config: Config) -> list[str]:
        """The variables that these settings take from this shell, and that the installed service does not have."""
        kept = ""
        with suppress(OSError):
            kept = self.environment_file.read_text(errors="replace")
        names = [name for name in variables_for(config) if not re.search(rf"(?m)^\s*{re.escape(name)}\s*=", kept)]
        folders = _unusual_folders(["rclone"])
        return names if all(folder in self.unit_text for folder in folders) else [*names, "PATH"]

    @property
    def journal_command(self) -> str:
        return f"journalctl{'' if self.system else ' --user'} -u maintd"

    def _systemctl(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = ["systemctl", "--no-ask-password", *([] if self.system else ["--user"]), *arguments]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")

    def _must(self, *arguments: str) -> None:
        if (done := self._systemctl(*arguments)).returncode:
            said = " ".join(done.stderr.strip().splitlines()[:1]).rstrip(".")
            raise MaintdError(f"`systemctl {' '.join(arguments)}` failed: {said}.", f"See `{self.journal_command}`.")

    def require(self) -> None:
        otherwise = "run `maintd daemon` under another supervisor, or `maintd run-now` from cron."
        if not shutil.which("systemctl"):
            raise UsageError("This machine has no systemd.", f"Instead, {otherwise}")
        if self.system and os.geteuid() != 0:
            raise UsageError("Only root can change a system unit.", "Run the command again with sudo.")
        if self._systemctl("show", "--property=Version").returncode:
            first = "" if self.system else "Log in as this user directly (not with su or sudo), use --system, or "
            raise UsageError(
                f"{'The system' if self.system else 'This user'}'s systemd is not running or cannot be reached.",
                f"{first or 'Instead, '}{otherwise}",
            )

    def install(self, unit: Unit, variables: dict[str, str]) -> None:
        """Returns once the daemon has said that it is ready."""
        if variables:
            self._keep_variables(variables)
        files.make_folder(self.unit_file.parent)
        with files.publishing(self.unit_file) as partial:
            partial.write_text(unit.text())
            partial.chmod(0o644)
        self._must("daemon-reload")
        self._must("enable", NAME)
        self._must("restart", NAME)
        self._must("is-active", NAME)

    def _keep_variables(self, variables: dict[str, str]) -> None:
        """In a file of their own, because anybody may read a unit. Lines for other variables stay."""
        file = self.environment_file
        lines = file.read_text().splitlines() if file.exists() else []
        lines = [line for line in lines if line.partition("=")[0].strip() not in variables]
        lines += [f'{name}="' + re.sub(r'([\\"$`])', r"\\\1", value) + '"' for name, value in variables.items()]
        if self.system and not file.parent.exists():
            # The service's user looks for config.toml in here.
            files.make_folder(file.parent).chmod(0o755)
        files.make_folder(file.parent)
        files.publish(file, os.fsencode("".join(f"{line}\n" for line in lines)))

    def uninstall(self) -> None:
        self._must("disable", "--now", NAME)
        self.unit_file.unlink()
        self._must("daemon-reload")


def installed() -> Manager | None:
    """The one that has a unit for this user's daemon."""
    user, system = Manager(system=False), Manager(system=True)
    if user.unit_file.exists():
        return user
    is_ours = f"\nUser={login()}\n" in system.unit_text and Path.home() == Path(f"~{login()}").expanduser()
    return system if is_ours else None


def become(account: str) -> None:
    """Look for settings and databases where that user's service will."""
    try:
        entry = pwd.getpwnam(account)
    except KeyError:
        raise UsageError(f"There is no user {account!r}.", "Give the databases' owner with --user.") from None
    if entry.pw_uid != os.geteuid():
        os.environ["HOME"] = entry.pw_dir
        for name in XDG_FOLDERS:
            os.environ.pop(name, None)


def login() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def lingers() -> bool:
    return Path("/var/lib/systemd/linger", login()).exists()


def linger() -> bool:
    """Have this user's services run without a login. Returns whether they now do."""
    if not lingers() and shutil.which("loginctl"):
        command = ["loginctl", "--no-ask-password", "enable-linger", login()]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    return lingers()


def program() -> list[str]:
    """What starts this maintd, whatever the PATH."""
    script = Path(sys.executable).with_name("maintd")
    return [str(script)] if script.exists() else [sys.executable, "-P", "-m", "maintd"]


def unit_for(config: Config, account: str | None, *, name_the_file: bool) -> Unit:
    command = [*program(), "daemon", *(["--config", str(config.file)] if name_the_file else [])]
    command += [word for path in config.selected for word in ("--db", str(path))]
    environment = {name: os.environ[name] for name in LOCATIONS if os.environ.get(name)}
    if "HERMES_HOME" in environment:
        environment["HERMES_HOME"] = str(Path(environment["HERMES_HOME"]).expanduser().absolute())
    commands = [command for target in config.targets for command in (target.stop_command, target.start_command)]
    if folders := _unusual_folders(["rclone", *(command[0] for command in commands if command)]):
        environment["PATH"] = os.pathsep.join([*folders, USUAL_PATH])
    if account:
        # So that it can reach that user's systemd, to stop and start the application.
        environment["XDG_RUNTIME_DIR"] = f"/run/user/{pwd.getpwnam(account).pw_uid}"
    return Unit(command, environment, account, runs_commands=any(commands))


def _unusual_folders(programs: list[str]) -> list[str]:
    """Where this shell finds those that a service would not find, or would find in another version."""
    folders = []
    for name in programs:
        found, usual = shutil.which(name), shutil.which(name, path=USUAL_PATH)
        if found and not (usual and Path(found).samefile(usual)):
            folders.append(str(Path(found).absolute().parent))
    return list(dict.fromkeys(folders))


def variables_for(config: Config) -> dict[str, str]:
    """What the configuration and rclone take from this shell's environment, which a service does not inherit."""
    text = re.sub(r"(?m)^\s*#.*", "", source.read_text(config.file)) if config.file else ""
    names = set(re.findall(r"(?:\$\{?|env:)([A-Za-z_]\w*)", text))
    places = [scope.backup.offsite for scope in config.scopes if scope.backup.offsite]
    has_remote = any(map(values.names_a_remote, places))
    has_alerts = any(scope.alerts.urls or scope.alerts.heartbeat_url for scope in config.scopes)
    if places:
        names.update(name for name in os.environ if name.startswith("RCLONE_"))
    if has_remote:
        names.update(filter(_FOR_A_REMOTE.fullmatch, os.environ))
    if has_remote or has_alerts:
        names.update(filter(_FOR_THE_NETWORK.fullmatch, os.environ))
    if any(target.stop_command for target in config.targets):
        names.update(filter(_FOR_COMMANDS.fullmatch, os.environ))
    return {name: os.environ[name] for name in sorted(names - {*LOCATIONS, *SET_BY_SYSTEMD}) if name in os.environ}
