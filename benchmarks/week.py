"""A routine week: seven more days expire on a store that maintd already keeps."""

import shutil

from benchmarks.bench import baseline, compare, fresh, maintd, profile, row, script
from tests.support import app, stores

_WEEK_S = 7 * 86_400


def week():
    first = script()
    path = fresh()
    maintd(path, "run-now", live=False)
    kept = shutil.copyfile(path, path.with_name("kept.db"))
    (config := path.with_name("week.toml")).write_text('[prune]\nolder_than = "53d"\n')
    with app.App(path).open_hermes():  # which may change the schema itself when it first opens a store
        before = _schema_version(path)
    ours = maintd(path, "run-now", "--config", config)
    rise, size = _schema_version(path) - before, _index_bytes(path)
    stores.assert_sound(path)

    app.sql(kept, "UPDATE sessions SET ended_at = ended_at - ?", _WEEK_S)  # the script always keeps 60 days
    before = _schema_version(kept)
    same = baseline("script", kept)
    row("A routine week, seconds by job", profile(ours))
    row("Indexes that it merged", ", ".join(ours.jobs["fts"]["figures"]["merged"]) or "none")
    compare("Its worst write, against the script's first run", ours.worst_write_s, first.worst_write_s, 100)
    compare("Its time, against the script's first run", ours.seconds, first.seconds, 5)
    row(
        "Its worst write and time, against the script's same week",
        f"{ours.worst_write_s:.3g} s and {ours.seconds:.3g} s",
        f"{same.worst_write_s:.3g} s and {same.seconds:.3g} s",
        f"{same.worst_write_s / ours.worst_write_s:.3g}x and {same.seconds / ours.seconds:.3g}x",
    )
    row("Its rise of `schema_version`", rise, _schema_version(kept) - before, "", 0, rise == 0)
    bad = ours.lost + ours.search_misses
    row("Its writes failed or missing and searches missed", bad, same.lost, "", 0, bad == 0)
    maintd(path, "run-now", "fts", live=False)
    row("Its indexes, and the same all merged", f"{size / 1e6:.1f} MB", f"{_index_bytes(path) / 1e6:.1f} MB")


def _schema_version(path):
    return app.value(path, "PRAGMA schema_version")


def _index_bytes(path):
    tables = ("messages_fts_data", "messages_fts_trigram_data")
    return sum(app.value(path, f"SELECT sum(length(block)) FROM {table}") for table in tables)
