"""Whether the application could be stopped when a restore needs it. Nothing here stops or starts anything."""

import os
import shutil
from collections.abc import Iterator

from maintd import app_service
from maintd.config.settings import Target
from maintd.doctor.system import Advice
from maintd.sqlite import holders

_CHECK = "service"


def of_service(target: Target) -> Iterator[Advice]:
    if target.service:
        yield _of_unit(target, target.service)
    elif target.stop_command and target.start_command:
        programs = {"stop_command": target.stop_command[0], "start_command": target.start_command[0]}
        advice = [
            Advice(_CHECK, "problem", f"`{key}` names {program}, which cannot be run.", "Give the program's full path.")
            for key, program in programs.items()
            if not shutil.which(program)
        ]
        yield from advice or [Advice(_CHECK, "ok", "The programs that stop and start the application are there.")]


def _of_unit(target: Target, unit: str) -> Advice:
    answers = {scope: app_service.describe(scope, unit) for scope in app_service.SCOPES}
    loaded = {scope: facts for scope, facts in answers.items() if facts and facts.get("LoadState") == "loaded"}
    if not loaded:
        return _not_found(target, unit, [scope for scope, facts in answers.items() if facts is None])
    running = [scope for scope, facts in loaded.items() if facts.get("ActiveState") not in ("inactive", "failed")]
    scope = next(iter(running or loaded))
    facts, named = loaded[scope], f"The {scope.removeprefix('--')} unit {unit}"
    if facts.get("CanStop") == "no":
        return Advice(_CHECK, "problem", f"{named} refuses to be stopped.", "Remove its RefuseManualStop= setting.")
    if scope == "--system" and os.geteuid():
        return Advice(
            _CHECK,
            "warning",
            f"{named} can be stopped only by root, or with a polkit rule.",
            f"See that `systemctl --no-ask-password restart {unit}` works for this user, or restore as root.",
        )
    found = holders.find(target.path)
    if found and not (running and any(_belongs(holder.pid, facts) for holder in found)):
        return Advice(
            _CHECK,
            "warning",
            f"The database is held by {holders.names(found)}, which does not seem to be part of {unit}.",
            "Check that `service` names the unit that uses this database. Each Hermes profile has its own.",
        )
    return Advice(_CHECK, "ok", f"{named} is {facts.get('ActiveState')}, and maintd can stop it.")


def _not_found(target: Target, unit: str, unreachable: list[str]) -> Advice:
    if len(unreachable) == len(app_service.SCOPES):
        text = f"`service` names {unit}, but systemd cannot be reached from here."
        return Advice(_CHECK, "problem", text, "Run maintd where it can be, or use `stop_command` and `start_command`.")
    text, remedy = f"systemd has no usable unit {unit}.", "Correct `service`; `systemctl --user list-units` has names."
    if os.geteuid() == 0 and target.path.stat().st_uid:
        text += " Root does not see the units of the database's owner."
        remedy += " For a user unit, run maintd as that user."
    elif "--user" in unreachable:
        text += " This user's own manager cannot be reached."
        remedy += " For a user unit, set XDG_RUNTIME_DIR and run `loginctl enable-linger`."
    return Advice(_CHECK, "problem", text, remedy)


def _belongs(pid: int, facts: dict[str, str]) -> bool:
    try:
        groups = (holders.PROC / str(pid) / "cgroup").read_text(errors="replace")
    except OSError:
        return True  # it is gone, or hidden, which is no evidence
    return str(pid) == facts.get("MainPID") or f"/{facts.get('Id')}" in groups
