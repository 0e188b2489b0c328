"""Settings, the file they come from, and the databases they apply to."""

import os
import unicodedata
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from maintd.config import discovery, keys, known, names, source
from maintd.config.settings import (
    AlertSettings,
    BackupSettings,
    ExpireRule,
    MetricsSettings,
    PruneSettings,
    RepairSettings,
    Schedule,
    Target,
    VacuumSettings,
)
from maintd.errors import UsageError

Entry = dict[str, Any]
"""A table of the file after reading: only what it sets, by attribute name."""


@dataclass
class Config:
    file: Path | None
    state_home: Path
    selected: Sequence[Path] = ()
    """The paths given with `--db`."""
    discover: bool = True
    schedule: Schedule = field(default_factory=Schedule)
    backup: BackupSettings = field(default_factory=BackupSettings)
    prune: PruneSettings = field(default_factory=PruneSettings)
    vacuum: VacuumSettings = field(default_factory=VacuumSettings)
    repair: RepairSettings = field(default_factory=RepairSettings)
    alerts: AlertSettings = field(default_factory=AlertSettings)
    metrics: MetricsSettings = field(default_factory=MetricsSettings)
    entries: list[Entry] = field(default_factory=list, repr=False)
    missing_secrets: list[UsageError] = field(default_factory=list)
    """Alert settings left out because their variable or file is not there."""
    targets: list[Target] = field(default_factory=list)
    is_empty: bool = False
    """The file sets nothing, as when it has been cut to no bytes."""
    named: bool = False
    """The file was given with `--config`."""

    @property
    def scopes(self) -> "list[Config | Target]":
        """Everything that has sections: the file as a whole, and each database."""
        return [self, *self.targets]

    def require_secrets(self) -> None:
        if self.missing_secrets:
            raise self.missing_secrets[0]

    def find_targets(self) -> list[Target]:
        """The databases to manage as the disk is now, without reading the file again."""
        found = self._candidates(self.selected)
        if self.selected:
            return [found[identity] for identity in dict.fromkeys(map(_identity, self.selected)) if identity in found]
        listed = {_identity(entry["path"]) for entry in self.entries}
        return [target for identity, target in found.items() if self._is_managed(target, identity in listed)]

    def target_for(self, path: Path) -> Target:
        """The settings for any path, managed or not, there or not."""
        return self._candidates([*self.selected, path])[_identity(path)]

    def _is_managed(self, target: Target, is_listed: bool) -> bool:
        return target.managed and (is_listed or self._is_discovered(target))

    def _first_name(self, path: Path, entry: Entry) -> str:
        """Earlier releases called every database after its file, and one with copies from then stays so."""
        target = self._target(path, "", entry)
        old_place = target.backup.dir or path.parent / "backups" / "maintd"
        has_old_copies = _exists(target.state_dir / "record.json") and _exists(old_place)
        return names.telling(path)[0] if entry and not has_old_copies else names.of_file(path)

    def _is_discovered(self, target: Target) -> bool:
        # A store that has vanished is a loss to report, not one database fewer.
        was_there = bool(known.read(target.state_dir).path) or _exists(target.path.parent / "backups" / "maintd")
        was_there = was_there or (_exists(target.path.parent) and _exists(target.state_dir / "record.json"))
        return self.discover and (_exists(target.path) or was_there)

    def _candidates(self, others: Sequence[Path]) -> dict[object, Target]:
        """Every candidate gets its name before any is chosen, so that a name does not depend on `--db`.

        One that has copies keeps the name under which they were taken, unless the file gives it another.
        """
        settled = {Path(one.path): one.name for one in known.every(self.state_home)}
        homes = discovery.hermes_stores([*others, *settled])
        stores = {_identity(path): (path, name) for path, name in reversed(homes.items())}
        entries = {_identity(entry["path"]): entry for entry in self.entries}
        paths = [path for path, _ in reversed(stores.values())]
        paths += [entry["path"] for entry in self.entries]
        taken = {entry["name"].casefold() for entry in self.entries if "name" in entry}
        spoken_for = {settled[path].casefold(): path for path in map(_real, reversed(paths)) if path in settled}
        found: dict[object, Target] = {}
        for path in (*paths, *others):
            if (identity := _identity(path)) in found:
                continue
            entry, real = entries.get(identity, {}), _real(path)
            usual = stores[identity][1] if identity in stores else settled.get(real) or self._first_name(real, entry)
            target = self._target(real, entry.get("name", usual), entry)
            if "name" not in entry and (usual.casefold() in taken or spoken_for.get(usual.casefold(), real) != real):
                target = replace(target, name=f"{usual}-{target.key[:6]}")
            taken.add(target.name.casefold())
            found[identity] = replace(target, listed=bool(entry), ad_hoc=not entry and identity not in stores)
        implied = self._implied({key: target for key, target in found.items() if not target.ad_hoc}, entries)
        file = self.file if self.named else None
        managed = [target.path for target in found.values() if target.managed and not target.ad_hoc]
        return {
            key: replace(
                target,
                config_file=file,
                needs_naming=key != implied,
                others=tuple(path for path in managed if path != target.path),
            )
            for key, target in found.items()
        }

    def _implied(self, candidates: dict[object, Target], listed: Container[object]) -> object:
        """The one database that a command without `--db` means, whatever $HERMES_HOME is in that shell."""
        managed = [key for key, target in candidates.items() if self._is_managed(target, key in listed)]
        if len(managed) == 1 and (managed[0] in listed or managed[0] == _identity(discovery.USUAL_STORE)):
            return managed[0]
        return None

    def _target(self, path: Path, name: str, entry: Entry) -> Target:
        sections = {section: replace(getattr(self, section), **entry.get(section, {})) for section in keys.SECTIONS}
        sections["prune"] = replace(sections["prune"], sources=self.prune.sources | sections["prune"].sources)
        expire = tuple(entry.get("expire", ()))
        application: Entry = {key: entry.get(key) for key in ("service", "stop_command", "start_command")}
        application |= {key: entry[key] for key in ("files", "upkeep", "managed") if key in entry}
        file = None if self.is_empty else self.file
        data_home = source.xdg_folder("XDG_DATA_HOME", ".local/share") / "maintd"
        return Target(
            path, name, self.state_home, data_home, expire=expire, settings_file=file, **application, **sections
        )


