"""The short form of the harness: one round of each fault, and proof that it notices each missing safety rule."""

import subprocess
import sys
from dataclasses import replace

import pytest

from tests.support import tools
from tests.support.stores import NEWER
from tests.torture import machine
from tests.torture.faults import FAULTS
from tests.torture.forks import PATIENCE_S, ROOT
from tests.torture.play import Play, Round
from tests.torture.power import END, SHRUNK
from tests.torture.removals import REMOVALS
from tests.torture.scene import Scene, Theatre

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")

HERMES = "0.19.0"
LATE_WRITES = Round("salvage", "app-writes", "indexing", seed=4, pause_s=PATIENCE_S)
"""This seed picks damage that the application can write past."""
ROUTINE = Round("week", "app-writes", "pruning", NEWER)
"""Not at a merge: which index is worth one depends on how much the writer has got done."""
IDLING = Round("week", "app-idles", 0, NEWER)
FIRST_POINT = Round("capture", "power-cut", END, NEWER, survivors="nothing")
ROUNDS = [
    Round("jobs", "kill-at-boundary", "publishing", HERMES, "delete"),
    Round("jobs", "kill-at-boundary", "before a commit", NEWER, "delete"),
    Round("jobs", "state-deleted", "merging messages_fts"),
    Round("mend", "state-damaged", "emptying the search index", NEWER),
    Round("salvage", "kill-at-boundary", "writing the store back", seed=4),
    Round("salvage", "kill-at-random", 0, NEWER, "delete", seed=4, delay_s=0.05),
    # This seed's damage keeps the index from opening, in the words of a refusal.
    Round("salvage", "kill-at-boundary", "copying bytes", NEWER, seed=14),
    Round("restore", "kill-at-boundary", "after the write-back"),
    Round("undo", "kill-at-boundary", "writing the store back", HERMES, "delete"),
    Round("undo", "kill-at-boundary", "after the write-back"),
    Round("mend", "write-error", "filling the search index"),
    Round("restore", "fsync-error", "writing the store back"),
    Round("restore", "read-error", "checking the copy"),
    Round("jobs", "app-restarts", "merging messages_fts", HERMES, "delete"),
    Round("jobs", "app-migrates", "pruning", NEWER, seed=2),
    Round("jobs", "app-prunes", "pruning"),
    Round("jobs", "app-vacuums", "pruning", NEWER, "delete", seed=2),
    Round("jobs", "clock-jumps-back", "publishing"),
    Round("restore", "backup-damaged"),
    Round("check", "writer-locks-unseen", 0, NEWER, "delete"),
    Round("jobs", "app-forks"),
    Round("jobs", "app-checkpoints-slowly"),
    Round("jobs", "wal-deleted"),
    Round("jobs", "file-swapped", "pruning"),
    Round("mend", "copy-put-over-the-file"),
    Round("mend", "raw-copy-raced", 0, NEWER),
    Round("salvage", "app-migrates", "indexing", NEWER, seed=4),
    Round("check", "restored-twice", 0, NEWER),
    Round("restore", "backup-of-another-database", 0, NEWER),
    Round("check", "row-flipped"),
    Round("check", "store-moved-aside", 0, NEWER),
    Round("week", "kill-at-boundary", "after a commit", HERMES, "delete"),
    Round("undelete", "kill-at-boundary", "after a commit", NEWER),
    Round("forget", "kill-at-boundary", "rewriting the points", HERMES, "delete", seed=2),
    IDLING,
    Round("forget", "power-cut", END, NEWER, survivors="nothing"),
    # With no writer, nothing else syncs the file after its VACUUM has cut the old pages off.
    Round("forget", "power-cut", END, HERMES, "delete", survivors="names"),
    Round("jobs", "power-cut", "after a commit", NEWER, survivors="data"),
    # A journal whose deletion was not synced comes back, and lacks the pages that were cut off after it.
    Round("week", "power-cut", SHRUNK, NEWER, "delete", survivors="data"),
    Round("restore", "power-cut", SHRUNK, NEWER, "delete", survivors="data"),
    Round("undelete", "power-cut", END, NEWER, "delete", survivors="nothing"),
    Round("restore", "power-cut", END, NEWER, "delete", survivors="nothing"),
]
# Each of these rounds passes as it stands, and must fail with the given words once the rule is removed.
WITHOUT = {
    "no_catching_up": (LATE_WRITES, "rule 1"),
    "no_second_look_before_deleting": (Round("jobs", "app-revives-sessions", "pruning", pause_s=PATIENCE_S), "rule 1"),
    "trusting_the_clock": (Round("jobs", "clock-jumps-ahead", "publishing"), "rule 1"),
    "waiting_for_readers": (Round("jobs", "reader-pins-wal", pause_s=PATIENCE_S), "rule 2"),
    "rebuilding_every_week": (ROUTINE, "a routine run has changed the schema"),
    "renaming_over_the_database": (LATE_WRITES, "rule 3"),
    "checkpointing_on_close": (Round("check", "app-crashes"), "rule 4"),
    "never_closing": (Round("check", "app-crashes"), "rule 4"),
    "opening_the_file_raw": (Round("jobs", "second-maintd", "publishing"), "rule 5"),
    "ignoring_holders": (Round("check", "holder-loses-locks"), "rule 6"),
    "calling_busy_damage": (Round("check", "app-keeps-the-lock", pause_s=PATIENCE_S), "rule 7"),
    "rotating_everything_away": (Round("jobs", "second-maintd", "publishing"), "rule 8"),
    "no_archive": (Round("jobs", "second-maintd", "publishing"), "rule 8"),
    "no_raw_copy": (LATE_WRITES, "rule 8"),
    "no_fsync_of_files": (FIRST_POINT, "a copy that was reported lacks"),
    "no_fsync_of_folders": (FIRST_POINT, "a copy that was reported lacks"),
    "logging_text": (Round("check", "app-crashes"), "rule 10"),
    "readable_files": (Round("check", "app-crashes"), "rule 10"),
    "no_run_lock": (Round("jobs", "second-maintd", "publishing"), "a second maintd"),
    "no_sweeping": (Round("check", "app-crashes", 0, NEWER), "objects of maintd's"),
}
ROUNDS += dict.fromkeys(round for round, _ in WITHOUT.values())
NEED_MOUNTS = [name for name, fault in FAULTS.items() if fault.needs == "mount"]


