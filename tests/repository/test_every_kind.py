"""What holds for every kind of copy, here and on the remote. A new kind joins by one line of `MAKING`."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest

from maintd import config
from maintd.repository.copy import KINDS, SENT
from tests.support import copies, managed, remotes
from tests.support.app import App
from tests.support.cli import maintd

SECRET = "sk-live-4f9a7c21e8d3b6057a1c"
MAKING = {
    "backup": "run-now backup",
    "files": "run-now backup",
    "content": "run-now backup",
    "secrets": "run-now backup",
    "raw": "restore --yes",
    "points": "run-now capture",
    "archive": "run-now prune",
}
"""The command that makes one, in an order that puts the secret into each."""


@pytest.fixture
def far(tmp_path):
    return tmp_path / "far"


@pytest.fixture
def target(empty, far, tmp_path, configure, monkeypatch):
    remotes.put_on_path(monkeypatch)
    public_key = remotes.age_key(tmp_path / "key.txt")
    monkeypatch.setenv("MAINTD_IDENTITY", str(tmp_path / "key.txt"))
    with App(empty) as hermes:
        managed.add_session(hermes, "old", 100, texts=[f"my key is {SECRET}"])
        managed.add_session(hermes, "new", 1, texts=[f"it is still {SECRET}"])
    (empty.parent / "memories").mkdir()
    (empty.parent / "memories" / "MEMORY.md").write_text(f"The key is {SECRET}\n")
    (empty.parent / ".env").write_text(f"KEY={SECRET}\n")
    for command in dict.fromkeys(MAKING.values()):
        maintd(*command.split())
    configure(f'[backup]\noffsite = "{far}"\nencrypt_to = ["{public_key}"]\n')
    maintd("run-now", "backup")
    return config.load().targets[0]


def one_of_each(target, kinds=KINDS, *, offsite=False):
    found = copies.repository(target).copies(offsite=offsite)
    return [next(copy for copy in found if copy.kind == kind) for kind in kinds]


def listed():
    return maintd("backups", "list", "--json").json["copies"]


def rot(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0xFF
    file.write_bytes(data)


def first_file(copy):
    return next(iter(copy.files().values()))


def twin_of(copy, far):
    (file,) = far.glob(f"*/{next(iter(copy.files()))}.age")
    return file


def chosen(target, name, plain):
    """Its kind and its bytes, unpacked."""
    with closing(copies.repository(target)) as repository:
        opened = repository.first_good(repository.choose(name), plain)
    return opened.copy.kind, plain.read_bytes()


def test_no_kind_is_left_out():
    assert set(MAKING) == set(KINDS)


def test_each_is_listed_with_a_reason_chosen_by_its_name_and_opened_on_either_side(target, tmp_path):
    assert {(copy["kind"], copy["offsite"]) for copy in listed()} == {(kind, kind in SENT) for kind in KINDS}
    assert "due to go" not in {copy["kept_as"] for copy in listed()}
    here = {}
    for copy in one_of_each(target):
        kind, here[copy.key] = chosen(target, copy.key, tmp_path / "plain.db")
        assert kind == copy.kind
    sent = one_of_each(target, SENT)

    shutil.rmtree(copies.folder(target))
    assert {(copy["kind"], copy["kept_as"]) for copy in listed()} == {(kind, "off-site only") for kind in SENT}
    for copy in sent:
        assert chosen(target, copy.key, tmp_path / "plain.db") == (copy.kind, here[copy.key])


def test_rot_on_either_side_is_found_and_healed_from_the_other(target, far):
    each = one_of_each(target, SENT)
    sound = {copy.key: first_file(copy).read_bytes() for copy in each}
    for copy in each:
        rot(first_file(copy))
    assert len(maintd("backups", "verify", "--json", expect=1).jobs["verify"]["figures"]["bad"]) == len(SENT)
    assert {copy["kind"] for copy in listed() if copy["good"] is False} == set(SENT)
    maintd("backups", "verify", "--heal")
    assert {copy.key: first_file(copy).read_bytes() for copy in each} == sound

    for copy in each:
        rot(twin_of(copy, far))
    found = maintd("backups", "verify", "--offsite", "--json", expect=1).jobs["verify"]["figures"]
    assert len(found["offsite_bad"]) == len(SENT)
    maintd("backups", "verify", "--offsite", "--heal")
    maintd("backups", "verify", "--offsite")


def test_the_tightest_rules_leave_the_last_of_each_and_the_same_on_both_sides(target, far):
    before = copies.repository(target).local()
    tight = replace(target, backup=replace(target.backup, keep_last=1, keep_weekly=0, max_size_bytes=1))
    (target.path.parent / "memories" / "MEMORY.md").write_text("Nothing to remember\n")
    (target.path.parent / ".env").write_text("KEY=another\n")
    managed.run(tight, "backup")
    after = copies.repository(tight).copies(offsite=True)
    assert {copy.kind for copy in after} == set(KINDS)
    assert {copy.kind for copy in before if copy not in after} >= {"backup", "files", "content", "secrets"}
    assert all(copy.path and bool(copy.offsite) == (copy.kind in SENT) for copy in after)


def kinds_with_the_secret(target, plain):
    """Here, and on the remote."""
    repository, found = copies.repository(target), (set(), set())
    for copy in repository.copies(offsite=True):
        for side, one in zip(found, (copy, replace(copy, path=None) if copy.offsite else None), strict=True):
            if one and SECRET.encode() in repository.open(one, plain).plain.read_bytes():
                side.add(copy.kind)
    repository.close()
    return found


def test_forget_reaches_each_on_both_sides(target, tmp_path):
    naming_only = {"files"}
    holding = kinds_with_the_secret(target, tmp_path / "plain.db")
    assert holding == (set(KINDS) - naming_only, set(SENT) - naming_only)
    for name in (".env", "memories/MEMORY.md"):  # the application's own files are for their owner to edit
        (target.path.parent / name).write_text("gone\n")
    maintd("forget", "--text", "--yes", typed=SECRET)
    assert kinds_with_the_secret(target, tmp_path / "plain.db") == (set(), set())
    maintd("backups", "verify", "--offsite")
