"""Choosing the rows that some copy since a moment has and the live database lacks. It only reads."""

from collections import defaultdict
from dataclasses import dataclass

from maintd.base import units
from maintd.past import edited, lost_sessions, pruned
from maintd.past.scope import Request, Scope
from maintd.past.states import States
from maintd.past.stories import Story, Version
from maintd.past.witnesses import Witnesses
from maintd.rows import entries, links, purpose
from maintd.rows.closure import EVERY_ROW
from maintd.rows.retention import EditContext
from maintd.rows.wanted import BORN, ID, KEY, ROWID, SAME, SEEN, Action, Change, Reason, Ref, Wanted
from maintd.sqlite.connection import quote, rows, value
from maintd.sqlite.relations import Reference
from maintd.visit import Visit

_ROUNDS_OF_A_QUEUE = 3


@dataclass(slots=True)
class _Gone:
    story: Story
    first: Version
    last: Version
    pruned_s: float | None = None
    """When it was archived, if maintd is who deleted it."""


def collect(visit: Visit, context: EditContext, states: States, request: Request) -> Wanted:
    """The caller closes its connection."""
    scope = Scope(visit, context, states, request)
    try:
        with scope.gathered():
            _Search(scope).run()
    except BaseException:
        scope.wanted.connection.close(force=True)
        raise
    return scope.wanted


