"""Choosing the edits to take back. It only reads the database."""

from collections.abc import Iterator

from maintd.past.scope import Scope
from maintd.past.stories import Version
from maintd.rows import entries, links, purpose
from maintd.rows.wanted import ID, KEY, SAME, SEEN, Action, Change, Reason, Ref, Table
from maintd.sqlite import sqltext
from maintd.sqlite.connection import rows
from maintd.sqlite.schema import name_list


def taken_back(scope: Scope, name: str) -> Iterator[Change]:
    """Each value that the span changed goes back to the first that it had, unless it has changed again since."""
    wanted, table = scope.wanted, scope.wanted.tables[name]
    if name in scope.entries and not isinstance(scope.entries[name], entries.Texts):
        return
    if purpose.is_passing(table.title) and not scope.is_named(name):
        return
    stories, matching = scope.stories(name), scope.matching(name)
    kept, stamped = _kept(scope, name), scope.effects.stamped_columns(table)
    unindexed = _unindexed(scope, table) if name in scope.context.record.unreproducible else set()
    passed_over: set[str] = set()
    for story in stories.by_key.values():
        life = story.lives()[-1]
        first, then, now = life[0], story.at(scope.until), life[-1]
        if first.born > scope.until or then is None or now.seen < scope.until:
            continue
        if matching is not None and not any(version.id in matching for version in life):
            continue
        edited = set(stories.differing(first, then)).intersection(stories.differing(first, now))
        passed_over |= edited & kept
        edited -= kept
        again = edited.intersection(stories.differing(then, now)) if story.is_live else edited
        if any(column not in stamped and not purpose.is_running(column) for column in again):
            wanted.leave_out((name, first.id), Reason.EDITED_AGAIN)
        columns = tuple(column for column in table.shape.columns if column in edited - again)
        if columns and (converted := scope.changed.mapping(name, first.id).converted & set(columns)):
            wanted.leave_out((name, first.id), f"a migration has converted the values of {min(converted)}")
        elif columns:
            spares = unindexed.issuperset(columns)
            yield Change(Action.EDIT, name, first.id, columns=columns, expected=now.id, spares_indexes=spares)
    if passed_over and name not in scope.family:
        named = ", ".join(f"{table.title}.{column}" for column in sorted(passed_over))
        wanted.notes.append(f"Triggers keep {named} up to date. Only --table {table.title} takes back edits there.")


def _unindexed(scope: Scope, table: Table) -> set[str]:
    """The columns whose edit changes no index and no other column of the table."""
    has_generated = len(table.info) != len(table.shape.columns)
    if not table.by_rowid or has_generated or table.name in scope.effects.of(table.name, "UPDATE").events:
        return set()
    indexes = [index for index in scope.context.schema.of_type("index") if index.table.lower() == table.name.lower()]
    indexed = {name for name in table.columns if any(sqltext.mentions(index.sql, name) for index in indexes)}
    return set(table.columns).difference(indexed, *table.unique)


def _kept(scope: Scope, name: str) -> set[str]:
    """The columns that follow from other rows. Some of those stay, so an old count would be a wrong one."""
    table = scope.wanted.tables[name]
    if scope.sessions and name in scope.family:
        return {column for column in table.columns if scope.sessions.is_bookkeeping(name, column)}
    kept = scope.effects.kept_columns(table)
    return {
        column for column, sources in kept.items() if not scope.is_named(name) or sources.intersection(scope.chosen)
    }


def as_it_first_was(scope: Scope, name: str, first: Version, last: Version) -> None:
    """For a row that was edited and then deleted. Its counts stay those that fit the rows which went with it."""
    table, mapping = scope.wanted.tables[name], scope.changed.mapping(name, first.id)
    columns = set(table.columns) - _kept(scope, name) - mapping.added - mapping.converted
    if first is not last and columns and name not in scope.entries:
        names, file = name_list(columns), f"main.{table.in_file}"
        update = f"UPDATE {file} SET ({names}) = (SELECT {names} FROM {file} WHERE {ID} = ?) WHERE {ID} = ?"
        scope.wanted.connection.execute(update, (first.id, last.id))


def relinked(scope: Scope, returning: dict[Ref, Change]) -> list[Change]:
    """The links to returning rows that ON DELETE SET NULL cleared. That was part of their deletion."""
    wanted = scope.wanted
    found: dict[Ref, Change] = {}
    for key in scope.keys:
        if not key.on_delete.startswith("SET") or key.child in scope.family or key.child not in scope.chosen:
            continue
        child, parent, stories = wanted.tables[key.child], wanted.tables[key.parent], scope.stories(key.child)
        scope.changed.index(parent, key.parent_columns)
        both = f"main.{child.in_file} AS child CROSS JOIN main.{parent.in_file} AS parent"
        together = f"NOT child.{SAME} AND parent.{SEEN} = child.{SEEN} AND {links.joined(key, 'parent', '+child')}"
        query = f"SELECT child.{KEY}, child.{ID}, child.{SEEN}, parent.{ID} FROM {both} WHERE {together}"
        for child_key, id, seen, parent_id in rows(wanted.connection, query):
            story = stories.by_key.get(child_key)
            if (key.parent, parent_id) not in returning or not (story and story.is_live):
                continue
            after = next(version for version in story.versions if version.seen > seen)
            now = story.versions[-1]
            is_cleared = key.on_delete != "SET NULL" or ("null", None) in map(
                wanted.values(key.child, now.id).get, key.child_columns
            )
            is_as_left = set(key.child_columns).isdisjoint(stories.differing(after, now))
            if is_cleared and is_as_left and not any(v.is_another_row for v in story.versions if v.born > seen):
                change = found.setdefault((key.child, id), Change(Action.EDIT, key.child, id, expected=now.id))
                change.columns += tuple(key.child_columns)
                change.parents += ((key.parent, parent_id),)
    return list(found.values())
