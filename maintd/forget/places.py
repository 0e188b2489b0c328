"""Where on this machine copies lie. No other command looks so far: a copy that it overlooks does no harm."""

from dataclasses import replace
from pathlib import Path

from maintd.config.settings import Target
from maintd.repository import raw_copies


def of(target: Target) -> list[Target]:
    """One for each folder. The default one keeps what it had when `backup.dir` was set."""
    default = replace(target, backup=replace(target.backup, dir=None))
    return [target] if default.backup_dir.resolve() == target.backup_dir.resolve() else [target, default]


def raw_folders(target: Target) -> list[Path]:
    """The default folder moves with its database, and its raw copies keep the key of the earlier path."""
    keyed, folder = raw_copies.copies(target), raw_copies.folder(target)
    if target.backup.dir or not folder.resolve().is_relative_to(target.path.parent):
        return keyed
    earlier = {copy for copy in folder.glob("[!.]*") if (copy / target.path.name).exists()}.difference(keyed)
    return [*sorted(earlier), *keyed]
