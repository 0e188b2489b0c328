"""Reading the past, against restoring the same moment to a file."""

import json
import os
import subprocess
import time
from array import array
from datetime import timedelta

from benchmarks import bench
from benchmarks.bench import Trial, compare, fresh, maintd, row
from maintd.config import load
from maintd.control import Control
from maintd.points import frames
from maintd.points.chain import replay
from maintd.points.frames import ROWID, Body, Edit
from tests.support import app, copies
from tests.support.cli import MAINTD

POINTS_IN_A_DAY = round(86_400 / 5 * min(bench.SIZE, 1))
POINTS_SOON_AFTER = round(1_000 * min(bench.SIZE, 1))
MEMORY_BYTES = 300e6
SEARCHES = ("exception handler", "default value", "iterator", "keyword argument", "module namespace")
ONE_TURN = """
    INSERT INTO messages (session_id, role, content, timestamp)
        SELECT '{session}', role, content, timestamp FROM messages WHERE length(content) BETWEEN 500 AND 900 LIMIT 1;
    UPDATE sessions SET message_count = message_count + 1 WHERE id = '{session}';
"""


def past():
    path = fresh()
    maintd(path, "run-now", "backup", live=False)
    session, moments = busy_day(path)
    message = bench.MESSAGES // 2
    peaks = {}

    def timed(name, *args):
        trial = command(path, *args)
        peaks[name] = max(peaks.get(name, 0), trial.peak_bytes)
        return trial.seconds

    for points, at in moments.items():
        out = path.with_name("restored.db")
        restore_s = maintd(path, "restore", "--at", at, "--to", out, live=False).seconds
        out.unlink()
        os.sync()
        sql = ("sql", "sql", "--at", at)
        after = f"after {points:,} points"
        first_s = timed(*sql, f"SELECT * FROM messages WHERE id = {message}")
        compare(f"First `sql` lookup, {after}", first_s, restore_s, 5)
        later_s = timed(*sql, f"SELECT * FROM messages WHERE id = {message + 1}")
        compare(f"A later lookup, {after}", later_s, restore_s, 15)
        indexed_s = timed(*sql, f"SELECT id, role FROM messages WHERE session_id = '{session}'")
        compare(f"The same through an index of `messages`, {after}", indexed_s, restore_s, 15)
        scan_s = timed(*sql, "SELECT count(*) FROM messages WHERE content LIKE '%walrus%'")
        row(f"`LIKE` over all messages, {after}", f"{scan_s:.3g} s", f"{restore_s:.3g} s", f"{restore_s / scan_s:.3g}x")
    compare(f"One row's history, {after}", timed("log", "log", f"messages:{message}"), restore_s, 15)
    log_s = timed("log", "log")
    row(f"`log` over {points:,} points", f"{log_s:.3g} s", "", "", "3 s", log_s < 3)
    compare("`find`", timed("find", "find", SEARCHES[0]), restore_s, 6)

    path = fresh()
    maintd(path, "run-now", "prune", live=False)
    ready_s, searches_s, peaks["mcp"] = mcp(path)
    row("`mcp` is ready", f"{ready_s:.3g} s", "", "", "1 s", ready_s < 1)
    row("A search at that very moment, which waits until the archives are read", f"{searches_s[0]:.3g} s")
    search_s = max(searches_s[1:])
    row("The slowest search after that", f"{search_s:.3g} s", "", "", "0.2 s", search_s < 0.2)
    for name, peak_bytes in peaks.items():
        row(f"Memory of `{name}`", f"{peak_bytes / 1e6:.0f} MB", "", "", "300 MB", peak_bytes < MEMORY_BYTES)


def busy_day(path):
    """Store a point for every five seconds of a day, in each of which a session gets a message.

    Two are captured. The rest repeat their rows, with new ids for the messages. Returns the session, and the times
    of an early point and the last, by their numbers.
    """
    session = app.value(path, "SELECT session_id FROM messages ORDER BY id DESC LIMIT 1")
    for _ in range(3):
        app.script(path, ONE_TURN.format(session=session))
        maintd(path, "run-now", "capture", live=False)
    log = copies.point_log(load(None, [path]).targets[0])
    log.seal(Control())
    point = log.find()
    *_, (_, _, earlier), (_, _, last) = point.chain.frames()
    put = [{edit.tree: edit.entries[-1] for edit in frame.body().edits if edit.entries} for frame in (earlier, last)]
    facts, rowids = replay(point, lambda entries: b"".join(entry[: ROWID.size] for entry in entries), Control())
    place = array("Q", rowids["sessions"]).index(*array("Q", put[1]["sessions"][: ROWID.size]))
    (newest,), count = ROWID.unpack_from(put[1]["messages"]), facts.entries["messages"]
    checksum, moments = last.checksum, {}
    with point.chain.segment(point.number + 1).open("wb") as file:
        file.write(frames.heading(checksum))
        for number in range(1, POINTS_IN_A_DAY + 1):
            message = ROWID.pack(newest + number) + put[1]["messages"][ROWID.size :]
            edits = [
                Edit("sessions", [(place, 1, 1)], [put[(number + 1) % 2]["sessions"]]),
                Edit("messages", [(count + number - 1, 0, 1)], [message]),
            ]
            at = point.time + timedelta(microseconds=number)
            data, checksum = frames.pack(Body(edits, {"entries.messages": count + number}), at, checksum)
            file.write(data)
            if number in (POINTS_SOON_AFTER, POINTS_IN_A_DAY):
                moments[number] = at.isoformat()
    return session, moments


def command(path, *args):
    """The whole of it is timed, interpreter start included."""
    began = time.perf_counter()
    process = subprocess.Popen([*MAINTD, *args, "--db", path], stdout=subprocess.PIPE)
    output = process.stdout.read()
    peak_bytes = wait(process, output)
    return Trial(time.perf_counter() - began, peak_bytes=peak_bytes)


def wait(process, output=""):
    """Returns its peak memory."""
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    return usage.ru_maxrss * 1024


def mcp(path):
    """The time until it answers, that of each search, and its peak memory."""
    began = time.perf_counter()
    server = subprocess.Popen([*MAINTD, "mcp", "--db", path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

    def call(number, method, **params):
        send(id=number, method=method, params=params)
        result = json.loads(server.stdout.readline())["result"]
        assert not result.get("isError"), result

    client = {"name": "benchmark", "version": "1"}
    call(0, "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
    send(method="notifications/initialized")
    call("tools", "tools/list")
    ready_s = time.perf_counter() - began
    searches_s = []
    for number, query in enumerate(SEARCHES, 1):
        began = time.perf_counter()
        call(number, "tools/call", name="search_history", arguments={"query": query})
        searches_s.append(time.perf_counter() - began)
    server.stdin.close()
    return ready_s, searches_s, wait(server)