class _Search:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._wanted = scope.wanted
        self._work = scope.wanted.connection
        self._states = scope.states
        self._gone: dict[Ref, _Gone] = {}
        self._changes: dict[Ref, Change] = {}

    def run(self) -> None:
        scope, wanted = self._scope, self._wanted
        names = list(scope.chosen)
        if set(names).intersection(scope.family):
            names = [*scope.family, *(name for name in names if name not in scope.family)]
        names = [name for name in names if self._can_follow(name)]
        for name in names:
            self._find_gone(name)
        self._leave_pruned()
        for ref, gone in self._gone.items():
            self._admit(ref, gone)
        lost = [ref for ref in self._changes if ref[0] in scope.family]
        if lost:
            lost_sessions.gather(scope, [self._changes.pop(ref) for ref in lost])
        if scope.request.edits:
            for name in (name for name in names if name in scope.chosen):
                self._changes |= {change.ref: change for change in edited.taken_back(scope, name)}
        self._attach_entries()
        rings = self._ask_witnesses()
        self._link()
        if not scope.request.edits:
            self._changes |= {change.ref: change for change in edited.relinked(scope, self._changes)}
        for ring in rings:
            self._tie([change for change in ring if change.ref in self._changes])
        # The last to go return first, so that each count in a row meets only the rows that it does not include.
        order = sorted(self._changes.values(), key=lambda change: (change.action is not Action.ADD, -change.seen_s))
        wanted.groups = links.in_order(order)
        wanted.problems += [f"Some copies could not be read: {damage}" for damage in self._states.unreadable]
        self._tell_of_gone_tables()
        if not (scope.request.edits or scope.request.into_the_past):
            self._tell_of_doubts([name for name in names if name not in scope.family and self._is_asked_for(name)])

    def _ask_witnesses(self) -> list[list[Change]]:
        witnesses = Witnesses(self._scope, self._changes)
        witnesses.ask()
        for ref, reason in witnesses.unproved.items():
            self._leave_out(ref, reason)
        return witnesses.rings

    def _tie(self, ring: list[Change]) -> None:
        for change, other in zip(ring, [*ring[1:], *ring[:1]], strict=True):
            change.parents += (other.ref,) if other is not change else ()

    def _can_follow(self, name: str) -> bool:
        table, changed = self._wanted.tables[name], self._scope.changed
        reason = None
        if name in changed.rekeyed:
            reason = "its key has changed"
        elif changed.was_renumbered(table):
            reason = "it has no primary key, and a VACUUM has renumbered its rows"
        if reason and self._is_asked_for(name):
            self._wanted.problems.append(f"Left out {table.title}: {reason}.")
        return reason is None

    def _is_asked_for(self, name: str) -> bool:
        return self._scope.is_named(name) or not purpose.is_passing(self._wanted.tables[name].title)

    def _tell_of_gone_tables(self) -> None:
        scope = self._scope
        gone = sorted(
            name for name in scope.changed.gone if not (purpose.is_passing(name) or purpose.lists_migrations(name))
        )
        if gone and not scope.request.tables:
            told = self._wanted.notes if scope.family or scope.request.into_the_past else self._wanted.problems
            told.append(f"Tables that are gone are not made again: {', '.join(gone)}.")

    def _tell_of_doubts(self, names: list[str]) -> None:
        """No copy can show whether the newest row was edited, or deleted and its key given to a row much like it."""
        for name in names:
            stories = self._scope.stories(name).by_key.values()
            if count := sum(any(v.may_be_another_row and not v.is_another_row for v in s.versions) for s in stories):
                self._wanted.notes.append(
                    f"Taken for edited, not for deleted and replaced: {units.count(count, 'row')} of "
                    f"{self._wanted.tables[name].title}. `maintd log` shows each edit."
                )

    def _find_gone(self, name: str) -> None:
        scope, found = self._scope, {}
        matching = scope.matching(name)
        for story in scope.stories(name).by_key.values():
            for life in story.lives():
                is_matched = matching is None or any(version.id in matching for version in life)
                if life[-1].seen < scope.until and is_matched and not self._is_back(name, story, life[-1]):
                    found[name, life[-1].id] = _Gone(story, life[0], life[-1])
        if found and not scope.is_named(name) and self._is_a_queue(name, list(found.values())):
            title = self._wanted.tables[name].title
            self._wanted.notes.append(f"Left {title} alone, as its rows are meant to pass: --table {title} refills it.")
        else:
            self._gone |= found

    def _is_back(self, name: str, story: Story, version: Version) -> bool:
        last = story.versions[-1]
        return version is not last and not self._scope.stories(name).differing(version, last)

    def _is_a_queue(self, name: str, gone: list[_Gone]) -> bool:
        """By its name, or because it belongs to nothing, and has been filled and emptied again and again."""
        if not self._is_asked_for(name):
            return True
        if name in self._scope.family or any(name in (key.child, key.parent) for key in self._scope.keys):
            return False
        ends = sorted({one.last.seen for one in gone})
        later_starts = {one.first.born for one in gone if one.first.born > ends[0]}
        if len(ends) < _ROUNDS_OF_A_QUEUE or len(later_starts) < _ROUNDS_OF_A_QUEUE - 1:
            return False
        lasting = f"SELECT 1 FROM main.{self._wanted.tables[name].in_file} WHERE {SAME} AND {BORN} <= ? LIMIT 1"
        return not value(self._work, lasting, ends[-2])

    def _leave_pruned(self) -> None:
        """The row that had an archived key when the archive was made, unless it has been brought back since."""
        scope, by_version = self._scope, self._gone
        tables = [self._wanted.tables[name] for name in {name for name, _ in self._gone}]
        for name, keys, moment in (
            pruned.keys_since(scope, tables) if tables and not scope.request.into_the_past else ()
        ):
            stories, state = scope.stories(name).by_key, max(self._states.at(moment), 0)
            for story in filter(None, map(stories.get, keys)):
                if (version := story.at(state)) and (gone := by_version.get((name, version.id))):
                    if self._states.restarted_between(state, gone.last.seen):  # a restore has brought it back
                        continue
                    gone.pruned_s = max(gone.pruned_s or 0, moment.timestamp())
        restored = scope.context.record.restored_sessions
        archived = [(ref, gone) for ref, gone in by_version.items() if gone.pruned_s]
        for ref, gone in archived if restored else ():
            came_back = max(restored.get(name, 0) for name in self._names_of(ref)) > (gone.pruned_s or 0)
            if came_back or any(parent and parent.pruned_s is None for parent in self._gone_with(ref, gone)):
                gone.pruned_s = None

    def _names_of(self, ref: Ref) -> list[str]:
        """Under which the record may know that it was brought back."""
        session = lost_sessions.session_of(self._scope, ref)
        return [self._wanted.name(ref), f"{ref[0]}:{EVERY_ROW}", *filter(None, [session])]

    def _gone_with(self, ref: Ref, gone: _Gone) -> list[_Gone | None]:
        """Its parents that went at the same moment."""
        keys = (key for key in self._scope.keys if key.child == ref[0])
        parents = ((key.parent, self._parent(key, ref[1], gone.last.seen)[1]) for key in keys)
        versions = ((name, story.at(gone.last.seen)) for name, story in parents if story)
        return [self._gone.get((name, one.id)) for name, one in versions if one and one.seen == gone.last.seen]

    def _admit(self, ref: Ref, gone: _Gone) -> None:
        scope, (name, id) = self._scope, ref
        doubt = scope.changed.mapping(name, id).doubt
        self._wanted.deleted[ref] = range(gone.first.born, gone.last.seen + 1)
        if gone.pruned_s:
            self._wanted.pruned[self._wanted.tables[name].title] += 1
        elif gone.last is not gone.story.versions[-1]:
            self._wanted.leave_out(ref, Reason.REUSED)
        elif doubt and not (scope.request.into_the_past or name in scope.family):
            self._wanted.leave_out(ref, doubt)
        else:
            if scope.request.edits:
                edited.as_it_first_was(scope, name, gone.first, gone.last)
            self._changes[ref] = Change(Action.ADD, name, id, self._states.seconds(gone.last.seen))

    def _leave_out(self, ref: Ref, reason: str) -> None:
        if self._changes.pop(ref, None):
            self._wanted.leave_out(ref, reason)

    def _attach_entries(self) -> None:
        for one in self._scope.entries.values():
            if isinstance(one, entries.Postings):
                self._attach_postings(one)
            elif isinstance(one, entries.Boxes):
                self._read_boxes(one)

    def _attach_postings(self, index: entries.Postings) -> None:
        """A row that comes back without the entry that it had would make the application's next delete corrupt it."""
        is_known = index.shadow in self._wanted.tables
        stories = self._scope.stories(index.shadow).by_key if is_known else {}
        missing = {id: story.versions[-1] for id, story in stories.items() if not story.is_live}
        unclaimed = {id for id, version in missing.items() if version.seen < self._scope.until}
        for ref, change in list(self._changes.items()):
            if change.action is not Action.ADD or change.table not in index.tables:
                continue
            table = self._wanted.tables[change.table]
            id_sql = entries.id_of(index.index, table, "old", ROWID)
            query = f"SELECT {id_sql}, {SEEN} FROM main.{table.in_file} AS old WHERE {ID} = ?"
            id, seen = rows(self._work, query, change.id)[0]
            had_one = id in missing and missing[id].seen >= seen
            unclaimed.discard(id)
            is_provable = index.is_contentless and is_known and index.index.module == "fts5"
            if index.obstacle and not is_provable:
                self._leave_out(ref, index.obstacle)
            elif had_one:
                change.entries += ((index.shadow, missing[id].id),)
        if index.is_contentless and not self._scope.request.tables:
            for id in unclaimed:
                self._wanted.leave_out((index.shadow, missing[id].id), "the index keeps no text to make them from")

    def _read_boxes(self, tree: entries.Boxes) -> None:
        changes = [change for change in self._changes.values() if change.table == tree.shadow]
        if not changes:
            return
        table, nodes = self._wanted.tables[tree.shadow], self._wanted.tables[tree.nodes]
        leaf = f"SELECT data FROM main.{nodes.in_file} WHERE {KEY} = old.nodeno AND {BORN} <= old.{SEEN} AND NOT {SAME}"
        query = f"SELECT {ROWID}, ({leaf} ORDER BY {BORN} DESC LIMIT 1) FROM main.{table.in_file} AS old WHERE {ID} = ?"
        for change in changes:
            id, node = rows(self._work, query, change.id)[0]
            if box := tree.cells(table, node or b"").get(id):
                self._wanted.boxes[change.ref] = box
            else:
                self._leave_out(change.ref, "no copy has their coordinates")

    def _parent(self, key: Reference, id: int, state: int) -> tuple[bool, Story | None]:
        """Whether a version pointed to any row in that state, and the story of that row if it has changed since."""
        child, parent = self._wanted.tables[key.child], self._wanted.tables[key.parent]
        self._scope.changed.index(parent, key.parent_columns)
        both = f"main.{child.in_file} AS child CROSS JOIN main.{parent.in_file} AS parent"
        query = f"SELECT parent.{KEY} FROM {both} WHERE child.{ID} = ? AND {links.joined(key, 'parent', '+child')}"
        found = value(self._work, f"{query} AND parent.{BORN} <= ? ORDER BY parent.{BORN} DESC LIMIT 1", id, state)
        return found is not None, self._scope.stories(key.parent).by_key.get(found)

    def _link(self) -> None:
        """Give each change its parents. One whose parent stays away, or may be a stranger, is left out."""
        keys = defaultdict(list)
        for key in self._scope.keys:
            keys[key.child].append(key)
        children = defaultdict(list)
        refused: list[tuple[Ref, str]] = []
        for ref, change in self._changes.items():
            for key in keys[change.table]:
                if change.writes(key.child_columns) and (reason := self._follow(change, key)):
                    refused.append((ref, reason))
            for parent in change.parents:
                children[parent].append(ref)
        for ref, reason in refused:  # grows as it goes
            if ref in self._changes:
                self._leave_out(ref, reason)
                refused += [(child, Reason.ORPHANED) for child in children[ref]]

    def _follow(self, change: Change, key: Reference) -> str | None:
        table = self._wanted.tables[change.table]
        query = f"SELECT {SEEN}, {' AND '.join(f'{quote(n)} NOT NULL' for n in key.child_columns)}"
        state, points = rows(self._work, f"{query} FROM main.{table.in_file} WHERE {ID} = ?", change.id)[0]
        if not points:
            return None
        if key.parent in self._scope.changed.rekeyed:
            return Reason.ORPHANED
        had_one, story = self._parent(key, change.id, state)
        if not had_one:
            change.never_had += (key.parent,)
        if story is None or key.parent in self._scope.family:
            return None
        if not self._scope.stories(key.parent).is_same_row(story, state):
            return Reason.REUSED
        parent = key.parent, story.versions[-1].id
        if story.is_live:
            return None
        if parent in self._changes:
            change.parents += (parent,) if parent != change.ref else ()
        elif story.versions[-1].seen < state:  # it was an orphan already
            change.never_had += (key.parent,)
        elif key.on_delete != links.IMPLIED:
            return Reason.ORPHANED
        return None