def load(config_file: Path | None = None, databases: Sequence[Path] = ()) -> Config:
    """Raises UsageError for a bad file. A database that is missing is the caller's to report."""
    file = config_file.expanduser().absolute() if config_file else source.default_file()
    config = Config(file, source.state_home(), named=config_file is not None)
    if file:
        document = source.read_toml(file)
        config.is_empty = not document
        _apply(config, keys.Reader(file), document)
    config.selected = [_chosen(config, word) for word in databases]
    config.targets = config.find_targets()
    return config


def _chosen(config: Config, word: Path) -> Path:
    """What `--db` means: a file, or else the database of that name."""
    if len(word.parts) == 1 and not os.path.isfile(word):  # noqa: PTH113 (Path's version raises on odd input)
        name = unicodedata.normalize("NFC", str(word)).strip().casefold()
        for target in config._candidates(()).values():
            if target.name.casefold() == name:
                return target.path
    return _real(word)


def check(file: Path, document: dict[str, Any]) -> None:
    """Raises UsageError if the file would not load with this in it."""
    _apply(Config(file, source.state_home()), keys.Reader(file), document)


def _apply(config: Config, reader: keys.Reader, document: dict[str, Any]) -> None:
    top = _with_sections(reader, reader.table(document, keys.TOP, "", nested=[*keys.SECTIONS, "database"]), "")
    config.discover = top.get("discover", True)
    for section in keys.SECTIONS:
        setattr(config, section, replace(getattr(config, section), **top.get(section, {})))
    by_file: dict[object, Entry] = {}
    for number, table in enumerate(reader.tables(top.get("database", []), "database"), start=1):
        entry = _entry(reader, table, f"database[{number}]")
        _merge(reader, by_file.setdefault(_identity(entry["path"]), {}), entry, f"database[{number}]")
    config.entries = list(by_file.values())
    for entry in config.entries:
        _require_one_way_to_stop(reader, entry)
        _refuse_misplaced_ages(reader, config, top, entry)
    given: set[str] = set()
    for name in (entry["name"] for entry in config.entries if "name" in entry):
        if name.casefold() in given:
            raise reader.refusal(f'name = "{name}"', "is given to two databases. Rename one of them.")
        given.add(name.casefold())
    config.missing_secrets = reader.missing_secrets


