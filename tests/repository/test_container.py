import msgspec
import pytest

from maintd.config.settings import BackupSettings
from maintd.control import Control
from maintd.errors import BadCopyError, UsageError
from maintd.repository import container
from tests.support import copies, managed


@pytest.fixture
def backup(store, make_target):
    managed.run(make_target(store), "backup")
    return copies.newest(make_target(store)).path


def rewrite_manifest(path, **changes):
    manifest = container.read_manifest(path)
    data = path.read_bytes()[: -len(container.manifest_frame(manifest))]
    path.write_bytes(data + container.manifest_frame(msgspec.structs.replace(manifest, **changes)))


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.97, 0.9999])
def test_a_flipped_bit_or_a_cut_anywhere_is_found(backup, share):
    data = bytearray(backup.read_bytes())
    at = int(len(data) * share)
    data[at] ^= 4
    for damaged in (data, backup.read_bytes()[:at]):
        backup.write_bytes(damaged)
        with pytest.raises(BadCopyError):
            container.unpack(backup, None, Control())


def test_it_never_expands_past_its_manifest(backup, tmp_path):
    rewrite_manifest(backup, plain_bytes=1000)
    with pytest.raises(BadCopyError, match="expands past"):
        container.unpack(backup, tmp_path / "out.db", Control())
    assert (tmp_path / "out.db").stat().st_size <= 1000


def test_a_huge_manifest_is_refused_unread(backup):
    with backup.open("ab") as file:
        file.truncate(2**31)
        file.write(container.TRAILER.pack(bytes(32), 2**30, container.SIGNATURE))
    with pytest.raises(BadCopyError, match="far larger"):
        container.read_manifest(backup)


def test_a_newer_format_is_refused_and_never_rotated(backup, store, make_target):
    rewrite_manifest(backup, format=2)
    with pytest.raises(UsageError, match="newer maintd"):
        container.read_manifest(backup)
    for _ in range(2):
        managed.run(make_target(store, backup=BackupSettings(keep_last=1, keep_weekly=0)), "backup")
    assert backup.exists()
