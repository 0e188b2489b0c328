"""Which errors count as damage."""

import apsw
import pytest

from maintd.sqlite.faults import catching_damage


@pytest.mark.parametrize(
    "error",
    [
        *(kind("x") for kind in (apsw.BusyError, apsw.FullError, apsw.ReadOnlyError, apsw.CantOpenError, apsw.IOError)),
        *(kind("x") for kind in (apsw.NoMemError, apsw.MisuseError, apsw.TooBigError, apsw.ThreadingViolationError)),
        *(apsw.SQLError(f"no such {what}: x") for what in ("collation sequence", "tokenizer", "function", "module")),
        KeyError("x"),
    ],
    ids=repr,
)
def test_what_is_not_listed_is_not_damage(error):
    with pytest.raises(type(error)), catching_damage():
        raise error


def test_a_ruined_file_is_damage(tmp_path):
    (tmp_path / "a.db").write_bytes(b"x" * 4096)
    with catching_damage() as damage:
        apsw.Connection(str(tmp_path / "a.db")).execute("SELECT * FROM sqlite_master")
    assert damage and str(damage) == "file is not a database"