def _require_one_way_to_stop(reader: keys.Reader, entry: Entry) -> None:
    where = f"the [[database]] for {entry['path']}"
    if ("stop_command" in entry) != ("start_command" in entry):
        raise reader.refusal(where, "has only one of `stop_command` and `start_command`. Give both.")
    if "stop_command" in entry and "service" in entry:
        raise reader.refusal(where, "has both `service` and `stop_command`. Keep one way to stop the application.")


def _refuse_misplaced_ages(reader: keys.Reader, config: Config, top: Entry, entry: Entry) -> None:
    """TOML gives a line at the end of the file to the last [[database]], and Hermes would be pruned as before."""
    others = [other["path"] for other in config.entries if other is not entry]
    others += filter(_exists, discovery.hermes_stores(())) if config.discover else ()
    if entry["path"].name == discovery.STORE or all(other.name != discovery.STORE for other in others):
        return
    for key, attribute in (("older_than", "older_than_s"), ("sources", "sources")):
        if attribute in entry.get("prune", {}) and attribute not in top.get("prune", {}):
            raise reader.refusal(
                f"`prune.{key}`",
                f"stands under the [[database]] for {entry['path']}, so it does not apply to Hermes. "
                "Move it to the top of the file. If it is meant for that database alone, set it at the top as well.",
            )


def _with_sections(reader: keys.Reader, table: Entry, where: str) -> Entry:
    return table | {
        section: reader.table(table[section], section_keys, f"{where}.{section}".lstrip("."))
        for section, section_keys in keys.SECTIONS.items()
        if section in table
    }


def _entry(reader: keys.Reader, table: object, where: str) -> Entry:
    entry = reader.table(table, keys.DATABASE, where, nested=[*keys.SECTIONS, "expire"], needs=["path"])
    needs = ("table", "column", "unit", "older_than")
    entry["expire"] = [
        ExpireRule(**reader.table(rule, keys.EXPIRE, f"{where}.expire[{number}]", needs=needs))
        for number, rule in enumerate(reader.tables(entry.get("expire", []), "database.expire"), start=1)
    ]
    return _with_sections(reader, entry, where)


def _merge(reader: keys.Reader, into: Entry, entry: Entry, where: str) -> None:
    """Two entries for one file are one database, known by the first path and name."""
    for name, value in entry.items():
        if isinstance(value, dict):
            _merge(reader, into.setdefault(name, {}), value, f"{where}.{name}")
        elif isinstance(value, list):
            into[name] = list(dict.fromkeys([*into.get(name, []), *value]))
        elif into.setdefault(name, value) != value and name not in ("path", "name"):
            key = name.removesuffix("_s").removesuffix("_bytes")
            raise reader.refusal(f"{where}.{key}", "contradicts an earlier entry for the same file. Keep one of them.")


def _real(path: Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (Path's versions raise on odd input)


def _exists(path: Path) -> bool:
    """What we may not look at counts as there, so that the run says why it cannot be opened."""
    try:
        return path.exists()
    except OSError:
        return True


def _identity(path: Path) -> object:
    """The same for two names of one file, hard links included."""
    try:
        status = _real(path).stat()
    except OSError:
        return _real(path)
    return status.st_dev, status.st_ino
