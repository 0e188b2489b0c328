"""The copies of one database, here and off-site: the one way to list them, choose one and open it.

None of this takes the run lock, so a copy may be rotated away under its reader. It then counts as unreadable.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from maintd.base import files, units
from maintd.base.clock import STAMP_PATTERN, now
from maintd.config import moments
from maintd.config.settings import Target
from maintd.control import Control
from maintd.errors import BadCopyError, MaintdError, NotHeldError, UsageError
from maintd.points.chain import START_SLACK, Chain
from maintd.points.log import last_in
from maintd.repository import container, identity
from maintd.repository.copy import (
    BEFORE_UPGRADE,
    ENCRYPTED,
    FILE_KINDS,
    FILES_SUFFIX,
    KINDS,
    LABEL_PATTERN,
    NOUNS,
    SUFFIX,
    Copy,
    Kind,
    newest_first,
    of_file,
)
from maintd.repository.folder import Folder
from maintd.repository.identity import Identity
from maintd.repository.notes import Upgrade
from maintd.repository.upgrade import local as upgrade
from maintd.scratch import Scratch
from maintd.sqlite.connection import open_frozen

if TYPE_CHECKING:  # imported on use: the daemon and its worker seldom need them
    from maintd.repository.mirror import Mirror
    from maintd.repository.opening import OpenedCopy

_LIST = "`maintd backups list` shows what can be restored."
_SECOND = timedelta(seconds=1)


class Repository(Folder):
    def __init__(self, target: Target, control: Control, scratch: Scratch | None = None) -> None:
        """Without a `scratch` of the caller's, `close` it."""
        super().__init__(target, control)
        self.scratch = scratch or Scratch(target)
        self.unreadable: dict[str, str] = {}
        """By name, the copies that were passed over, and why."""
        self.after_loss: Copy | None = None
        """The newest copy that `at` put last, because history was missing when it was taken."""
        self._remote_copies: list[Copy] | None = None

    def close(self) -> None:
        self.scratch.close()

    def settle(self, *, upgrading: bool = True) -> None:
        """Find the copies of a database that has moved, and take in what an earlier release left."""
        if not self.exists:
            from maintd.repository import moving

            moving.recognise(self.target, self.control, self.scratch)
            self.look_again()
        if upgrading and any(one.only is not None for one in self.earlier):
            try:
                upgrade.run(self.target, self.control)
            except MaintdError as error:  # they can still be read where they are, and new copies must go on
                self.control.check()
                structlog.get_logger().warning("upgrade.unfinished", message=str(error))
            self.look_again()

    def prepare(self, kind: Kind = "backup") -> Path:
        if not self.exists:
            self.require_disk()
            self.settle()
        return super().prepare(kind)

    @cached_property
    def mirror(self) -> "Mirror":
        """Only where `backup.offsite` is set."""
        from maintd.repository.mirror import Mirror

        return Mirror(self, self.scratch)

    def copies(self, *kinds: Kind, offsite: bool = False) -> list[Copy]:
        """Newest first, of every kind unless some are named. `offsite` asks the remote, and adds what it has."""
        if not (offsite and self.target.backup.offsite):
            return self.local(*kinds)
        if self._remote_copies is None:
            self._remote_copies = self.mirror.listed()
        return self._joined(kinds, self._remote_copies)

    def known(self, *kinds: Kind) -> list[Copy]:
        """Those here, and those that are known to have reached the remote, which is not asked."""
        return self._joined(kinds, self.mirror.sent() if self.target.backup.offsite and self.exists else [])

    def _joined(self, kinds: Sequence[Kind], remote: list[Copy]) -> list[Copy]:
        there = {copy.key: copy for copy in remote if copy.kind in (kinds or KINDS)}
        here = [] if self.target.access.only_offsite else self.local(*kinds)
        twins = [replace(copy, offsite=there[copy.key].offsite) if copy.key in there else copy for copy in here]
        keys = {copy.key for copy in here}
        return newest_first([*twins, *(copy for key, copy in there.items() if key not in keys)])

    def only_offsite(self, *kinds: Kind) -> list[Copy]:
        """Those of which this machine has no good copy, as the remote has them."""
        lacking = (copy for copy in self.copies(*kinds, offsite=True) if copy.offsite and not (copy.path and copy.good))
        return [replace(copy, path=None, problem=None) for copy in lacking]

    def chains(self, *, offsite: bool = False) -> Iterator[Chain]:
        """Newest first. With `offsite`, then those that only the remote has, each downloaded as it is asked for."""
        yield from (copy.chain for copy in self.local("points"))
        if offsite:
            yield from (self.fetched(copy).chain for copy in self.only_offsite("points"))

    def fetched(self, copy: Copy) -> Copy:
        """Its off-site twin, in the work folder."""
        into = self.scratch("fetched")
        if (into / copy.key).exists():
            return replace(copy, path=into / copy.key, problem=None)
        return self.mirror.fetch(copy, into)

    def choose(self, text: str) -> Iterator[Copy]:
        """The copies that a person means by a time, a name, a file or "latest", best first. Raises if there is none."""
        file = Path(text).expanduser().absolute()
        if held := self.snapshot(text.strip(), ask_remote=False):  # before a file that happens to have its name
            return iter(held)
        if text.strip() and file.is_file():
            return iter([next((copy for copy in self.local() if copy.path == file), None) or of_file(file)])
        if named := self.named(text.strip()):
            return iter(named)
        if text.strip().endswith((SUFFIX, FILES_SUFFIX, ENCRYPTED)) or ("/" in text and not text.strip()[0].isdigit()):
            raise NotHeldError(f"There is no backup {text}.", _LIST)
        return self._required(self.moment(text))

    def moment(self, text: str) -> datetime | None:
        """For words that name no copy."""
        try:
            return moments.parse(text, now())
        except UsageError as error:
            if not is_label(text.strip()):
                raise
            labels = dict.fromkeys(copy.label for copy in self.known("backup") if copy.label)
            has = f" It has {', '.join(labels)}." if labels else ""
            cause = f"{self.target.name} has no snapshot {text.strip()}.{has}"
            if text.strip() == BEFORE_UPGRADE:
                raise NotHeldError(f"{cause} No change of its schema has been seen.", _LIST) from None
            raise UsageError(f"{cause} {error.cause}", error.next_step) from None

    def snapshot(self, name: str, *, ask_remote: bool) -> list[Copy]:
        """The newest of that name, and then its twin. An earlier one is another state, and never stands in for it."""
        if not is_label(name):
            return []
        noted, is_here = self.notes(), not self.target.access.only_offsite

        def newest(copies: list[Copy]) -> list[Copy]:
            return [copy for copy in copies if copy.label == name and copy.key not in noted.released][:1]

        found = newest(self.known("backup")) if is_here else []
        for last in noted.upgrades[:1] if is_here and name == BEFORE_UPGRADE else ():
            if not (found and found[0].taken_at >= last.before_at) and (copy := self.before(last)):
                return [replace(copy, label=name)]
        found = found or (newest(self.copies("backup", offsite=True)) if ask_remote else [])
        return [each for copy in found for each in with_twin(copy)]

    def before(self, change: Upgrade) -> Copy | None:
        """The state from before it, while no snapshot has been made of that."""
        copies = [copy for copy in self.local("backup", "points") if copy.key == change.key]
        return next(self._states(copies, change.before_at), None)

    def named(self, name: str) -> list[Copy]:
        """One that failed before is tried by name too. The remote is asked only for what looks like a copy's name."""
        if held := self.snapshot(name, ask_remote=True):
            return held

        def among(copies: list[Copy]) -> list[Copy]:
            fitting = [c for c in copies if name in (c.name, c.key, *(Path(file.place).name for file in c.offsite))]
            return sorted(fitting, key=lambda copy: copy.kind != "backup")  # an archive can have its backup's name

        found = [] if self.target.access.only_offsite else among(self.known())
        is_a_name = name.endswith(ENCRYPTED) or any(form.name.fullmatch(Path(name).name) for form in KINDS.values())
        found = found or (among(self.copies(offsite=True)) if is_a_name else [])
        twins = [replace(copy, path=None, problem=None) for copy in found if copy.path and copy.offsite]
        return sorted([*found, *twins], key=lambda copy: copy.kind != "backup")

    def _required(self, moment: datetime | None) -> Iterator[Copy]:
        found = False
        for copy in self.at(moment):
            found = True
            yield copy
        if not found:
            raise NotHeldError(self._nothing_at(moment), _LIST)

    def _nothing_at(self, moment: datetime | None) -> str:
        states = [copy for copy in self.copies("backup", "points", offsite=True) if copy.good or copy.offsite]
        if not (states and moment):
            return f"There is no good backup or point of {self.target.path} in {self.place}.{self.caveat()}"
        first = min(copy.taken_at for copy in states).replace(microsecond=0) + _SECOND
        return (
            f"There is no backup or point as early as {units.when(moment)}. "
            f"They are kept from {units.when(first)}.{self.caveat()}"
        )

    def at(self, moment: datetime | None, *, offsite: bool = True, also: Sequence[Path] = ()) -> Iterator[Copy]:
        """The states at or before a moment, or of all time, newest first, from backups and points alike.

        The remote is asked only for what this machine lacks. `also` are copies that the application made itself.
        Without a moment, those that were taken while history was missing come last: the newest is not the best.
        """
        put_last = []
        for copy in self._in_order(moment, offsite, also):
            if moment is None and self._lacks_history(copy):
                put_last.append(copy)
                self.after_loss = put_last[0]
            else:
                yield copy
        self.after_loss = None
        yield from put_last

    def _lacks_history(self, copy: Copy) -> bool:
        accepted_at = self.notes().accepted_at
        if copy.kind == "file" or (accepted_at and copy.taken_at <= accepted_at):
            return False
        with suppress(BadCopyError):  # whoever opens it will say so
            return (copy if copy.point else self._exactly(copy)).lacks_history
        return False

    def _in_order(self, moment: datetime | None, offsite: bool, also: Sequence[Path]) -> Iterator[Copy]:
        theirs = sorted(map(of_file, also), key=lambda copy: copy.taken_at, reverse=True)
        tried: set[str] = set()
        if not self.target.access.only_offsite:
            copies = self.known("backup", "points") if offsite else self.local("backup", "points")
            tried = {copy.key for copy in copies if copy.good or copy.offsite}
            for copy in self._states(copies, moment):
                while theirs and theirs[0].taken_at > copy.taken_at:
                    yield theirs.pop(0)
                yield copy
            yield from theirs
        if offsite and self.target.backup.offsite:
            yield from self._states([c for c in self.only_offsite("backup", "points") if c.key not in tried], moment)

    def _states(self, copies: list[Copy], moment: datetime | None) -> Iterator[Copy]:
        """One that was made later, by a clock that had fallen behind, must not answer for every time since its date."""
        states = self._last_made_first(copies, moment)
        if (first := next(states, None)) is None:
            return
        is_behind = moment and any(first.taken_at + START_SLACK < copy.taken_at <= moment for copy in copies)
        if moment and is_behind and any(_reaches_past(copy, moment) for copy in copies):
            yield from sorted([first, *states], key=lambda copy: copy.taken_at, reverse=True)
        else:
            yield first
            yield from states

    def _last_made_first(self, copies: list[Copy], moment: datetime | None) -> Iterator[Copy]:
        slack = {"backup": timedelta(), "points": START_SLACK}
        early = [copy for copy in copies if moment is None or copy.taken_at - slack[copy.kind] <= moment]
        backups = self._backups([copy for copy in early if copy.kind == "backup"], moment)
        points = self._points([copy for copy in early if copy.kind == "points"], moment)
        backup, point = next(backups, None), next(points, None)
        while backup or point:
            if point and (backup is None or self._is_later(point, backup)):
                yield point
                point = next(points, None)
            elif backup:
                yield backup
                backup = next(backups, None)

    def _backups(self, copies: list[Copy], moment: datetime | None) -> Iterator[Copy]:
        for copy in copies:
            if copy.path and copy.good:
                yield copy
            elif copy.path:
                self.unreadable[copy.name] = copy.problem or ""
            if copy.offsite:
                twin = replace(copy, path=None, problem=None)
                if not (moment and moment - twin.taken_at < _SECOND and self._exactly(twin).taken_at > moment):
                    yield twin

    def _points(self, chains: list[Copy], moment: datetime | None) -> Iterator[Copy]:
        """The best of each chain."""
        for copy in chains:
            point, damage = last_in(copy.chain, moment) if copy.path else (None, None)
            if copy.offsite and (damage or not copy.path):
                try:
                    twin = self.fetched(copy)
                    theirs, their_damage = last_in(twin.chain, moment)
                except MaintdError as error:
                    self.control.check()
                    if not (copy.path or isinstance(error, BadCopyError)):
                        raise
                    damage = damage or error.cause
                else:
                    damage = damage or their_damage
                    if theirs and (point is None or theirs.number > point.number):
                        copy, point, damage = twin, theirs, their_damage
            if damage:
                self.unreadable[copy.name] = damage
            if point:
                yield replace(copy, point=replace(point, passed_over=damage), taken_at=point.time)

    def _exactly(self, backup: Copy) -> Copy:
        """With its manifest. An off-site name has only the second."""
        if backup.manifest is None:
            with suppress(BadCopyError):
                manifest = container.read_manifest(self.fetched(backup).file)
                return replace(backup, manifest=manifest, taken_at=manifest.created_at)
        return backup

    def _is_later(self, point: Copy, backup: Copy) -> bool:
        """By what the backup noted as it began, where it did: either may have been dated by a wrong clock."""
        assert point.point
        if abs(point.taken_at - backup.taken_at) < _SECOND or max(point.taken_at, backup.taken_at) > now():
            backup = self._exactly(backup)
        last = backup.manifest.last_point if backup.manifest else None
        if last and backup.inherited == point.inherited:
            return (point.serial, point.point.number) > last
        return point.taken_at >= backup.taken_at

    def open(self, copy: Copy, plain: Path) -> "OpenedCopy":
        """Unpack it to `plain` and check the database. Raises BadCopyError, and remembers that of a local backup."""
        from maintd.repository.opening import open_copy

        here = copy if copy.path else self.fetched(copy)
        is_judged = copy.path is not None and copy.kind in ("backup", "archive", *FILE_KINDS)
        try:
            opened = open_copy(here, plain, self.target.path, self.control)
        except FileNotFoundError:
            raise BadCopyError(f"{copy.name} has just been removed.") from None
        except BadCopyError as error:
            if is_judged:
                self.set_verdict(copy, error.cause)
            raise
        finally:
            if copy.path is None and here.file.is_file():
                here.file.unlink()
        if is_judged and not copy.good:
            self.set_verdict(copy, None)
        return opened if copy.path or opened.point else replace(opened, copy=replace(opened.copy, path=None))

    def first_good(self, copies: Iterable[Copy], plain: Path) -> "OpenedCopy | None":
        for copy in copies:
            try:
                opened = self.open(copy, plain)
            except BadCopyError as error:
                structlog.get_logger().warning("backup.unusable", file=copy.name, reason=error.cause)
                self.unreadable[copy.name] = error.cause
            else:
                if not copy.point:
                    self.unreadable.pop(copy.name, None)  # its twin on the other side was good
                return opened
        return None

    def pick(self, text: str, plain: Path) -> "OpenedCopy":
        """The best that opens of those that `choose` gives."""
        if opened := self.first_good(self.choose(text), plain):
            if (kind := (opened.copy.manifest or opened.copy).kind) in FILE_KINDS:
                raise UsageError(
                    f"{opened.name} is a {NOUNS[kind]}, and no copy of the database.",
                    "`maintd restore --file PATH` brings back the application's other files.",
                )
            return opened
        raise BadCopyError(" ".join(list(self.unreadable.values())[-3:]), _LIST)

    def each(self, copies: Iterable[Copy]) -> Iterator["OpenedCopy"]:
        """One at a time, each with a connection and valid until the next is asked for."""
        for copy in copies:
            try:
                opened = self.open(copy, self.scratch("each.db"))
            except BadCopyError as error:
                self.unreadable[copy.name] = error.cause
                continue
            with closing(open_frozen(opened.plain)) as connection:
                yield replace(opened, reader=connection)

    def caveat(self) -> str:
        return f" Could not be read: {', '.join(self.unreadable)}." if self.unreadable else ""

    def take_in(self, copy: Copy) -> None:
        """Fetch a copy that only the remote has into this repository. It appears whole or not at all."""
        place, fetched = self.prepare(copy.kind), self.fetched(copy)
        if fetched.file.is_file():
            source = container.unpack(fetched.file, None, self.control).source
            if (own := self.identity) and source not in (own.path, *own.earlier_paths):
                own.earlier_paths.append(source)
                identity.write(self.folder, own)
                self.look_again()
            files.copy(fetched.file, place / copy.name)
            self.set_verdict(replace(copy, inherited=""), None)
            fetched.file.unlink()
            return
        with self.points.locked(self.control):
            self.points.clear_partials()
            draft = files.make_folder(files.partial_of(place / copy.name))
            for file in fetched.files().values():
                files.copy(file, draft / file.name)
            with self.changing_notes() as noted:
                noted.on(copy.key).closed, noted.on(copy.key).inherited = True, bool(copy.inherited)
            draft.rename(place / copy.name)
            files.sync(place)

    def go_on_from_remote(self) -> None:
        """After a restore from another installation's copies: their history is ours now."""
        if not (self.target.backup.offsite and self.mirror.sources):
            return
        self.prepare()
        if own := self.identity:
            own.follows = list(dict.fromkeys([*(source.key for source in self.mirror.sources), *own.follows]))
            identity.write(self.folder, own)

    def last_seen(self) -> Identity | None:
        """The record of the database's permissions: here, or else on the remote from which it is being restored."""
        sources = self.mirror.sources if self.target.backup.offsite else []
        found = (self.identity, *(one.identity for one in self.earlier), *(source.identity for source in sources))
        return next((one for one in found if one and one.mode is not None), None)

    def raw_file(self, recorded: str | None) -> Path | None:
        """A raw copy that the record names, wherever its repository has moved since."""
        if recorded is None or Path(recorded).exists():
            return Path(recorded) if recorded else None
        folders = (copy.file for copy in self.local("raw") if copy.name == Path(recorded).parent.name)
        return next((folder / Path(recorded).name for folder in folders), None)


