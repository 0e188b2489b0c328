"""How `find` matches and ranks, what it offers, and what a large value costs it."""

import shlex
import subprocess
import sys

import pytest

from tests.support.cli import MAINTD

LARGE_BYTES = 30_000_000
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def matches(notes, *words):
    return notes.run("find", *words, "--json").json["databases"][0]["matches"]


@pytest.mark.parametrize("job", ["capture", "backup"])
def test_words_stand_in_any_order_and_the_best_match_is_first(notes, job):
    texts = [
        f"code {'word ' * 200} service",
        "the code for its service",
        "The Service Code is 4471",
        "code",
        "锅炉的代码",
    ]
    notes.keep("".join(f"UPDATE notes SET body = '{text}' WHERE id = {n};" for n, text in enumerate(texts, 1)), job)
    notes.keep("UPDATE notes SET body = ''", job)
    expected = {"service code": ["3", "2", "1"], '"service code"': ["3"], "代码 锅炉": ["5"], "service boiler": []}
    assert {words: [match["row"] for match in matches(notes, words)] for words in expected} == expected


def test_each_command_offered_for_overwritten_text_does_what_it_says(notes):
    notes.keep("UPDATE notes SET body = 'a kestrel' WHERE id = 2")
    notes.keep("UPDATE notes SET body = 'oops' WHERE id IN (2, 3)")
    revert, show = (shlex.split(command)[1:-2] for command in matches(notes, "kestrel")[0]["commands"])
    assert "a kestrel" in notes.run(*show).out
    notes.run(*revert, "--yes")
    assert notes.rows(notes.keep(), "SELECT body FROM notes WHERE id IN (2, 3)") == [("a kestrel",), ("oops",)]


@pytest.mark.parametrize("kind", ["BLOB", "TEXT"])
def test_a_large_value_takes_three_times_its_size_in_memory_at_most(notes, kind):
    def find():
        command = [sys.executable, "-c", PEAK, *MAINTD, "find", "kestrel", "--db", notes.path]
        *lines, peak_bytes = subprocess.check_output(command, text=True).splitlines()
        return "\n".join(lines), int(peak_bytes)

    notes.keep("CREATE TABLE files (data)")
    _, usual_bytes = find()
    notes.keep(f"INSERT INTO files SELECT CAST(printf('%.*c é kestrel', {LARGE_BYTES}, 'x') AS {kind})")
    notes.keep(job="backup")
    said, peak_bytes = find()
    assert "é kestrel" in said and "the database, the points, 1 backup" in said
    assert peak_bytes - usual_bytes < 3 * LARGE_BYTES
