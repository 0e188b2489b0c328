"""Which copies stay, and why. One pure decision for every kind, here and on the remote."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise

from maintd.config.settings import Target
from maintd.repository.copy import BEFORE_UPGRADE, FILE_KINDS, PACKS, Copy, Kind
from maintd.repository.notes import Notes, Rules

Reasons = dict[Copy, str]
"""Of the copies that stay. Any other is due to go."""
MAX_RAW = 3
"""Also of the snapshots that nobody asked for."""
_SERIES = timedelta(days=1)
"""Raw copies that are closer together than this come from one person's attempts."""
_SERIES_KEPT = timedelta(days=7)
_POINTS_PER_DATABASE_BYTE = 10
_SMALLEST_POINTS_CAP_BYTES = 256_000_000


@dataclass(frozen=True)
class Situation:
    now: datetime
    """As far as the clock is trusted."""
    last_point_at: datetime | None = None
    """Points age from here, so that none grows old while captures are refused."""
    database_bytes: int = 0
    room_for_points_bytes: int | None = None
    """What the disk can spare."""
    in_use: Collection[str] = ()
    """The names of the raw copies that `undo` and an open incident rest on."""


def rules_of(target: Target) -> Rules:
    backup, prune = target.backup, target.prune
    pruning = (prune.older_than_s, prune.archive, prune.abandoned, sorted(prune.sources.items()), target.expire)
    return Rules(
        keep_last=backup.keep_last,
        keep_daily=backup.keep_daily,
        keep_weekly=backup.keep_weekly,
        keep_monthly=backup.keep_monthly,
        keep_points_s=backup.keep_points_s,
        max_size_bytes=backup.max_size_bytes,
        max_points_bytes=backup.max_points_bytes,
        keep_archives_s=prune.keep_archives_s,
        pruning=hashlib.sha256(ascii(pruning).encode()).hexdigest()[:16],
    )


def keep(copies: Sequence[Copy], rules: Rules, notes: Notes, situation: Situation) -> Reasons:
    """`copies` come newest first. Under rules that are not the usual ones, a copy stays if either would keep it."""
    own = [copy for copy in copies if not copy.inherited]
    reasons = dict.fromkeys((copy for copy in copies if copy.inherited), "inherited")
    if notes.lost:
        reasons |= dict.fromkeys(own, "notes unreadable")
    elif notes.usual and notes.usual.rules != rules:
        usual = _by_rules(own, notes.usual.rules, notes, situation) if notes.usual.rules else own
        reasons |= dict.fromkeys(usual, "configured")
    pinned = {copy: why for copy in own if (why := _pinned(copy, notes))}
    return reasons | _by_rules(own, rules, notes, situation) | pinned


def points_cap_bytes(rules: Rules, database_bytes: int) -> int:
    return rules.max_points_bytes or max(_POINTS_PER_DATABASE_BYTE * database_bytes, _SMALLEST_POINTS_CAP_BYTES)


def _by_rules(copies: list[Copy], rules: Rules, notes: Notes, situation: Situation) -> Reasons:
    def of(kind: Kind) -> list[Copy]:
        return [copy for copy in copies if copy.kind == kind]

    # `max_size` covers the newest chain first, then the backups, and older chains get what is left.
    chains, limit = of("points"), rules.max_size_bytes
    files = [copy for copy in copies if copy.kind in FILE_KINDS]
    backups = _backups(
        of("backup"), files, rules, notes, situation, None if limit is None else limit - _size(chains[:1])
    )
    caps = [points_cap_bytes(rules, situation.database_bytes), situation.room_for_points_bytes]
    if limit is not None:
        caps.append(limit - _size(backups))
    return {
        **backups,
        **_chains(chains, rules, situation, min(cap for cap in caps if cap is not None)),
        **_archives(of("archive"), rules, situation),
        **_raw(of("raw"), situation),
    }


def _size(copies: Collection[Copy]) -> int:
    return sum(copy.size_bytes for copy in copies)


def _pinned(copy: Copy, notes: Notes) -> str | None:
    """Why it stays, whatever the settings say."""
    note = notes.of(copy.key)
    if note.falls or note.before_falls:
        return "before deletion"
    if any(upgrade.key == copy.key for upgrade in notes.upgrades):
        return BEFORE_UPGRADE
    if missing := notes.missing:
        is_earlier_backup = copy.kind == "backup" and copy.serial <= missing.last_backup
        if is_earlier_backup or (copy.kind == "points" and copy.serial in missing.chains):
            return "before history went missing"
    return "before damage" if note.incident else None


def _backups(
    copies: list[Copy], files: list[Copy], rules: Rules, notes: Notes, situation: Situation, limit_bytes: int | None
) -> Reasons:
    """With the application's other files that go with them."""
    newest = next((copy for copy in copies if copy.good), None)
    if newest is None:
        return dict.fromkeys([*copies, *files], "no good backup")
    held = [copy for copy in copies if is_held(copy, notes, situation.now)]
    unasked = [copy for copy in held if copy.label == BEFORE_UPGRADE and copy.good]
    reasons = _rotation([copy for copy in copies if not copy.label], rules, notes)
    reasons |= {unasked[place]: BEFORE_UPGRADE for place in few_of([copy.taken_at for copy in unasked])}
    certain = {newest: "newest"} | dict.fromkeys(unasked[:1], BEFORE_UPGRADE)
    certain |= {copy: f"snapshot {copy.label}" for copy in held if copy.label != BEFORE_UPGRADE}
    certain |= {copy: why for copy in copies if (why := _pinned(copy, notes))}
    reasons |= certain

    oldest_first = copies[::-1]
    for copy in sorted(oldest_first, key=lambda copy: copy.good):
        if limit_bytes is not None and copy in reasons and copy not in certain:
            if _size(reasons) + _size(_files(files, reasons)) <= limit_bytes:
                break
            del reasons[copy]
    return reasons | _files(files, reasons)


