"""What the first release stored must open in every later one. Never regenerate these files: add a folder.

The history database beside them is opened in tests/report/test_history.py.
"""

import shutil
from pathlib import Path

import pytest

from maintd import state
from maintd.config import load
from maintd.config.settings import ExpireRule
from maintd.errors import UsageError
from maintd.repository.container import Manifest
from tests.support import app, stores
from tests.support.cli import maintd
from tests.support.managed import DAY

STORED = Path(__file__).with_name("1")


def test_the_backup_and_the_archive(home):
    store = home / ".hermes" / "state.db"
    maintd("restore", STORED / "backup.db.zst")
    whole = stores.contents(store)
    assert app.sql(store, "SELECT rowid FROM messages_fts('lighthouse OR harbour')") == [(1,), (3,)]
    stores.assert_sound(store)

    app.script(store, "DELETE FROM messages WHERE session_id = 'pruned'; DELETE FROM sessions WHERE id = 'pruned'")
    archives = store.parent / "backups" / "maintd" / "archives"
    archives.mkdir(parents=True)
    shutil.copy(STORED / "archive.db.zst", archives / "hermes-20261225T130000Z-1.db.zst")
    maintd("restore", "--session", "pruned")
    assert stores.contents(store)["messages"] == whole["messages"]
    assert (store.parent / "sessions" / "pruned.json").read_text() == '{"note": "a transcript"}\n'
    stores.assert_sound(store)


def test_the_record(make_target):
    target = make_target(Path("/srv/hermes/state.db"))
    target.state_dir.mkdir(parents=True)
    file = Path(shutil.copy(STORED / "record.json", target.state_dir))
    record = state.load(target)
    assert (record.marks.sequences, record.cuts_at_nul, record.diagnosis.health) == ({"messages": 3}, True, "healthy")
    assert "messages_fts" in [definition.name for definition in record.schema]

    file.write_text('{"format": 2, "schema": "of another kind"}')
    with pytest.raises(UsageError, match="newer maintd"):
        state.load(target)


def test_the_configuration():
    hermes, chats = load(STORED / "config.toml").targets
    assert (hermes.service, hermes.schedule.probe_s, hermes.repair.auto) == ("hermes-gateway", 30, "all")
    assert (hermes.backup.keep_last, chats.backup.keep_last, chats.backup.max_size_bytes) == (4, 2, 5_000_000_000)
    assert (hermes.prune.sources, hermes.vacuum.max_stall_s) == ({"cron": 14 * DAY}, 2)
    assert chats.expire == (ExpireRule("session", "time_updated", "ms", 90 * DAY, "pinned = 1"),)


def test_the_manual_lists_the_manifests_fields():
    page = (Path(__file__).parents[2] / "docs/internals/formats.md").read_text().partition("## Points")[0]
    assert [line.split("`")[1] for line in page.splitlines() if line.startswith("| `")] == list(
        Manifest.__struct_fields__
    )
