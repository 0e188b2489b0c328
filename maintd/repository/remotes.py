"""The repositories on a remote, which other machines and users may share, and which of them are one database's."""

import os
import re
from collections.abc import Callable, Collection
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from maintd.base import units
from maintd.config.settings import Target
from maintd.errors import UsageError
from maintd.repository import identity
from maintd.repository.copy import gathered
from maintd.repository.encryption import LockedError
from maintd.repository.identity import Identity
from maintd.repository.stored import Stored, remote_file
from maintd.repository.transfer import Transfer
from maintd.repository.upgrade import remote as upgrade

_ID = re.compile(r"-[0-9a-f]{12}$")


def survey(
    transfer: Transfer, wanted: Callable[[Stored], bool] = lambda _: True, *, ours: Collection[str] = ()
) -> list[Stored]:
    """Those that hold a copy. `wanted` is asked before their files are listed. `ours` is what to skip there."""
    remote = transfer.remote
    folders = [folder for folder in remote.folders() if folder not in ours]
    identities = transfer.read_small(filter(_ID.search, folders), identity.FILE)
    heads = []
    for folder in folders:
        data, stored = identities.get(folder), Stored(remote.address, folder, _ID.sub("", folder), None)
        if isinstance(data, LockedError):
            stored.locked = data
        elif data and (said := identity.decode(data, folder)):
            stored.identity, stored.name = said, said.name
        heads.append(stored)
    followed = {key for one in filter(wanted, heads) if one.identity for key in one.identity.follows}
    found = []
    for stored in heads:
        if wanted(stored) or stored.key in map(upgrade.folder_of, followed):
            entries = {path: e for path, e in remote.files(stored.key).items() if f"{stored.key}/{path}" not in ours}
            if stored.identity or stored.locked:
                for path, entry in entries.items():
                    stored.take(remote_file(stored.key, path, entry), entry)
                found.append(stored)
            else:
                found += upgrade.repositories_in(transfer, stored, entries)
    return [one for one in found if gathered(one.files)]


def heads(found: list[Stored]) -> list[Stored]:
    """Those with whose history no other goes on."""
    followed = {key for one in found if one.identity for key in one.identity.follows}
    return [one for one in found if one.key not in followed]


def belonging(transfer: Transfer, target: Target, own: Identity | None, ours: Collection[str]) -> list[Stored]:
    """The other repositories whose copies are this database's, the latest first. Raises where only a person can tell.

    `own` is its repository on this machine, and `ours` what that has on the remote.
    """
    access, follows = target.access, own.follows if own else []

    def may_be(one: Stored) -> bool:
        is_named = one.key in map(upgrade.folder_of, [*follows, access.host or ""]) or one.name == target.name
        return is_named or (one.identity is not None and one.identity.path == identity.path_text(target.path))

    found = survey(transfer, may_be, ours=ours)
    if access.host:
        return _with_past(_only(heads([one for one in found if one.fits(access.host)]), found, target), found)
    followed = [one for key in follows for one in found if one.key == key]
    others = [one for one in heads(found) if one not in followed and may_be(one) and not _is_anothers(one, target)]
    if own is None or (access.only_offsite and not ours):
        beside_us = [one for one in others if own and not _ended_before(one, own.created_at)]
        if beside_us:
            raise question(beside_us, target)
        return followed or (_with_past(_only(others, found, target), found) if found else [])
    forerunners = _forerunners(others, own)
    if forerunners and access.only_offsite:
        raise question([*forerunners, Stored(transfer.remote.address, own.folder, own.name, own)], target)
    return [*followed, *(earlier for one in forerunners for earlier in _with_past(one, found))]


def _only(fitting: list[Stored], found: list[Stored], target: Target) -> Stored:
    path = identity.path_text(target.path)
    locked = next((one.locked for one in fitting or found if one.locked), None)
    if locked and (len(fitting) != 1 or (len(found) > 1 and not target.access.host)):
        raise locked
    hosts = {one.identity.host for one in fitting if one.identity}
    same_path = [one for one in fitting if one.identity and one.identity.path == path]
    fitting = same_path if same_path and len(hosts) == 1 else fitting
    if len(fitting) != 1:
        raise question(fitting or found, target)
    return fitting[0]


def _with_past(last: Stored, found: list[Stored]) -> list[Stored]:
    follows = last.identity.follows if last.identity else []
    return [last, *(one for key in follows for one in found if one.key == key)]


def _ended_before(one: Stored, moment: datetime) -> bool:
    ended_at = one.ended_at
    return ended_at is not None and ended_at < moment


def _forerunners(others: list[Stored], own: Identity) -> list[Stored]:
    """A machine that was replaced stopped before the next began. Two that ran side by side are not both ours."""
    ended = [one for one in others if _ended_before(one, own.created_at)]
    ended.sort(key=lambda one: one.ended_at or own.created_at, reverse=True)
    for later, earlier in pairwise(ended):
        if not _ended_before(earlier, min(copy.taken_at for copy in gathered(later.files))):
            return []
    return ended


def _is_anothers(one: Stored, target: Target) -> bool:
    return one.identity is not None and is_another_database(target, one.identity.path)


def is_another_database(target: Target, path: str) -> bool:
    """Whether a copy that was made of `path` is that of a different database, which is still there."""
    if path == identity.path_text(target.path):
        return False
    try:
        status = os.stat(path)  # noqa: PTH116
    except PermissionError:  # in another user's home
        return True
    except (OSError, ValueError):
        return False
    return not (target.path.exists() and os.path.samestat(status, target.path.stat()))


def label(one: Stored, among: list[Stored]) -> str:
    """Its machine, as `--host` takes it, with no more detail than tells it from the others."""
    if (own := one.identity) is None:
        return one.key
    neighbours = [other.identity for other in among if other.identity and other.identity.host == own.host]
    at_home = [other for other in neighbours if other.home == own.home]
    if len({other.path for other in at_home}) < len(at_home):
        if len({other.installation for other in at_home}) > 1:
            return f"{own.host}@{own.installation}" if own.installation else one.key
        if sum(other.path == own.path for other in at_home) > 1:
            return one.key
    homes = {other.home for other in neighbours if Path(other.path).is_relative_to(other.home or "/nowhere")}
    return f"{own.host}:{own.home}" if len(homes) > 1 and own.home in homes else own.host


def described(one: Stored) -> str:
    last = f", last at {units.when(ended_at)}" if (ended_at := one.ended_at) else ""
    return (
        f"{one.key} ({one.identity.host}:{one.identity.path}{last})" if one.identity else f"{one.key} (encrypted{last})"
    )


def question(among: list[Stored], target: Target) -> UsageError:
    return UsageError(
        f"It is not clear that any off-site copy of {target.name} is this database's. "
        f"The remote has {'; '.join(map(described, among)) or 'none'}.",
        "Give one of those names, or its host, to `restore` as --host.",
    )
