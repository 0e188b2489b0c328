"""Every point of a rewritten chain, after edits of all kinds, on each of Hermes's layouts."""

import random

import pytest

from maintd.jobs.capture import Recorder
from maintd.points import append
from tests.forget.kit import SECRET, everything, forget, traces
from tests.support import copies, stores
from tests.support.app import App
from tests.support.managed import add_message, add_session, session_ids


@pytest.mark.parametrize("seed", range(len(stores.LAYOUTS)))
def test_each_point_lacks_only_the_conversation(make_store, make_target, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(append, "_FRAME_BYTES", 2_000)
    monkeypatch.setattr(append, "_SEGMENT_BYTES", 3_000)
    target = make_target(make_store(stores.LAYOUTS[seed % len(stores.LAYOUTS)], sessions=0, messages=0))
    rng, recorder = random.Random(seed), Recorder(copies.repository(target))
    with App(target.path) as app:
        app.sql("PRAGMA secure_delete=OFF")
        if seed % 2:
            app.sql("PRAGMA journal_mode=DELETE")
        for step in range(6):
            for id in rng.choices(["leak", "a", "b"], k=20):
                text = f"{SECRET if id == 'leak' else id} {rng.randbytes(rng.choice([5, 900])).hex()}"
                if id not in session_ids(app):
                    add_session(app, id, 1, texts=[text], title=text[:15])
                elif rng.random() < 0.05:  # its rowid may go to another
                    app.script(
                        f"DELETE FROM messages WHERE session_id = '{id}'; DELETE FROM sessions WHERE id = '{id}'"
                    )
                else:
                    add_message(app, id, text)
            app.sql("UPDATE messages SET content = content || '.' WHERE id % 5 = ?", step % 5)
            app.sql("DELETE FROM messages WHERE id % 11 = ?", step)
            recorder.capture()
        before = everything(target)
        assert len(copies.point_log(target).chains()[0].segments()) > 2
    forget(target)
    assert traces(tmp_path) == []
    assert everything(target) == before
    stores.assert_sound(target.path)
