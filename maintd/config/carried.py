"""A database's settings, as they travel to the remote and into a new machine's configuration."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from maintd.config import Config, keys, load
from maintd.config.settings import Target
from maintd.errors import MaintdError

if TYPE_CHECKING:  # the sender does without tomlkit
    from maintd.config.editing import SettingsFile

Values = dict[str, Any]
"""In the file's own terms, by SECTION.KEY, or by KEY for those of a [[database]] itself."""
OFFSITE = "backup.offsite"
_SECRET = ("alerts.urls", "alerts.heartbeat_url", "stop_command", "start_command")
_PATHS = ("backup.dir", "metrics.textfile")
_DEFAULTS = Target(Path(), "", Path(), Path())


class Carried(Struct, kw_only=True):
    """Only what differs from the defaults. These fields are a stored format."""

    shared: Values = {}
    """Set for the whole file."""
    own: Values = {}
    withheld: list[str] = []
    """Keys that may hold a secret, and were not sent: it would have been readable there, or was not at hand."""


def _sections(scope: Config | Target) -> Values:
    found = {
        f"{section}.{name}": value
        for section, section_keys in keys.SECTIONS.items()
        for name, value in keys.written(section_keys, getattr(scope, section)).items()
    }
    # `written` masks these. The remote's address is not sent: whoever reads this has it.
    found[OFFSITE] = "this remote" if scope.backup.offsite else None
    found["alerts.urls"] = [_literal(url) for url in scope.alerts.urls]
    found["alerts.heartbeat_url"] = scope.alerts.heartbeat_url and _literal(scope.alerts.heartbeat_url)
    return found


def _own_keys(target: Target) -> Values:
    found = keys.written(keys.DATABASE, target)
    rules = [keys.written(keys.EXPIRE, rule) for rule in target.expire]
    found["expire"] = [{key: value for key, value in rule.items() if value is not None} for rule in rules]
    found["upkeep"] = target.upkeep and not target.ad_hoc  # nobody had asked for it to be looked after
    return {key: value for key, value in found.items() if key not in ("path", "name")}


def _literal(text: str) -> str:
    return text.replace("$", "$$")


def _differing(values: Values, usual: Values) -> Values:
    return {key: value for key, value in values.items() if value is not None and value != usual[key]}


def pack(target: Target, *, with_secrets: bool) -> Carried:
    usual, shared = _sections(_DEFAULTS), {}
    with suppress(MaintdError):  # the file has been spoilt since it was read: then all counts as the database's own
        shared = _differing(_sections(load(target.settings_file)), usual) if target.settings_file else {}
    own = _differing(_sections(target), usual | shared) | _differing(_own_keys(target), _own_keys(_DEFAULTS))
    withheld = [] if with_secrets else [key for key in _SECRET if key in shared or key in own]
    if target.alerts.some_left_out and "alerts.urls" not in withheld:
        withheld.append("alerts.urls")
    return Carried(
        shared={key: value for key, value in shared.items() if key not in withheld},
        own={key: value for key, value in own.items() if key not in withheld},
        withheld=withheld,
    )


@dataclass(frozen=True)
class Arrival:
    path: Path
    name: str
    address: str
    """Of the remote that it comes from."""
    settings: Carried
    moved: Callable[[Path], Path]
    """Where a path of the old machine's lies here."""


def unpack(file: "SettingsFile", config: Config, arrivals: list[Arrival]) -> list[str]:
    """Write them into this machine's file, whose own choices stand. Returns what the user should know."""
    chosen_here = _differing(_sections(config), _sections(_DEFAULTS))
    if config.backup.offsite:
        chosen_here[OFFSITE] = _literal(config.backup.offsite)
    notes: list[str] = []
    shared = [_for_here(one.settings.shared, one, config, notes) for one in arrivals]
    # Or the old machine's settings would reach databases that it never had.
    is_alone = {target.path for target in config.targets} <= {one.path for one in arrivals}
    for_all = {key: value for key, value in shared[0].items() if is_alone and all(s.get(key) == value for s in shared)}
    for key, value in for_all.items():
        if key not in chosen_here:
            section, name = key.split(".")
            file.set(section, name, value)
    for one, its_shared in zip(arrivals, shared, strict=True):
        wanted = {key: value for key, value in its_shared.items() if key not in for_all and key not in chosen_here}
        wanted |= _for_here(one.settings.own, one, config, notes)
        differing = [
            key for key, value in its_shared.items() if key not in wanted and chosen_here.get(key, value) != value
        ]
        differing += _write_entry(file, one, wanted)
        if differing:
            notes.append(f"This machine's own {', '.join(differing)} stay, and differ from the lost one's.")
        if withheld := ", ".join(one.settings.withheld):
            notes.append(f"Set {withheld} again: what may be secret goes only to an encrypted remote.")
    return list(dict.fromkeys(notes))


def _for_here(values: Values, one: Arrival, config: Config, notes: list[str]) -> Values:
    found = {key: value for key, value in values.items() if _is_a_key(key)}
    if unknown := ", ".join(values.keys() - found.keys()):
        notes.append(f"This maintd does not know the lost machine's {unknown}.")
    if config.backup.offsite not in (None, one.address):  # the leave to send in the clear was for the old remote
        found = {key: value for key, value in found.items() if key not in (OFFSITE, "backup.unencrypted")}
    elif OFFSITE in found:
        found[OFFSITE] = _literal(one.address)
    for key in found.keys() & _PATHS:
        path = one.moved(Path(found.pop(key)))
        if path.is_relative_to(Path.home()) or path.is_dir() or (key != "backup.dir" and path.parent.is_dir()):
            found[key] = _literal(str(path))
        else:
            notes.append(f"{key} was {path}, which is not on this machine, so it is not set.")
    return found


def _is_a_key(key: str) -> bool:
    return key in _sections(_DEFAULTS) or key in _own_keys(_DEFAULTS)


def _write_entry(file: "SettingsFile", one: Arrival, wanted: Values) -> Iterator[str]:
    """Yields the keys that it has already, with another value."""
    numbers = file.entries_for(one.path)
    if not numbers:
        file.add_database({"path": _literal(str(one.path))})
        numbers = file.entries_for(one.path)
    entries = [file.databases[number] for number in numbers]
    if any("service" in entry or "stop_command" in entry for entry in entries):
        wanted = {
            key: value for key, value in wanted.items() if key not in ("service", "stop_command", "start_command")
        }
    for key, value in ({"name": one.name} | wanted).items():
        section, _, name = key.rpartition(".")
        tables = [entry.get(section, {}) if section else entry for entry in entries]
        present = [table[name] for table in tables if name in table]
        if not present:
            file.set_in_database(numbers[0], key, value)
        elif present[0] != value and key != "name":
            yield key
