"""The commands that only read the past, each with what it must answer."""

from datetime import datetime
from itertools import pairwise

from tests.walks import stored
from tests.walks.state import TABLES, counted_changes, keyed, require, with_one_marker
from tests.walks.upkeep import archived_rows


def sql(scene):
    typed, answers, is_due = scene.pick_copy()
    table, where = scene.chance.choice([scene.app.parent, "messages"]), ""
    if table == "messages" and scene.app.has_search and scene.chance.random() < 0.3:
        where = " WHERE id IN (SELECT rowid FROM messages_fts('said'))"
    outcome = scene.run("sql", "--at", typed, f"SELECT * FROM {table}{where}")
    outcome.require_unchanged()
    outcome.require_success(is_due)
    if outcome.code == 0:
        rows = outcome.answer["rows"]
        fits = any(keyed(rows) == moment.state.tables[table] for moment in answers)
        require(fits and len(rows) == len(keyed(rows)), f"{table} was not so at that time: {list(keyed(rows))}")


def diff(scene):
    first, earlier, is_due = scene.pick_copy()
    second, later, is_also_due = scene.pick_copy()
    if scene.state and scene.chance.random() < 0.5:
        second, later, is_also_due = None, scene.past.moments[-1:], True
    outcome = scene.run("diff", first, *filter(None, [second]), "--rows")
    outcome.require_unchanged()
    outcome.require_success(is_due and is_also_due)
    if outcome.code == 0:
        [said] = outcome.answer["databases"]
        pairs = ((one.state, other.state) for one in earlier for other in later)
        fits = any(_counts_fit(said["tables"], *pair) and _rows_fit(said["rows"], *pair) for pair in pairs)
        require(fits, f"that is not the difference: {said['tables']}")


def _has_same_columns(before, after, table):
    return dict(before.definitions).get(table) == dict(after.definitions).get(table)


def _counts_fit(tables, before, after):
    """Whether a row counts as changed by a new column is for maintd to say."""
    said = {table["name"]: (table["added"], table["changed"], table["removed"]) for table in tables}
    for table in TABLES:
        parts = slice(None, None, 1 if _has_same_columns(before, after, table) else 2)
        if said.get(table, (0, 0, 0))[parts] != counted_changes(before, after, table)[parts]:
            return False
    return True


def _rows_fit(rows, before, after):
    for table in (table for table in before.tables if _has_same_columns(before, after, table)):
        old, new = before.tables[table], after.tables[table]
        due = {str(key): [old.get(key), new.get(key)] for key in {**old, **new} if old.get(key) != new.get(key)}
        sides = ((row["key"], (row["before"], row["after"])) for row in rows if row["table"] == table)
        if due != {key: [side and with_one_marker(side) for side in both] for key, both in sides}:
            return False
    return True


def log(scene):
    """Each change lies between the two states that its times name, and none is missing."""
    outcome = scene.run("log")
    outcome.require_unchanged()
    kept = [moment for moment in scene.past.moments if scene.past.is_kept(moment)]
    outcome.require_success(bool(kept) and not scene.rotten)
    if outcome.code or any(by < 0 for _, by in scene.clock.jumps):
        return
    spans = []
    for change in outcome.answer["databases"][0]["changes"]:
        earlier, later = _moments_at(scene, change["before"]), _moments_at(scene, change["at"])
        fits = any(_counts_fit(change["tables"], one.state, other.state) for one in earlier for other in later)
        require(fits, f"there was no such change: {change}")
        spans.append((earlier[0].number, later[-1].number))
    for one, other in pairwise(kept):
        is_told = any(first < other.number and last > one.number for first, last in spans)
        require(one.state == other.state or is_told, f"it tells of no change before {other.typed}")


def _moments_at(scene, text):
    """Those of the step in which a time lies."""
    time_s = datetime.fromisoformat(text).timestamp()
    step_s = max(moment.wall_s for moment in scene.past.moments if moment.wall_s <= time_s)
    return [moment for moment in scene.past.moments if moment.wall_s == step_s and moment.state]


