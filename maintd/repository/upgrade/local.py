"""Moving a database's copies from an old folder into a repository.

Each file is first linked or copied and compared, and a new repository appears whole by one rename. Only then does an
old file go, and only if its twin is the same. So a kill or a power cut leaves every copy in one place or both.
"""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest

from maintd.base import clock, files
from maintd.config import known
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import MaintdError
from maintd.points.chain import Chain
from maintd.repository import container, identity, notes
from maintd.repository.container import Manifest
from maintd.repository.copy import ENCRYPTED, KINDS, SUFFIX, Kind, named
from maintd.repository.identity import Found, Identity
from maintd.repository.notes import CapturesStopped, CopyNote, Notes, Usual
from maintd.repository.sent import Sent, SentLog
from maintd.repository.upgrade import remote_key, tag
from maintd.repository.upgrade.claims import Claim, claims, maker

_T = TypeVar("_T")
_MARKS = (".bad", ".pin", ".gone", ".rewritten")
_CHAIN_MARKS = ("bad", "fetched", "offsite-digests", "sending")


class _Receipt(msgspec.Struct):
    sha256: str


class _PointsLedger(msgspec.Struct):
    chains: dict[str, int] = {}


@dataclass
class _Old:
    """One old folder, and what in it is one database's."""

    target: Target
    folder: Path
    copies: dict[str, Path] = field(default_factory=dict)
    """By the key that each gets. A file that becomes part of a raw copy has its whole path there."""
    manifests: list[Manifest] = field(default_factory=list)
    inherited: set[str] = field(default_factory=set)

    @property
    def is_shared(self) -> bool:
        return self.target.backup.dir is not None

    @property
    def paths(self) -> list[Path]:
        """Those that the database has had, the present one first. Hashes of them named its points and raw copies."""
        return list(dict.fromkeys([self.target.path, *(Path(manifest.source) for manifest in self.manifests)]))

    @property
    def chain_keys(self) -> list[str]:
        return [xxh3_64_hexdigest(os.fsencode(path)) for path in self.paths]

    def side_file(self, suffix: str) -> Path:
        stems = self.chain_keys if self.is_shared else [self.target.path.name]
        found = [self.folder / "points" / f".{stem}.{suffix}" for stem in stems]
        return next(filter(Path.exists, found), found[0])

    @property
    def names(self) -> set[str]:
        """Those that the database has had."""
        return {self.target.name, *(manifest.database for manifest in self.manifests)}

    def files(self) -> Iterator[tuple[str, Path]]:
        for key in self.copies:
            yield from self.files_of(key)

    def files_of(self, key: str) -> list[tuple[str, Path]]:
        """Each with its path in the repository."""
        if not (path := self.copies[key]).is_dir():
            return [(key, path)]
        marks = _CHAIN_MARKS if key.startswith("points/") else ()
        return [(f"{key}/{file.name}", file) for file in sorted(path.glob("[!.]*")) if file.name not in marks]


def waiting(target: Target) -> list[Found]:
    """The old folders that still hold copies of the database. Until they are moved, each reads as a repository."""
    _keep_disk_note(target)  # while that disk is away, there is nothing else to find
    return [Found(old.folder, _identity(old), frozenset(old.copies)) for old in _old_folders(target)]


def run(target: Target, control: Control) -> None:
    """Each old folder becomes a repository of its own: the default one kept what it had when `backup.dir` was set."""
    for old in _old_folders(target):
        control.step("moving the copies to their repository")
        try:
            _move(old, control)
        except OSError as error:
            raise MaintdError(
                f"The copies in {old.folder} could not be moved to their repository: {error.strerror}.",
                "None was lost. Remove the cause and try again.",
            ) from None


def _old_folders(target: Target) -> list[_Old]:
    default = replace(target, backup=replace(target.backup, dir=None))
    places = {identity.beside(target).resolve(): (default, identity.beside(target))}
    if target.backup.dir:
        places[target.backup.dir.resolve()] = target, target.backup.dir
    found = [_survey(_Old(*place)) for place in places.values()]
    return [old for old in found if old.copies]


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []


def _survey(old: _Old) -> _Old:
    target = old.target
    for kind in ("backup", "archive"):
        _find_containers(old, kind)
    for chain in filter(None, map(Chain.at, _entries(old.folder / "points"))):
        if chain.database == target.path.name and (chain.key in old.chain_keys or not old.is_shared):
            old.copies[f"points/{chain.path.name}"] = chain.path
    _find_raw_copies(old)
    return old


def _find_raw_copies(old: _Old) -> None:
    database = old.target.path
    keys = {replace(old.target, path=path).key for path in old.paths}
    came_along = not old.is_shared and not identity.leads_elsewhere(old.target)
    for entry in _entries(old.folder / "raw"):
        rejected = re.fullmatch(rf"(.+)-({clock.STAMP_PATTERN})-rejected\.jsonl", entry.name)
        is_ours = keys.intersection(entry.name.split("-")) or (came_along and (entry / database.name).exists())
        if rejected and rejected[1] in old.names:
            old.copies[f"raw/rejected-{rejected[2]}-0/rejected.jsonl"] = entry
        elif is_ours and named("raw", entry.name):
            old.copies[f"raw/{entry.name}"] = entry
    for entry in _entries(database.parent) if old.copies else ():
        if orphan := re.fullmatch(rf"({re.escape(database.name)}-\w+)\.orphaned-({clock.STAMP_PATTERN})", entry.name):
            old.copies[f"raw/orphaned-{orphan[2]}-0/{orphan[1]}"] = entry


def _find_containers(old: _Old, kind: Kind) -> None:
    found: dict[Path, Manifest | None] = {}
    for file in _entries(old.folder / KINDS[kind].folder):
        if named(kind, file.name):
            found[file] = None
            with suppress(MaintdError, OSError):
                found[file] = container.read_manifest(file)
    claimed = claims(old.target, filter(None, found.values())) if found else {}
    namesakes = {claimed[maker(one)] for one in found.values() if one and one.database == old.target.name}
    is_alone = not old.is_shared or (namesakes and Claim.ANOTHERS not in namesakes)
    for file, manifest in found.items():
        if manifest:
            claim = claimed[maker(manifest)]
        else:
            is_named_so = file.name.rsplit("-", 2)[0] == old.target.name
            claim = Claim.INHERITED if is_named_so and is_alone else Claim.ANOTHERS
        if claim is not Claim.ANOTHERS:
            key = str(file.relative_to(old.folder))
            old.copies[key] = file
            old.manifests += [manifest] if manifest else []
            old.inherited |= {key} if claim is Claim.INHERITED else set()


def _identity(old: _Old) -> Identity:
    made = identity.new(old.target)
    made.created_at = min([made.created_at, *(manifest.created_at for manifest in old.manifests)])
    makers = {(manifest.database, maker(manifest)) for manifest in old.manifests} | {
        (made.name, (made.host, made.path))
    }
    made.follows = sorted(remote_key(name, tag(its_maker)) for name, its_maker in makers)
    made.earlier_paths = sorted({manifest.source for manifest in old.manifests} - {made.path})
    return made


def _move(old: _Old, control: Control) -> None:
    target = old.target
    own = identity.current(target, identity.of(target))
    size_bytes = sum(files.size_of(file) for _, file in old.files())
    parent = own.folder.parent if own else identity.place_for_new(target, size_bytes)[0]
    with ExitStack() as stack:
        stack.enter_context(identity.creating_in(parent, target))
        if os.access(old.folder / "points", os.W_OK):  # a daemon of the old release may still be capturing
            stack.enter_context(files.locked(old.side_file("lock"), f"An older maintd is capturing {target.path}."))
        old = _survey(_Old(target, old.folder))
        if not old.copies:
            return
        if own := identity.current(target, identity.of(target)):
            folder = own.folder
            own.identity.earlier_paths = sorted({*own.identity.earlier_paths, *_identity(old).earlier_paths})
            identity.write(folder, own.identity)
            _take_in(old, folder, control)
        else:
            made = _identity(old)
            with identity.drafting(parent, made, target) as draft:
                _take_in(old, draft, control)
            folder = parent / made.folder
        identity.remember(target, folder)
        _remove_old(old, folder)


