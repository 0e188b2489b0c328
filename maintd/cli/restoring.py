"""The ways of `restore` that choose their databases themselves: --file, --if-missing and a snapshot's name."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from maintd import runner
from maintd.cli.common import Invocation
from maintd.config.settings import Target
from maintd.errors import MaintdError, UsageError
from maintd.model import JobResult, Run, Status
from maintd.repository.repository import is_label
from maintd.visit import Visit


def refuse_beside(option: str, others: dict[str, object]) -> None:
    if given := [name for name, value in others.items() if value]:
        raise UsageError(f"{option} does not go with {' or '.join(given)}.", "Give one of them.")


def restore_files(
    invocation: Invocation,
    targets: list[Target],
    typed: Sequence[str],
    wanted: str | None,
    *,
    yes: bool,
    dry_run: bool,
) -> NoReturn:
    from maintd.restore import files

    if not all(typed):  # a script's unset variable must not stand for the whole folder
        raise UsageError("--file is empty.", "Name a file or a folder.")
    by_target: dict[int, list[Path]] = {}
    for path in (Path(text).expanduser() for text in typed):
        by_target.setdefault(_owner(targets, path), []).append(path)
    runs = []
    for place, paths in by_target.items():
        work = partial(files.restore, paths=paths, wanted=wanted, yes=yes)
        runs.append(runner.run(targets[place], invocation.control, "restore-file", work, dry_run=dry_run))
    invocation.finish(runs)


def _owner(targets: list[Target], path: Path) -> int:
    """The place of the database whose folder holds it. A profile's lies inside another's."""
    real = Path(os.path.realpath(path.parent)) / path.name
    folders = [target.path.parent for target in targets]
    nearest = max(filter(real.is_relative_to, folders), key=lambda folder: len(folder.parts), default=None)
    fitting = [place for place, folder in enumerate(folders) if nearest in (None, folder)]
    if len(fitting) > 1:
        names = ", ".join(targets[place].name for place in fitting)
        raise UsageError(f"{path} could belong to any of these: {names}.", "Choose with --db NAME.")
    return fitting[0]


def having_snapshot(invocation: Invocation, targets: list[Target], name: str | None) -> list[Target]:
    """Among several, those that this machine knows to have one of that name. All, if none has or it is a time."""
    if len(targets) == 1 or not is_label(name or ""):
        return targets

    def has_it(visit: Visit) -> bool:
        return bool(visit.repository.snapshot(name or "", ask_remote=False))

    return [target for target in targets if runner.consult(target, invocation.control, has_it)] or targets


def one_having(invocation: Invocation, name: str | None) -> Target:
    """The one database, or else the one that has a snapshot of that name."""
    targets = having_snapshot(invocation, invocation.targets, name)
    return targets[0] if len(targets) == 1 else invocation.one_target()


def restore_if_missing(invocation: Invocation, target: Target, *, dry_run: bool) -> Run:
    """For a file that is there it takes no lock, so that another maintd at work cannot fail an application's start."""
    task = "restore-to" if os.path.lexists(target.path) else "restore"
    return runner.run(target, invocation.control, task, _if_missing, dry_run=dry_run)


def _if_missing(visit: Visit) -> JobResult:
    from maintd.restore import store

    path, repository = visit.target.path, visit.repository
    if os.path.lexists(path) or not visit.locked:
        return JobResult(status=Status.SKIPPED, summary=f"{path} is there, and was left as it is.")
    repository.require_disk()
    has_had_copies = repository.notes().serials or repository.local("backup", "points")
    if not (has_had_copies or repository.copies("backup", "points", offsite=True)):
        folder = repository.mirror.remote.local_folder if visit.target.backup.offsite else None
        if folder and not folder.is_dir():  # the application would start empty, and hide its history
            raise MaintdError(
                f"There is no folder {folder}, so whether {path} has an off-site copy cannot be told.",
                "Mount it or, at the very first start, make it.",
            )
        return JobResult(status=Status.SKIPPED, summary=f"There has never been a copy of {path}, so nothing was made.")
    return store.restore(visit, None, None, yes=False)
