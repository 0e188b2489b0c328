"""An encrypted remote, its ledger, and the note of the backups' disk. Never regenerate them: add a folder."""

import shutil
import subprocess
from functools import partial
from pathlib import Path

import pyrage
import pytest

from maintd.config.settings import BackupSettings
from maintd.errors import MaintdError
from maintd.jobs import verify
from tests.support import app, copies, managed, remotes, tools
from tests.support.cli import maintd

SAMPLE = Path(__file__).with_name("offsite-1")
KEY = SAMPLE / "key.txt"
PUBLIC_KEY = str(pyrage.x25519.Identity.from_str(KEY.read_text().split()[-1]).to_public())
TEXTS = "SELECT content FROM messages WHERE content > ' ' ORDER BY id"


@pytest.fixture
def remote(tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    return shutil.copytree(SAMPLE / "remote", tmp_path / "remote")


def test_its_point_and_its_archive_come_back(remote, home):
    restored = maintd("restore", "--all", "--from", remote, "--identity", KEY, "--yes", "--json").jobs["restore"]
    assert restored["figures"]["point_at"].startswith("2026-12-27T14:19:4")
    assert app.sql(home / ".hermes" / "state.db", TEXTS) == [("a new harbour",), ("only in a point",)]
    maintd("restore", "--session", "pruned")
    assert ("an old lighthouse",) in app.sql(home / ".hermes" / "state.db", TEXTS)


def test_age_and_zstd_alone_open_its_backup(tmp_path):
    (backup,) = (SAMPLE / "remote" / "hermes").glob("*.age")
    packed = subprocess.check_output([tools.require("age"), "-d", "-i", KEY, backup])
    subprocess.run([tools.require("zstd"), "-d", "-o", tmp_path / "state.db"], input=packed, check=True)
    assert app.sql(tmp_path / "state.db", TEXTS) == [("an old lighthouse",), ("a new harbour",)]


def test_its_ledger_tells_a_changed_copy_without_the_key(remote, empty, make_target):
    target = make_target(empty, backup=BackupSettings(offsite=str(remote), encrypt_to=(PUBLIC_KEY,)))
    old = shutil.copytree(SAMPLE / "backups", empty.parent / "backups" / "maintd")
    shutil.copy(SAMPLE.with_name("1") / "backup.db.zst", old / "hermes-20261225T130000Z-1.db.zst")
    (archive,) = (remote / "hermes" / "archives").iterdir()
    archive.write_bytes(archive.read_bytes()[::-1])
    figures = managed.attend(target, partial(verify.run, offsite=True, heal=False, drill=False), expect=1).figures
    assert (figures["offsite_read"], figures["offsite_bad"]) == (2, ["archives/hermes-20261227T141941Z-1.db.zst"])


def test_the_note_of_the_backups_disk_is_heeded(empty, make_target):
    disk = "/mnt/example-backups"
    target = make_target(empty, backup=BackupSettings(dir=Path(disk, "maintd")))
    target.state_dir.mkdir(parents=True)
    shutil.copy(SAMPLE / "backup-disk", target.state_dir)
    with pytest.raises(MaintdError, match=f"not mounted at {disk}"):
        copies.repository(target).prepare()