def is_held(copy: Copy, notes: Notes, now: datetime) -> bool:
    """Whether it is a snapshot that has been neither removed nor outlived."""
    return bool(copy.label) and copy.key not in notes.released and not (copy.kept_until and copy.kept_until < now)


def few_of(times: Sequence[datetime]) -> list[int]:
    """The places of those that stay, of some that come newest first: the last few, and the first of the last series."""
    gaps = (place for place, (later, earlier) in enumerate(pairwise(times)) if later - earlier > _SERIES)
    return sorted({*range(len(times))[: MAX_RAW - 1], next(gaps, len(times) - 1)}) if times else []


def _files(copies: list[Copy], backups: Collection[Copy]) -> Reasons:
    """A list stands for every backup until the next list, and a pack stays while a list that stays may name it."""
    lists, reasons = [copy for copy in copies if copy.kind == "files"], {}
    newest_serial = max(copy.serial for copy in (*lists, *backups))
    for serial in {newest_serial, *(backup.serial for backup in backups)}:
        for copy in (copy for copy in lists if copy.serial <= serial):
            reasons[copy] = "with a backup" if copy.good else "bad"
            if copy.good:
                break
    needed = {name for copy in reasons if copy.manifest for name in copy.manifest.needs}
    unread_serial = max((copy.serial for copy in reasons if not copy.manifest), default=0)
    for pack in (copy for copy in copies if copy.kind in PACKS):
        is_awaited = pack.serial >= newest_serial and not (lists and lists[0].serial >= pack.serial)
        if pack.name in needed or pack.serial <= unread_serial or is_awaited:
            reasons[pack] = "with a backup"
    return reasons


def _rotation(copies: list[Copy], rules: Rules, notes: Notes) -> Reasons:
    """Days, weeks and months without a backup do not count, so a pause, or a clock that jumps, costs no history."""
    good = [copy for copy in copies if copy.good]
    reasons: Reasons = {}
    for reason, period, count in (
        ("monthly", "%Y-%m", rules.keep_monthly),
        ("weekly", "%G-%V", rules.keep_weekly),
        # However many are taken by hand on one day, they take the place of no other day's.
        ("daily", "%Y-%j", max(rules.keep_daily, rules.keep_last)),
    ):
        last_of: dict[str, Copy] = {}
        for copy in good:
            last_of.setdefault(copy.taken_at.strftime(period), copy)
        reasons |= dict.fromkeys(list(last_of.values())[:count], reason)
    scheduled = [copy for copy in good if notes.of(copy.key).scheduled]
    reasons |= dict.fromkeys(scheduled[: rules.keep_last], "scheduled")
    reasons |= dict.fromkeys(good[: rules.keep_last], "last")
    # A bad one takes nobody's place, but part of it may still be of use, so it stays while its neighbours do.
    oldest = max(map(copies.index, reasons), default=0)
    return reasons | {copy: "bad" for copy in copies[:oldest] if not copy.good}


def _chains(chains: list[Copy], rules: Rules, situation: Situation, cap_bytes: int) -> Reasons:
    """A chain answers for every moment until the next one starts. The newest good one always stays."""
    if not chains:
        return {}
    newest_good = next((at for at, chain in enumerate(chains) if chain.good), len(chains) - 1)
    reasons = {chain: "newest" if chain.good else "bad" for chain in chains[: newest_good + 1]}
    horizon = min(situation.now, situation.last_point_at or chains[0].taken_at) - timedelta(seconds=rules.keep_points_s)
    for following, chain in pairwise(chains[newest_good:]):
        if following.taken_at <= horizon or _size(reasons) + chain.size_bytes > cap_bytes:
            break
        reasons[chain] = "recent"
    return reasons


def _archives(archives: list[Copy], rules: Rules, situation: Situation) -> Reasons:
    if rules.keep_archives_s is None:
        return dict.fromkeys(archives, "pruned rows")
    horizon = situation.now - timedelta(seconds=rules.keep_archives_s)
    return {archive: "recent" for archive in archives if archive.taken_at >= horizon}


def _raw(copies: list[Copy], situation: Situation) -> Reasons:
    """Whoever tries several backups in turn must not lose what the first one replaced."""
    groups = (("damaged", "replaced"), ("reverted",), ("files",))
    reasons = {copy: "in no other copy" for copy in copies if not any(map(copy.name.startswith, groups))}
    for starts in groups:
        reasons |= _replaced([copy for copy in copies if copy.name.startswith(starts)], situation)
    return reasons


def _replaced(whole: list[Copy], situation: Situation) -> Reasons:
    certain = {copy: "for undo" for copy in whole if copy.name in situation.in_use}
    if whole:
        first = next((copy for copy, older in pairwise(whole) if copy.taken_at - older.taken_at > _SERIES), whole[-1])
        if situation.now - first.taken_at < _SERIES_KEPT:
            certain.setdefault(first, "first of several")
        certain.setdefault(whole[0], "newest")
    others = [copy for copy in whole if copy not in certain][: max(MAX_RAW - len(certain), 0)]
    return dict.fromkeys(others, "recent") | certain
