"""Rewriting chains of points.

A folder cannot be replaced by one rename, so the new chain is published beside the old one, which then goes. Its name
is a second later: that puts it in the old one's place in the order, and tells a capturer to read it afresh.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from itertools import groupby

from maintd.base import clock, files
from maintd.errors import BadCopyError, MaintdError
from maintd.forget import plain, search
from maintd.forget.replaying import Replay
from maintd.forget.task import FrameFilter, Reading, Task
from maintd.points import Chain, Facts, Point, frames, materialise
from maintd.points.chain import START_SLACK
from maintd.points.facts import Flat, unflatten
from maintd.points.frames import Body
from maintd.points.log import PointLog, seal
from maintd.points.versions import Versions, scan
from maintd.repository import keep
from maintd.repository.copy import Copy
from maintd.rows.contents import Scan
from maintd.sqlite import fts, raw
from maintd.sqlite.connection import Connection, open_frozen
from maintd.sqlite.schema import Schema
from maintd.visit import Visit

Framed = tuple[int, Body, datetime | None]
"""The segment that a frame goes to, its body, and the time of the point that it closes."""


def readings(task: Task, copy: Copy) -> Iterator[Reading]:
    return row_versions(task.visit, copy.chain)


def succeeds(new: Copy, old: Copy) -> bool:
    """Whether it is that chain, rewritten any number of times."""
    is_alike = (new.kind, new.serial) == (old.kind, old.serial) and new.name[-16:] == old.name[-16:]
    return new.kind == "points" and is_alike and timedelta() < new.taken_at - old.taken_at < START_SLACK


def rewrite(task: Task, copy: Copy) -> Copy | None:
    chain = copy.chain
    log = PointLog(chain.path.parent, task.visit.target.path)
    started_at = chain.started_at + timedelta(seconds=1)
    name = f"{chain.database}-{clock.stamp(started_at)}-{chain.serial}-{chain.key}"
    new = replace(copy, name=name, taken_at=started_at, path=chain.path.with_name(name))
    with log.locked(task.visit.control):
        log.clear_partials()
        seal(chain)
        if new.file.exists():  # a run was killed between the two, and captures may have gone on in the new one since
            times = _times(chain)
            if _times(new.chain)[: len(times)] != times:
                raise MaintdError(f"{name} is in the way of its replacement.")
        elif not _publish(task, copy, new):
            return None
        chain.path.rename(files.partial_of(chain.path))
        files.sync(log.folder)
        log.clear_partials()
    with task.repository.changing_notes(copy) as noted:
        noted.copies.pop(copy.key, None)
    return new


def _publish(task: Task, copy: Copy, new: Copy) -> bool:
    """False if it needs no change."""
    chain, subject, schemas = copy.chain, task.subject, _schemas(copy.chain)
    keeps_index = any(map(_keeps_index, schemas.values()))
    if not (_must_change(task, copy) or (keeps_index and search.in_chain(task, chain, subject.hints))):
        return False
    frame_filter = None if keeps_index else subject.frame_filter(readings(task, copy), schemas)
    draft = replace(new.chain, path=files.partial_of(new.file))
    try:
        files.make_folder(draft.path, like=task.visit.target.path)
        _write(task, chain, draft, _filtered(chain, frame_filter) if frame_filter else Replay(task, chain).frames())
        _prove(task, chain, draft, as_a_whole=frame_filter is not None)
        with task.repository.changing_notes(copy) as noted:
            noted.copies[new.key] = noted.of(copy.key)
        draft.path.rename(new.file)
        files.sync(new.file.parent)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return True


def _must_change(task: Task, copy: Copy) -> bool:
    is_sampled = False

    def watched() -> Iterator[Reading]:
        nonlocal is_sampled
        for reading in readings(task, copy):
            is_sampled = is_sampled or task.subject.may_be_sampled(*reading)
            yield reading

    return bool(task.subject.count(watched())) or is_sampled


def _keeps_index(facts: Facts) -> bool:
    return any(index.name not in facts.left_out for index in fts.describe(Schema(facts.schema)))


def _times(chain: Chain) -> list[datetime]:
    return [point.time for point in chain.points()]


def _schemas(chain: Chain) -> dict[int, Facts]:
    """By the number of the first point that has each."""
    found = {}
    flat: Flat = {}
    for _, number, frame in chain.frames():
        if frame.time_us:
            flat |= (facts := frame.body().facts)
            if facts.keys() & {"schema", "header", "left_out"}:
                found[number] = unflatten(flat)
    return found


def _filtered(chain: Chain, frame_filter: FrameFilter) -> Iterator[Framed]:
    for segment, number, frame in chain.frames():
        closes = bool(frame.time_us)
        yield segment, frame_filter.sift(number, frame.body(), closes=closes), frame.time if closes else None


def _write(task: Task, chain: Chain, draft: Chain, bodies: Iterator[Framed]) -> None:
    target, control = task.visit.target, task.visit.control
    files.need_space(draft.path, chain.size_bytes, "the rewritten points")
    control.step("rewriting the points")
    room_bytes = chain.size_bytes + keep.points_cap_bytes(keep.rules_of(target), files.size_of(target.path))
    checksum = 0
    for segment, its_bodies in groupby(bodies, key=lambda framed: framed[0]):
        with files.create(draft.segment(segment), like=target.path) as file:
            file.write(frames.heading(checksum))
            for _, body, time in its_bodies:
                control.check()
                data, checksum = frames.pack(body, time, checksum)
                room_bytes -= len(data)
                if room_bytes < 0:
                    raise MaintdError("With its search index made anew at each point, it would outgrow its cap.")
                files.need_space(draft.path, len(data), "the rewritten points")
                files.write_gently(file, data)
            file.flush()
            os.fsync(file.fileno())
    files.sync(draft.path)


def _prove(task: Task, chain: Chain, draft: Chain, *, as_a_whole: bool) -> None:
    """It has the same moments and the text in no version of a row, and its first and last points lack nothing else."""
    visit, points = task.visit, list(chain.points())
    if _times(draft) != _times(chain) or task.subject.count(row_versions(visit, draft)):
        raise MaintdError("Its replacement fails its check, so it was left as it was.")
    before, after = visit.scratch("copy.db"), visit.scratch("erased.db")
    for point in {points[0], points[-1]}:
        for path, source in ((before, point), (after, Point(draft, point.number, point.time))):
            raw.remove(path)
            materialise(source, path, visit.control)
        plain.prove(task, before, after, row_versions(visit, chain) if as_a_whole else ())


class _EveryTable(frozenset[str]):
    """Whichever there were at the time."""

    def __contains__(self, name: object) -> bool:
        return True


def row_versions(visit: Visit, chain: Chain) -> Iterator[tuple[Connection, Scan]]:
    """A connection for each schema, with the only way to read it. Damage is raised after all that lies before it."""
    visit.control.step("reading the points")
    path = visit.scratch("versions.db")
    versions = Versions(_EveryTable(), path, visit.control)
    for _ in versions.written(next(chain.points()), []):
        with closing(open_frozen(path)) as connection:
            yield connection, partial(scan, connection, "main", alias="version")
    if versions.damage:
        raise BadCopyError(versions.damage[0])