def log_of_row(scene):
    """Its versions are some of those that there were, in their order, and all that a copy has."""
    kept = [moment for moment in scene.past.moments if scene.past.is_kept(moment)]
    keys = sorted({key for moment in kept for key in moment.state.tables["messages"]})
    if not keys:
        return
    key = scene.chance.choice([keys[-1], scene.chance.choice(keys)])
    outcome = scene.run("log", f"messages:{key}")
    outcome.require_success(not scene.rotten)

    def text(row):
        return row and with_one_marker(row).get("content", with_one_marker(row).get("body"))

    def versions(moments):
        texts = [None, *(text(moment.state.tables["messages"].get(key)) for moment in moments if moment.state)]
        return [new for old, new in pairwise(texts) if new != old]

    if outcome.code == 0:
        said = [None, *(text(version["row"]) for version in outcome.answer["databases"][0]["versions"])]
        said = [new for old, new in pairwise(said) if new != old]
        require(_is_within(said, versions(scene.past.moments)), f"it never had these versions in this order: {said}")
        require(_is_within(versions(kept), said), f"versions are missing from {said}")


def _is_within(some, all_):
    rest = iter(all_)
    return all(item in rest for item in some)


def find(scene):
    rows = [row for moment in scene.past.moments if moment.state for row in moment.state.listed]
    sought = scene.chance.choice(rows)
    name, _, word = sought.text.split()[:3]
    outcome = scene.run("find", word)
    outcome.require_unchanged()
    outcome.require_success(scene.is_calm and not scene.rotten)
    if outcome.code == 0:
        matches = outcome.answer["databases"][0]["matches"]
        is_live = bool(scene.state and scene.state.has_text(word))
        is_kept = any(scene.past.is_kept(moment) and moment.state.has_text(word) for moment in scene.past.moments)
        is_archived = any(word in row.text for versions in archived_rows(scene).values() for row in versions)
        require(matches or not (is_live or is_kept or is_archived), "it finds nothing")
        is_live |= sought.table == "sessions" and bool(scene.state) and name in scene.state.rows  # only renamed
        require(not matches or is_live != all(match["lost"] for match in matches), f"it is wrong on loss: {matches}")
        require(len(matches) <= 1 or scene.app.is_agent or scene.reset, f"one row has that word: {matches}")


def export(scene):
    """`archive export` prints a pruned chat with every message that went with it."""
    chats = [name for name in scene.pruned if name not in scene.app.parents]
    archived = archived_rows(scene) if chats else {}
    if not (chats := [name for name in chats if name in archived]):
        return
    chat = scene.chance.choice(chats)
    key = archived[chat][-1].key
    outcome = scene.run("archive", "export", key if scene.app.is_agent else f"chats:{key}")
    outcome.require_success()
    if sum(versions[-1].place == archived[chat][-1].place for versions in archived.values()) == 1:
        went = [
            name
            for name, at in scene.pruned.items()
            if scene.app.parents.get(name) == chat and at is scene.pruned[chat]
        ]
        missing = [name for name in [chat, *went] if name not in str(outcome.answer)]
        require(not missing, f"it leaves out {missing}")


def look_around(scene):
    """The commands of which the oracle asks only that they change no row, and hide no alarm."""
    words = scene.chance.choice(
        ["doctor", "size", "history", "config check", "config show", "repair", "import-transcripts --dry-run"]
    )
    outcome = scene.run(*words.split())
    outcome.require_unchanged()
    outcome.require_success(scene.is_calm and words.split()[0] not in ("doctor", "import-transcripts"))
    require(outcome.code or not (words == "doctor" and scene.alarm_stands), "it is content, though history is missing")
    scene.rows_last_seen = min(scene.rows_last_seen, len(scene.state.listed) - 1 if scene.state else 0)


def dry_run(scene):
    if moment := scene.pick_moment():
        commands = [
            "run-now",
            "undo",
            "accept",
            "snapshot dry",
            "restore --at {}",
            "undelete --since {}",
            "revert --since {}",
        ]
        copies = stored.backups(scene.data), stored.archives(scene.data)
        outcome = scene.run(*scene.chance.choice(commands).format(moment.typed).split(), "--dry-run")
        outcome.require_unchanged()
        require(copies == (stored.backups(scene.data), stored.archives(scene.data)), "it changed the copies")


def search_archives(scene):
    if archived := archived_rows(scene):
        name = scene.chance.choice(list(archived))
        outcome = scene.run("archive", "search", name)
        outcome.require_success()
        hits = outcome.answer["hits"]
        require(hits and all(name in hit["excerpt"] for hit in hits), f"these are not the rows with that word: {hits}")
