"""Which filesystem a path lies on."""

import os
import re
from pathlib import Path

SHARED_FILESYSTEMS = re.compile(
    r"nfs\d?|cifs|smb\w*|9p|virtiofs|vboxsf|vmhgfs|prl_fs|drvfs|ceph|afs|lustre|fuse(\..*)?"
)
"""Those whose files another machine may have open."""
MOUNTS = Path("/proc/self/mounts")
FSTAB = Path("/etc/fstab")


def table() -> str:
    return MOUNTS.read_text(errors="replace") if MOUNTS.exists() else ""


def _entries(mounts: str) -> list[tuple[Path, str]]:
    return [
        (Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[1])), fields[2])
        for fields in map(str.split, mounts.splitlines())
    ]


def filesystem_of(path: Path, mounts: str) -> str | None:
    """The type of the innermost mount that holds the path. Of two at one place, the later hides the earlier."""
    best, kind = -1, None
    for point, filesystem in _entries(mounts):
        if path.is_relative_to(point) and len(point.parts) >= best:
            best, kind = len(point.parts), filesystem
    return kind


def is_shared(path: Path) -> bool:
    return bool(SHARED_FILESYSTEMS.fullmatch(filesystem_of(path, table()) or ""))


def is_mounted_alone(file: Path) -> bool:
    return any(point == file for point, _ in _entries(table()))


def disk_of(folder: Path) -> Path:
    """Where the device that holds the folder is mounted."""
    folder = folder.resolve()
    return next(place for place in (folder, *folder.parents) if os.path.ismount(place))


def is_mounted(point: Path) -> bool:
    """A folder that is bound from the same disk shows only in the table."""
    return os.path.ismount(point) or is_mounted_alone(point)


def expected() -> list[Path]:
    """The mount points that the system is set up to have."""
    lines = FSTAB.read_text(errors="replace").splitlines() if FSTAB.exists() else []
    entries = [line for line in lines if len(line.split()) > 2 and not line.lstrip().startswith("#")]
    return [point for point, _ in _entries("\n".join(entries)) if point.is_absolute()]
