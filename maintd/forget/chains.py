"""Rewriting chains of points.

A folder cannot be replaced by one rename, so the new chain is published beside the old one, which then goes. Its name
is a second later: that puts it in the old one's place in the order, and tells a capturer to read it afresh.
"""

import os
import shutil
from dataclasses import replace
from datetime import timedelta
from itertools import groupby

from maintd.base import files
from maintd.config.settings import Target
from maintd.errors import MaintdError
from maintd.forget import plain
from maintd.forget.records import RecordFilter
from maintd.forget.task import Task
from maintd.past.row_versions import heaps
from maintd.points import Chain, Facts, Point, frames, materialise
from maintd.points.chain import STAMP
from maintd.points.facts import Flat, unflatten
from maintd.points.log import seal
from maintd.repository import timeline
from maintd.rows.erasure import Erasure
from maintd.sqlite import fts, raw
from maintd.sqlite.schema import Schema
from maintd.visit import Visit


def erase_local(task: Task, target: Target) -> None:
    log = timeline.log_of(target)
    if not log.folder.exists():
        return
    with task.trying(str(log.folder)), log.locked(task.visit.control):
        log.clear_partials()
        for chain in log.chains():
            with task.trying(str(chain.path)):
                seal(chain)
                if rewrite(task, chain):
                    chain.path.rename(files.partial_of(chain.path))
                    files.sync(log.folder)
                    log.clear_partials()
                    task.rewritten.append(str(successor(chain).path))


def successor(chain: Chain) -> Chain:
    started_at = chain.started_at + timedelta(seconds=1)
    name = f"{chain.database}-{started_at.strftime(STAMP)}-{chain.serial}-{chain.key}"
    return replace(chain, path=chain.path.with_name(name), started_at=started_at)


def rewrite(task: Task, chain: Chain) -> bool:
    """Publish its successor, and leave it to the caller to remove it. False if it needs no change."""
    new = successor(chain)
    if new.path.exists():  # a run was killed between the two, and captures may have gone on in the new one since
        times = _times(chain)
        if _times(new)[: len(times)] != times:
            raise MaintdError(f"{new.path.name} is in the way of its replacement.")
        return True
    doomed = task.erasure()
    if not _count(task.visit, chain, doomed):
        return False
    draft = replace(new, path=files.partial_of(new.path))
    try:
        files.make_folder(draft.path, like=task.visit.target.path)
        if chain.fetched_mark.exists():
            files.publish(draft.fetched_mark, b"", like=task.visit.target.path)
        _write(task.visit, chain, draft, doomed)
        _prove(task, chain, draft, doomed)
        draft.path.rename(new.path)
        files.sync(new.path.parent)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return True


def holds(task: Task, chain: Chain) -> bool:
    return bool(_count(task.visit, chain, task.erasure()))


def _times(chain: Chain) -> list[object]:
    return [point.time for point in chain.points()]


def _count(visit: Visit, chain: Chain, doomed: Erasure) -> int:
    """The versions of rows that go."""
    count = 0
    for heap, reading in heaps(visit, chain):
        doomed.read(heap, reading)
        count += doomed.count(heap, reading)
    return count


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


def _write(visit: Visit, chain: Chain, draft: Chain, doomed: Erasure) -> None:
    schemas = _schemas(chain)
    for facts in schemas.values():
        if kept := {index.name for index in fts.describe(Schema(facts.schema))}.difference(facts.left_out):
            raise MaintdError(f"It keeps the search index {min(kept)}, which maintd cannot build again.")
    files.need_space(draft.path, chain.size_bytes, "the rewritten points")
    visit.control.step("rewriting the points")
    record_filter, checksum = RecordFilter(doomed, list(schemas.values())), 0
    for segment, its_frames in groupby(chain.frames(), key=lambda found: found[0]):
        with files.create(draft.segment(segment), like=visit.target.path) as file:
            file.write(frames.heading(checksum))
            for _, number, frame in its_frames:
                visit.control.check()
                if number in schemas:
                    record_filter.expect(schemas.pop(number))
                body = record_filter.sift(frame.body(), closes=bool(frame.time_us))
                data, checksum = frames.pack(body, frame.time if frame.time_us else None, checksum)
                files.write_gently(file, data)
            file.flush()
            os.fsync(file.fileno())
    files.sync(draft.path)


def _prove(task: Task, chain: Chain, draft: Chain, doomed: Erasure) -> None:
    """It has the same moments and no version of a row that goes, and its first and last points lack nothing else."""
    visit, points = task.visit, list(chain.points())
    if _times(draft) != _times(chain) or _count(visit, draft, doomed):
        raise MaintdError("Its replacement fails its check, so it was left as it was.")
    before, after = visit.scratch("copy.db"), visit.scratch("erased.db")
    for point in {points[0], points[-1]}:
        for path, source in ((before, point), (after, Point(draft, point.number, point.time))):
            raw.remove(path)
            materialise(source, path, visit.control)
        plain.prove(task, before, after, doomed)