def _take_in(old: _Old, folder: Path, control: Control) -> None:
    imported = set(notes.read(folder).imported)
    fresh = {name: file for name, file in old.files() if name not in imported}
    for name, file in fresh.items():
        control.check()
        new = files.make_folder((folder / name).parent, like=old.target.path) / Path(name).name
        if not new.exists():
            _link_or_copy(file, new)
    for place in {(folder / name).parent for name in fresh}:
        files.sync(place)
    if fresh:
        SentLog.of(folder, "an earlier release").note(_ledgers(old))
        with notes.changing(folder) as noted:
            _fold_marks(old, noted, is_first=not noted.clock and not noted.imported)
            noted.imported = sorted(imported | fresh.keys())


def _link_or_copy(file: Path, new: Path) -> None:
    try:
        new.hardlink_to(file)
    except OSError:
        files.copy(file, new)
        shutil.copystat(file, new)
        if not filecmp.cmp(file, new, shallow=False):
            new.unlink()
            raise MaintdError(f"The copy of {file} came back from the disk changed.", "Check that disk.") from None


def _read(file: Path, shape: type[_T]) -> _T | None:
    with suppress(OSError, msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(file.read_bytes(), type=shape)
    return None


def _text(file: Path) -> str | None:
    with suppress(OSError):
        return file.read_text(errors="replace")[:1000].strip()
    return None


def _fold_marks(old: _Old, noted: Notes, *, is_first: bool) -> None:
    for key, path in old.copies.items():
        if key not in noted.copies and not key.startswith("raw/"):
            noted.copies[key] = _chain_note(path) if path.is_dir() else _container_note(path)
            noted.copies[key].inherited |= key in old.inherited
    noted.forgotten = (_read(old.target.state_dir / "forgotten.json", dict[str, list[str]]) or {}) | noted.forgotten
    if is_first:
        noted.era = _read(old.side_file("era"), int) or 0
        noted.stopped = _read(old.side_file("hold"), CapturesStopped)
        backups = sorted((m for m in old.manifests if m.kind == "backup" and m.settings_file), key=lambda m: m.serial)
        if backups and os.path.lexists(backups[-1].settings_file or ""):
            noted.usual = Usual(backups[-1].settings_file, None)


def _container_note(path: Path) -> CopyNote:
    bad, pin, gone, rewritten = (path.with_name(path.name + mark) for mark in _MARKS)
    note = _read(pin, CopyNote) or CopyNote(inherited=pin.exists())  # a pin that cannot be read still keeps it
    note.problem, note.gone, note.rewritten = _text(bad), _read(gone, dict[str, int]) or {}, _text(rewritten)
    note.failed_at = clock.now() if note.problem else None
    return note


def _chain_note(path: Path) -> CopyNote:
    return CopyNote(problem=_text(path / "bad"), inherited=(path / "fetched").exists())


def _ledgers(old: _Old) -> Iterator[Sent]:
    """They do not say to which remote. The mirror takes over the entries that it finds true of its own."""
    for name in old.names:
        receipts = _read(old.folder / f".{name}.offsite-digests.json", dict[str, _Receipt]) or {}
        for place, size_bytes in (_read(old.folder / f".{name}.offsite.json", dict[str, int]) or {}).items():
            key = place.partition("/")[2].rpartition(SUFFIX)[0] + SUFFIX
            if size_bytes >= 0 and (key in old.copies or not (old.folder / key).exists()):
                yield Sent(place, key, "there", size_bytes, receipts[place].sha256 if place in receipts else "")
    for name, last in (_read(old.side_file("offsite.json"), _PointsLedger) or _PointsLedger()).chains.items():
        chain = old.folder / "points" / name
        lines = re.findall(r"(?m)^(\S+) (\d+) (\w{64})$", _whole_text(chain / "offsite-digests"))
        sealed = {file: (int(size), digest) for file, size, digest in lines}
        for file in (file for file in chain.glob("*.points") if int(file.stem) <= last):
            key, suffix = f"points/{name}/{file.name}", ENCRYPTED if file.name + ENCRYPTED in sealed else ""
            size_bytes, digest = sealed.get(file.name + suffix, (files.size_of(file), ""))
            yield Sent(f"{old.target.name}/{key}{suffix}", key, "there", size_bytes, digest)


def _whole_text(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""


def _keep_disk_note(target: Target) -> None:
    if disk := _text(note := target.state_dir / "backup-disk"):
        settled = known.read(target.state_dir)
        settled.disks = list(dict.fromkeys([*settled.disks, disk]))
        known.write(target.state_dir, settled)
        if disk in known.read(target.state_dir).disks:
            note.unlink(missing_ok=True)


def _remove_old(old: _Old, folder: Path) -> None:
    """What cannot be removed, as on a read-only disk, stays readable where it is."""
    leftovers = [old.side_file(suffix) for suffix in ("era", "hold", "offsite.json", "offsite-lock", "lock")]
    for name in old.names:
        leftovers += [old.folder / f".{name}.{suffix}" for suffix in ("offsite-lock", "offsite-sending")]
        leftovers += [
            *old.folder.glob(f".{name}-*{files.PARTIAL}"),
            *old.folder.glob(f"archives/.{name}-*{files.PARTIAL}"),
        ]
    leftovers += old.folder.glob(f"points/.{old.target.path.name}-*-{old.chain_keys[0]}{files.PARTIAL}")
    leftovers += [old.folder / "raw" / f".{old.target.key}{files.PARTIAL}", old.target.state_dir / "forgotten.json"]
    with suppress(OSError):
        # Backups and archives go last: their manifests are what lets the next run find the rest.
        for key, path in old.copies.items():
            leftovers += [path.with_name(path.name + mark) for mark in _MARKS if key.endswith(SUFFIX)]
        if not _has_others(old):
            leftovers += [old.folder / f".{name}.offsite{kind}.json" for name in old.names for kind in ("", "-digests")]
        _delete_all(leftovers)
        moved = [key for key in old.copies if all(_is_same(file, folder / name) for name, file in old.files_of(key))]
        _delete_all([old.copies[key] for key in moved if not key.endswith(SUFFIX)])
        _delete_all([old.copies[key] for key in moved if key.endswith(SUFFIX)])
        for place in (old.folder / "archives", old.folder / "points", old.folder / "raw"):
            _remove_if_empty(place)
        if not old.is_shared and not identity.leads_elsewhere(old.target):
            _remove_if_empty(old.folder)
            _remove_if_empty(old.folder.parent)
    left = {name for name, _ in _survey(_Old(old.target, old.folder)).files()}
    with notes.changing(folder) as noted:
        noted.imported = sorted(left.intersection(noted.imported))


def _has_others(old: _Old) -> bool:
    """Whether another database of the same name shares the folder, and so the ledger."""
    theirs = (file for name in old.names for file in old.folder.glob(f"{name}-*{SUFFIX}"))
    return any(file.name not in old.copies and file.name.rsplit("-", 2)[0] in old.names for file in theirs)


def _is_same(file: Path, new: Path) -> bool:
    return new.exists() and (file.samefile(new) or filecmp.cmp(file, new, shallow=False))


def _delete_all(paths: list[Path]) -> None:
    present = [path for path in paths if path.exists()]
    for path in present:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    for folder in {path.parent for path in present}:
        files.sync(folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