def with_twin(copy: Copy) -> list[Copy]:
    """Itself, and then the same on the remote."""
    return [copy, replace(copy, path=None, problem=None)] if copy.path and copy.offsite else [copy]


def is_label(text: str) -> bool:
    """Whether it can only be a snapshot's name, and no time or copy's name."""
    if not re.fullmatch(LABEL_PATTERN, text) or re.search(rf"{STAMP_PATTERN}|\A\d{{4}}-\d\d-\d\d(T\d+)?\Z", text):
        return False
    with suppress(UsageError):
        moments.parse(text, now() + timedelta(days=365))
        return False
    return not text.endswith((SUFFIX, FILES_SUFFIX, ENCRYPTED))


def _reaches_past(copy: Copy, moment: datetime) -> bool:
    with suppress(BadCopyError):
        if copy.kind == "points" and copy.path:
            return any(point.time > moment for point in copy.chain.points())
    return copy.taken_at > moment


def unsearched(repository: Repository, *kinds: Kind) -> str | None:
    """A sentence, unless the remote is known to hold no more than this machine. A search here must not deny it."""
    name = repository.target.name
    try:
        lacking = [copy.kind for copy in repository.only_offsite(*kinds)]
    except MaintdError as error:
        repository.control.check()
        return f"The remote may hold more of {name}, and could not be asked. {error.cause}"
    nouns = {kind: "point chain" if kind == "points" else kind for kind in lacking}
    more = " and ".join(units.count(lacking.count(kind), noun) for kind, noun in nouns.items())
    return f"Not searched: {more} of {name} that only the remote has. Add --offsite." if more else None
