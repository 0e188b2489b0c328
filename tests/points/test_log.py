"""Chains on disk: kills, full disks, damage, copies, clocks and expiry."""

import resource
import shutil
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
from freezegun import freeze_time

from maintd.base import files, units
from maintd.base.clock import now
from maintd.config.settings import BackupSettings
from maintd.errors import BadCopyError, MaintdError, NoSpaceError, UsageError
from maintd.points import append, frames
from maintd.repository.repository import Repository
from tests.points.support import Scene, digest

TAG = "INSERT INTO tags VALUES (random())"
BULK = "UPDATE notes SET body = randomblob(100)"


def open_segment(scene):
    (segment,) = scene.log.folder.glob("*/*.open")
    return segment


def test_a_tail_torn_at_any_byte_costs_only_that_point(scene, monkeypatch):
    monkeypatch.setattr(append, "_FRAME_BYTES", 100)
    first = scene.capture(TAG).point
    segment = open_segment(scene)
    start = segment.stat().st_size
    scene.capture(f"{TAG}; {TAG}; {TAG}")
    whole = segment.read_bytes()
    for size in range(len(whole)):
        segment.write_bytes(whole[:size])
        assert scene.log.find().number == scene.log.newest().number == (size >= start)
        assert scene.verify() == [None]
    for torn in (whole[:5], whole[: start + 7], whole[:-1], whole[:start] + bytes(500)):
        for later in sorted(first.chain.path.iterdir())[1:]:
            later.unlink()
        segment.write_bytes(torn)
        scene.restart()
        assert scene.capture().point.chain == first.chain
        scene.assert_current()


@pytest.mark.parametrize("new_base", [False, True])
def test_a_write_that_fails_halfway_costs_only_that_point(scene, new_base):
    scene.capture(TAG)
    stored, limits = scene.stored(), resource.getrlimit(resource.RLIMIT_FSIZE)
    scene.app.script(BULK)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(MaintdError, match="Cannot store a point"):
            scene.capture(new_base=new_base)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert scene.stored() == stored
    scene.capture()
    scene.assert_current()


def test_a_full_disk_stores_nothing_and_loses_nothing(scene, monkeypatch):
    stored = scene.stored()
    with monkeypatch.context() as full:
        full.setattr(files, "RESERVE_BYTES", 2**60)
        with pytest.raises(NoSpaceError):
            scene.capture(BULK)
        with pytest.raises(NoSpaceError):
            scene.materialise(scene.log.find())
    assert scene.stored() == stored and not list(scene.path.parent.glob("out-*"))
    scene.capture(TAG)
    scene.assert_current()


def test_two_capturers_share_one_chain(scene):
    other = Scene(scene.app, scene.path)
    truths = {one.capture(TAG).point: digest(scene.app) for one in (other, scene, scene, other, scene)}
    assert [point.number for point in truths] == [1, 2, 3, 4, 5]
    assert {point: scene.restored(point) for point in truths} == truths


def test_every_byte_is_checked(blank):
    blank.capture("CREATE TABLE tags (name)")
    blank.capture(TAG)
    blank.log.seal(blank.control)
    blank.capture(TAG)
    (chain,) = blank.log.chains()
    for path, whole in blank.stored().items():
        for at in range(len(whole)):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
            with pytest.raises(BadCopyError):
                list(chain.points())
        path.write_bytes(whole)
    assert len(list(chain.points())) == 3


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_bad_segment_keeps_the_points_before_it_and_brings_a_new_base(scene, harm):
    points = []
    for _ in range(3):
        points.append(scene.capture(TAG).point)
        sealed = scene.seal()
    harm(sealed[2])
    assert scene.log.find() == points[0] and sealed[2].name in scene.log.find().passed_over
    assert sealed[2].name in scene.verify()[0]
    assert scene.log.newest() == points[0]
    assert scene.capture().point.chain.serial == 2
    scene.assert_current()


def test_sealed_files_never_change_and_any_first_few_restore_elsewhere(scene, tmp_path):
    truths, sent = [digest(scene.app)], {}
    for _ in range(3):
        scene.capture(TAG)
        truths.append(digest(scene.app))
        for file in scene.seal():
            assert sent.setdefault(file, file.read_bytes()) == file.read_bytes()
    elsewhere = replace(scene.log, folder=tmp_path / "downloaded")
    for file, truth in zip(sent, truths, strict=True):
        shutil.copy(file, files.make_folder(elsewhere.folder / file.parent.name))
        assert scene.restored(elsewhere.find()) == truth


def test_finding_a_time_when_the_clock_went_back(scene):
    start, points = now(), {}
    for minute in (10, 20, 30, 15, 16):
        with freeze_time(start + timedelta(minutes=minute)):
            points[minute] = scene.capture(TAG).point
    found = [scene.log.find(start + timedelta(minutes=minute)) for minute in (-1, 10, 14, 15, 17, 99)]
    assert found == [None, points[10], points[10], points[15], points[16], points[16]]
    assert [point.number for point in scene.log.kept()] == [0, 5]


def test_a_new_base_comes_weekly_and_when_the_deltas_outgrow_the_old(scene, monkeypatch):
    monkeypatch.setattr(append, "_MIN_DELTA_BYTES", 0)
    assert [scene.capture(change).point.chain.serial for change in (TAG, BULK, TAG, TAG)] == [1, 1, 2, 2]
    with freeze_time(now() + timedelta(days=8)):
        assert scene.capture(TAG).point.chain.serial == 3
    scene.assert_current()


def test_deltas_go_on_when_there_is_no_room_for_a_base(scene, monkeypatch):
    monkeypatch.setattr(files, "free_bytes", lambda path: files.RESERVE_BYTES + 5_000)
    with freeze_time(now() + timedelta(days=8)):
        assert scene.capture(TAG).point.number == 1


def expired(scene, keep_days, max_bytes=None):
    backup = BackupSettings(keep_points_s=keep_days * units.DAY, max_points_bytes=max_bytes)
    repository = Repository(replace(scene.repository.target, backup=backup), scene.control)
    return [chain.serial for chain in repository.tidy("points")]


def test_expiry(scene):
    expire = partial(expired, scene)
    start = now()
    for day in (2, 4, 6, 8):
        with freeze_time(start + timedelta(days=day)):
            scene.capture(TAG, new_base=True)
    chains = scene.log.chains()
    with freeze_time(start + timedelta(days=400)):  # no point has been stored for long
        assert expire(7) == []
        assert expire(5) == [1]
        assert expire(5, sum(chain.size_bytes for chain in chains[2:])) == [2]
        chains[-1].segment(0).write_bytes(b"damaged")
        assert expire(0, 1) == [3]
    assert scene.log.find().chain.serial == 4


def test_a_newer_format_is_refused_and_never_expired(scene, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(frames, "FORMAT", 2)
        scene.capture(new_base=True)
    with pytest.raises(UsageError, match="newer maintd"):
        scene.log.find()
    scene.capture(new_base=True)
    with pytest.raises(UsageError, match="newer maintd"):
        expired(scene, 0, 1)
    assert 2 in [chain.serial for chain in scene.log.chains()]


def test_many_small_points_bring_a_new_base_too(scene, monkeypatch):
    monkeypatch.setattr(append, "_MIN_POINT_BYTES", append._MIN_DELTA_BYTES)
    assert [scene.capture(TAG).point.number for _ in range(4)] == [1, 2, 0, 1]
