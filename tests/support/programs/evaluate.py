"""A stand-in for the application: reads pickled (kind, code) pairs, runs them, and answers each.

`db` is a standard sqlite3 connection to the file named on the command line, opened on first use.
"""

import pickle
import sqlite3
import sys
import traceback


def main() -> None:
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    names = {"path": sys.argv[1], "sqlite3": sqlite3}
    while requests.peek(1):
        kind, code, args = pickle.load(requests)
        try:
            if kind != "python" and "db" not in names:
                names["db"] = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=20)
                names["db"].text_factory = lambda data: data.decode(errors="surrogateescape")
            if kind == "sql":
                answer = names["db"].execute(code, args).fetchall()
            elif kind == "script":
                answer = names["db"].executescript(code).fetchall()
            else:
                exec(code, names)
                answer = names.pop("result", None)
            pickle.dump((True, answer), answers)
        except Exception:  # noqa: BLE001  (the test is told)
            pickle.dump((False, traceback.format_exc()), answers)
        answers.flush()
    if "db" in names:
        names["db"].close()


if __name__ == "__main__":
    main()
