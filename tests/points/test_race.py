"""The short form of the randomized test, and proof that it can fail."""

import pytest

from maintd.points import changes, trail, walindex
from tests.points import race


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_every_point_is_a_committed_state(tmp_path, seed):
    assert race.run(tmp_path, seed, steps=70)["points"] > 3


def ignore_the_wal(monkeypatch):
    monkeypatch.setattr(walindex, "backfilled", lambda database: 2**32)


def ignore_overflow_pages(monkeypatch):
    read = changes.Walk._read

    def forgetful(walk, number, parent):
        data = read(walk, number, parent)
        if data[0] == 0:
            walk._memory.hashes[number] = 0
        return data

    monkeypatch.setattr(changes.Walk, "_read", forgetful)


def ignore_resets(monkeypatch):
    between = trail._pages_between
    monkeypatch.setattr(trail, "_pages_between", lambda *given: between(*given) or set())


@pytest.mark.parametrize("trap", [ignore_the_wal, ignore_overflow_pages, ignore_resets])
def test_it_fails_when_a_trap_is_put_back(tmp_path, monkeypatch, trap):
    trap(monkeypatch)
    with pytest.raises(race.WrongPointError):
        for seed in range(0, 70, 7):  # these are in WAL mode
            (tmp_path / str(seed)).mkdir()
            race.run(tmp_path / str(seed), seed, steps=70)
