"""Which databases are managed, under which names and with which settings."""

import shutil
from pathlib import Path

import pytest

from maintd.base.units import DAY
from maintd.config import load
from maintd.errors import UsageError


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def names(config):
    return [target.name for target in config.targets]


def test_the_home_and_its_profiles_are_found(home, configure, monkeypatch):
    assert load().targets == []
    for folder in (".", "profiles/work", "profiles/.deleted", "profiles/Not A Profile"):
        touch(home / ".hermes" / folder / "state.db")
    (home / ".hermes/profiles/unused").mkdir()
    assert names(load()) == ["hermes", "hermes-work"]
    monkeypatch.setenv("HERMES_HOME", str(home / ".hermes/profiles/work"))
    assert names(load()) == ["hermes-work"]
    monkeypatch.delenv("HERMES_HOME")
    assert names(load()) == ["hermes", "hermes-work"]
    configure("discover = false")
    assert load().targets == []


def test_a_lost_store_stays_managed_but_a_removed_profile_does_not(home):
    store, profile = touch(home / ".hermes/state.db"), touch(home / ".hermes/profiles/work/state.db")
    config = load()
    for target in config.targets:
        touch(target.state_dir / "record.json")
    store.unlink()
    shutil.rmtree(profile.parent)
    assert [target.path for target in config.find_targets()] == [store]


def test_an_entry_overrides_key_by_key(home, configure):
    touch(home / ".hermes/state.db")
    configure("""
        [prune]
        older_than = "90d"
        sources = { cron = "1d", cli = "never" }
        [[database]]
        path = "~/other.db"
        [database.prune]
        archive = false
        sources = { cron = "2d" }
    """)
    hermes, other = load().targets
    assert (hermes.prune.archive, hermes.prune.sources) == (True, {"cron": DAY, "cli": None})
    assert (other.prune.archive, other.prune.sources) == (False, {"cron": 2 * DAY, "cli": None})
    assert other.prune.older_than_s == 90 * DAY
    assert not other.path.exists()


def test_two_entries_for_one_file_are_one_database(home, configure):
    store = touch(home / ".hermes/state.db")
    (home / "soft.db").symlink_to(store)
    (home / "hard.db").hardlink_to(store)
    entries = "database = [{path = '~/soft.db', backup.keep_last = 2}, {path = '~/hard.db', %s}]"
    configure(entries % "service = 'gateway'")
    (target,) = load().targets
    assert (target.path, target.name, target.service, target.backup.keep_last) == (store, "hermes", "gateway", 2)
    configure(entries % "backup.keep_last = 3")
    with pytest.raises(UsageError, match=r"database\[2\].backup.keep_last contradicts"):
        load()


def test_db_selects_files_but_keeps_their_settings(home, configure, monkeypatch):
    touch(home / ".hermes/state.db")
    configure("backup.keep_weekly = 1\ndatabase = [{path = '~/a.db', name = 'first', backup.keep_last = 2}]")
    monkeypatch.chdir(home)
    config = load(None, [home / "a.db", home.joinpath("b c%.db").relative_to(home), home / "x/../a.db"])
    found = [(target.name, target.backup.keep_last, target.backup.keep_weekly) for target in config.targets]
    assert found == [("first", 2, 1), ("b-c", 8, 1)]
    assert config.targets[1].path == home / "b c%.db"


def test_names_are_unique_and_do_not_depend_on_the_selection(home, configure):
    configure("database = [{path = '~/a/chats.db'}, {path = '~/b/Chats.db'}, {path = '~/hermes.db'}]")
    config = load()
    assert len({name.lower() for name in ["hermes", *names(config)]}) == 4
    for target in config.targets:
        assert load(None, [target.path]).targets == [target] == [config.target_for(target.path)]
    assert config.target_for(home / ".hermes/state.db").name == "hermes"


def test_a_file_whose_name_says_nothing_is_called_after_its_folder_unless_it_has_old_copies(home, configure):
    configure("database = [{path = '~/shop/data/db.sqlite3'}, {path = '~/blog/db.sqlite3'}]")
    assert names(load()) == ["shop", "blog"]
    touch(load().targets[1].state_dir / "record.json")
    (home / "blog/backups/maintd").mkdir(parents=True)
    assert names(load()) == ["shop", "db"]


def test_a_store_that_is_not_to_be_managed_is_reached_only_by_name(home, configure):
    store = touch(home / ".hermes/state.db")
    configure("[[database]]\npath = '~/.hermes/state.db'\nmanaged = false")
    assert load().targets == [] and [target.path for target in load(None, [Path("hermes")]).targets] == [store]


def test_a_database_is_chosen_by_its_name_unless_a_file_has_it(home, tmp_path, monkeypatch):
    office = home / ".hermes" / "profiles" / "office" / "state.db"
    office.parent.mkdir(parents=True)
    office.touch()
    monkeypatch.chdir(tmp_path)
    assert [target.path for target in load(None, [Path("Hermes-Office")]).targets] == [office]
    (tmp_path / "hermes-office").touch()
    assert [target.path for target in load(None, [Path("hermes-office")]).targets] == [tmp_path / "hermes-office"]


def test_a_profile_has_its_name_before_its_folder_exists(home):
    (target,) = load(None, [home / ".hermes" / "profiles" / "office" / "state.db"]).targets
    assert (target.name, target.ad_hoc) == ("hermes-office", False)


def test_an_age_at_the_end_of_the_file_is_not_taken_for_another_applications(home, configure):
    text = "[[database]]\npath = '~/wiki.db'\n\nprune.older_than = 'never'\n"
    configure(text)
    assert load().targets[0].prune.older_than_s is None
    touch(home / ".hermes/state.db")
    with pytest.raises(UsageError, match="does not apply to Hermes"):
        load()
    configure("prune.older_than = '90d'\n" + text)
    assert [target.prune.older_than_s for target in load().targets] == [90 * DAY, None]
