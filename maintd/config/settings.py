"""Settings after parsing: durations in seconds, sizes in bytes, paths absolute."""

import difflib
import hashlib
import math
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal

from maintd.base.units import DAY


@dataclass(frozen=True)
class Schedule:
    probe_s: float = 60
    backup: str | None = "47 3 * * *"
    """None is "never", here and below."""
    maintain: str | None = "17 2 * * 0"
    timezone: str | None = None
    capture_s: float | None = 5
    verify: str | None = "0 0 1 * *"


@dataclass(frozen=True)
class BackupSettings:
    keep_last: int = 8
    keep_weekly: int = 8
    indexes: bool = False
    dir: Path | None = None
    max_size_bytes: int | None = None
    offsite: str | None = field(default=None, repr=False)
    keep_points_s: float = 7 * DAY
    keep_daily: int = 0
    keep_monthly: int = 0
    encrypt_to: tuple[str, ...] = ()
    """Public keys of age, in lower case."""
    unencrypted: bool = False
    max_points_bytes: int | None = None
    """None: in proportion to the database."""
    max_files_bytes: int | None = 1_000_000_000


@dataclass(frozen=True)
class PruneSettings:
    older_than_s: float | None = 60 * DAY
    archive: bool = True
    abandoned: bool = False
    sources: dict[str, float | None] = field(default_factory=dict)
    keep_archives_s: float | None = None

    def age_for(self, source: object) -> float | None:
        """A name that is nearly this source's may be a typing error, so it can lengthen the age but not shorten it."""
        name = str(source).casefold()
        if name in self.sources:
            return self.sources[name]
        ages = [self.older_than_s, *(self.sources[near] for near in _near(name, tuple(self.sources)))]
        return max(ages, key=lambda age: math.inf if age is None else age)


@lru_cache(maxsize=256)
def _near(name: str, names: tuple[str, ...]) -> list[str]:
    return difflib.get_close_matches(name, names, cutoff=0.75)


@dataclass(frozen=True)
class VacuumSettings:
    max_stall_s: float = 5
    incremental: bool | None = None
    """Unless it is set, only a file of Hermes's is put into incremental mode."""
    stop_service: bool = False


@dataclass(frozen=True)
class RepairSettings:
    auto: Literal["lossless", "all", "off"] = "lossless"


@dataclass(frozen=True)
class AlertSettings:
    urls: tuple[str, ...] = field(default=(), repr=False)
    heartbeat_url: str | None = field(default=None, repr=False)
    some_left_out: bool = False
    """The file has more URLs, whose secrets this process cannot see."""

    @property
    def are_set(self) -> bool:
        return bool(self.urls) or self.some_left_out


@dataclass(frozen=True)
class MetricsSettings:
    textfile: Path | None = None
    listen: str | None = None


@dataclass(frozen=True)
class ExpireRule:
    table: str
    column: str
    unit: Literal["s", "ms", "iso"]
    older_than_s: float | None
    keep_where: str | None = None
    references: Literal["spare", "cascade", "unlink"] | None = None
    """For keys with no ON DELETE action. None: a NOT NULL key cascades, and a nullable one spares the row."""


@dataclass(frozen=True)
class Access:
    """What a person has said, for one command, about the off-site copies."""

    secret_keys: tuple[str, ...] = field(default=(), repr=False)
    host: str | None = None
    """Whose they are, as `--host` takes it."""
    only_offsite: bool = False
    """They are wanted, whatever this machine has."""


@dataclass(frozen=True)
class Target:
    """One managed database and its settings."""

    path: Path
    """With symbolic links resolved, as SQLite resolves them to place its sidecars."""
    name: str
    state_home: Path
    data_home: Path
    """Where its repository lies unless `backup.dir` names another place."""
    service: str | None = None
    schedule: Schedule = Schedule()
    backup: BackupSettings = BackupSettings()
    prune: PruneSettings = field(default_factory=PruneSettings)
    vacuum: VacuumSettings = VacuumSettings()
    repair: RepairSettings = RepairSettings()
    alerts: AlertSettings = AlertSettings()
    metrics: MetricsSettings = MetricsSettings()
    expire: tuple[ExpireRule, ...] = ()
    files: tuple[str, ...] | None = None
    """The application's other files. None: those that it is known to need."""
    upkeep: bool = True
    """False: copies and checks only, and no write unless a command asks for it."""
    managed: bool = True
    """False: left alone, although it would be discovered."""
    others: tuple[Path, ...] = field(default=(), compare=False, repr=False)
    """The other managed databases. They have copies of their own, and so are not among its files."""
    ad_hoc: bool = field(default=False, compare=False)
    """Known only from the command line."""
    listed: bool = field(default=False, compare=False)
    """It has a [[database]]."""
    stop_command: tuple[str, ...] | None = None
    start_command: tuple[str, ...] | None = None
    """Both or neither, and never beside `service`."""
    config_file: Path | None = field(default=None, compare=False)
    """One that a command must be given, since it would not find it."""
    needs_naming: bool = field(default=False, compare=False)
    """A command without `--db` might act on another database, or on more."""
    settings_file: Path | None = field(default=None, compare=False)
    """The configuration that was read, named or not, unless it is empty."""
    access: Access = field(default=Access(), compare=False)

    @property
    def key(self) -> str:
        """Names the file, whatever the configuration calls it."""
        return hashlib.sha256(bytes(self.path)).hexdigest()[:12]

    @property
    def state_dir(self) -> Path:
        return self.state_home / "databases" / self.key