@pytest.fixture(scope="module")
def theatre(tmp_path_factory):
    with Theatre(tmp_path_factory.mktemp("torture")) as theatre:
        yield theatre


def require(need):
    if need and not machine.allows(need):
        tools.unavailable(machine.REASONS[need])


def long_form(*options):
    """These need the mount namespace that the command makes for itself."""
    require("mount")
    command = [sys.executable, "-m", "tests.torture", "--rounds=1", *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_no_fault_or_removal_is_left_out():
    assert {*(round.fault for round in ROUNDS), *NEED_MOUNTS, "nothing"} == set(FAULTS)
    assert {*WITHOUT, "no_look_at_free_space"} == set(REMOVALS)


@pytest.mark.parametrize("round", ROUNDS, ids=lambda round: f"{round.work}, {round.fault}, {round.at}")
def test_a_fault_does_no_harm(theatre, round):
    require(FAULTS[round.fault].needs)
    play = Play(theatre, round).run()
    assert play.problems == []
    assert play.acknowledged
    assert play.met or round.fault == "kill-at-random"  # a quick machine may finish first


def test_kills_do_no_harm_to_a_generated_schema(theatre):
    kills, problem = theatre.generated_schema(1)
    assert kills and not problem


def test_a_full_disk_or_a_mounted_file_does_no_harm(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = long_form("--work=jobs", *(f"--scenario={name}" for name in NEED_MOUNTS))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("removal", WITHOUT)
def test_a_missing_rule_is_caught(theatre, removal):
    round, words = WITHOUT[removal]
    require(FAULTS[round.fault].needs)
    # The application's real patience is 16 s, too long to wait out.
    patience = {"patience_s": 1} if removal == "waiting_for_readers" else {}
    problems = Play(theatre, replace(round, removal=removal, **patience)).run().problems
    assert any(words in problem for problem in problems), problems


def test_a_statement_that_is_refused_in_a_routine_run_is_caught(theatre):
    with Scene(theatre, NEWER, "wal") as scene:
        if not scene.app("has_the_flaw").result():
            pytest.skip("this SQLite refuses no statement after a change of schema")
    problems = Play(theatre, replace(IDLING, removal="rebuilding_every_week")).run().problems
    assert any("of the application's statements refused" in problem for problem in problems), problems


def test_filling_the_disk_is_caught(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = long_form("--work=jobs", "--scenario=backup-disk-nearly-full", "--remove=no_look_at_free_space")
    assert (done.returncode, "rule 9" in done.stdout) == (1, True), done.stdout + done.stderr
