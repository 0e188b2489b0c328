"""`maintd forget` on the remote."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec
import pyrage
import pytest

from maintd.config.settings import Access, BackupSettings
from maintd.control import Control
from maintd.repository import container
from maintd.repository.verify import Verification
from tests.forget.kit import SECRET, chains_in, everything, forget, traces
from tests.support import bucket, copies, managed, points, remotes
from tests.support.app import App
from tests.support.managed import add_session

FORMER = "the remote that backup.offsite used to name"


@pytest.fixture(autouse=True)
def rclone(monkeypatch):
    remotes.put_on_path(monkeypatch)


def verification(target):
    done = Verification(copies.repository(target))
    done.here()
    return done


def test_encrypted_copies_need_their_key_only_without_a_local_twin(hermes, target, tmp_path):
    key, remote = pyrage.x25519.Identity.generate(), tmp_path / "remote"
    target = replace(target, backup=BackupSettings(offsite=str(remote), encrypt_to=(str(key.to_public()),)))
    add_session(hermes, "leak", 100, texts=[SECRET])
    add_session(hermes, "keep", 100)
    points.capture(target)
    managed.run(target, "prune")
    (archive,) = copies.backups(target, "archive")
    archive.path.unlink()

    def opened():
        shutil.rmtree(folder := tmp_path / "opened", ignore_errors=True)
        for file in filter(Path.is_file, remote.rglob("*")):
            plain = folder / re.sub(r"(\.[0-9a-f]{8})?\.age$", "", str(file.relative_to(remote)))
            plain.parent.mkdir(parents=True, exist_ok=True)
            plain.write_bytes(pyrage.decrypt(file.read_bytes(), [key]))
        return folder / copies.folder(target).name

    before = everything(target, opened())
    ((name, why),) = forget(target, expect=1).figures["left"].items()
    assert archive.path.name in name and "MAINTD_IDENTITY" in why
    assert traces(opened()) == [opened() / "archives" / archive.path.name]
    target = replace(target, access=Access((str(key),)))
    forget(target)
    assert everything(target, opened()) == before
    assert traces(opened()) == traces(target.path.parent) == []
    (checked := verification(target)).there(heal=False)
    assert checked.report.read >= 3 and (checked.report.bad, checked.report.bad_there) == ({}, [])


def test_healing_does_not_bring_it_back_and_a_damaged_copy_keeps_its_twin(hermes, target, tmp_path):
    target = replace(target, backup=BackupSettings(offsite=str(tmp_path / "remote")))
    add_session(hermes, "leak", 1, texts=[SECRET])
    managed.run(target, "backup")
    unreachable = replace(target, backup=BackupSettings(offsite="nosuch:x"))
    assert list(forget(unreachable, expect=1).figures["left"]) == ["the remote", FORMER]
    backup = copies.backups(target)[0].path
    clean = backup.read_bytes()

    def heals():
        backup.write_bytes(b"rotten")
        (checked := verification(target)).heal_here()
        return bool(checked.report.healed_here)

    assert not heals()
    assert list(forget(target, expect=1).figures["left"]) == [
        str(backup),
        f"off-site {backup.parent.name}/{backup.name}",
    ]
    backup.write_bytes(clean)
    forget(target)
    assert heals() and traces(tmp_path) == []


def test_another_machines_copies_on_the_remote_are_not_written_to(hermes, target, tmp_path):
    remote = tmp_path / "remote"
    target = replace(target, backup=BackupSettings(offsite=str(remote)))
    add_session(hermes, "leak", 1, texts=[SECRET])
    managed.run(target, "backup")
    (ours,) = copies.backups(target)
    manifest = container.unpack(ours.path, plain := tmp_path / "plain.db", Control())
    theirs = remote / ours.path.parent.name / "hermes-20990101T000000Z-1.db.zst"
    container.pack(plain, theirs, msgspec.structs.replace(manifest, host="clone"), Control(), like=plain)
    plain.unlink()
    before = theirs.read_bytes()
    assert "made by clone" in forget(target, expect=1).figures["left"][f"off-site {theirs.parent.name}/{theirs.name}"]
    assert (traces(tmp_path), theirs.read_bytes()) == ([theirs], before)


def test_points_that_go_further_on_the_remote_are_not_taken_for_clean(target, tmp_path):
    target = replace(target, backup=BackupSettings(offsite=str(tmp_path / "remote")))
    with App(target.path) as app:
        for id, text in (("keep", "hello"), ("leak", SECRET)):
            add_session(app, id, 1, texts=[text])
            points.capture(target)
    (chain,) = copies.point_log(target).chains()
    chain.segment(1).unlink()
    assert list(forget(target, expect=1).figures["left"]) == [
        f"off-site {copies.folder(target).name}/points/{chain.path.name}"
    ]
    shutil.rmtree(chain.path)
    forget(target)
    assert traces(tmp_path) == []


def test_points_that_only_the_remote_has_survive_a_removal_that_was_cut_off(target, tmp_path):
    target = replace(target, backup=BackupSettings(offsite=str(tmp_path / "remote")))
    with App(target.path) as app:
        for id, text in (("keep", "hello"), ("leak", SECRET)):
            add_session(app, id, 1, texts=[text])
            points.capture(target)
    remote = tmp_path / "remote" / copies.folder(target).name
    shutil.rmtree(copies.folder(target))
    before, (old,) = everything(target, remote), chains_in(remote)
    last = old.segment(1).read_bytes()
    forget(target)
    old.path.mkdir()
    old.segment(1).write_bytes(last)
    forget(target)
    assert (traces(tmp_path), everything(target, remote)) == ([], before)


def test_it_says_that_a_bucket_keeps_the_versions_that_it_replaced(target, monkeypatch):
    listing, enabled = bucket.S3.listing, b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
    monkeypatch.setattr(bucket.S3, "listing", lambda self, query: listing(self, query) if query else enabled)
    with App(target.path) as app:
        add_session(app, "leak", 1, texts=[SECRET])
    with bucket.serving() as server:
        target = replace(target, backup=BackupSettings(offsite=server.remote, unencrypted=True))
        managed.run(target, "backup")
        assert list(forget(target, expect=1).figures["left"]) == ["the earlier versions of files that the remote keeps"]
        assert "the earlier versions" in forget(target).summary


def test_a_remote_that_is_no_longer_named_is_not_taken_for_clean(target, tmp_path):
    sending = replace(target, backup=BackupSettings(offsite=str(tmp_path / "remote")))
    with App(target.path) as app:
        add_session(app, "leak", 1, texts=[SECRET])
    managed.run(sending, "backup")
    assert list(forget(target, expect=1).figures["left"]) == [FORMER]
    forget(sending)
    forget(target)
    assert traces(tmp_path) == []
