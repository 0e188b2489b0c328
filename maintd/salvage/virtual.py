"""Virtual tables whose shadow tables are data. Those tables make sense only together, and not row by row."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import zip_longest

from maintd.errors import AttentionError
from maintd.model import Definition
from maintd.salvage import rtree
from maintd.salvage.backup import Backup, read_records
from maintd.salvage.context import Context
from maintd.salvage.loader import Loader
from maintd.salvage.plan import Plan
from maintd.salvage.report import TableReport
from maintd.sqlite import fts, sqltext
from maintd.sqlite.connection import Connection, literal, open_memory, open_throwaway, quote, rows, transaction
from maintd.sqlite.faults import SIGNS_OF_DAMAGE, Catching, Fault
from maintd.sqlite.fts import SearchIndex
from maintd.sqlite.schema import OURS, define, module_of, name_list, surgery

_OUR_DIGITS, _OLDER_DIGITS = 17, 15
"""With which SQLite writes a real number as text."""
_AUTOMERGE = 2
"""The row of an FTS4 index's `stat` table that holds a setting."""


def mend(plan: Plan, context: Context, loaders: list[Loader], backup: Backup) -> dict[str, TableReport]:
    """Returns the report of each table. One for a virtual table that was mended replaces those of its parts."""
    by_name = {loader.table.name: loader for loader in loaders}
    reports = {name: loader.report for name, loader in by_name.items()}

    def family(name: str, suffixes: tuple[str, ...]) -> dict[str, Loader]:
        return {part: by_name[f"{name}_{part}"] for part in suffixes if f"{name}_{part}" in by_name}

    def note(name: str, parts: Mapping[str, Loader], report: TableReport) -> None:
        report.rejected = sum(reports.pop(loader.table.name).rejected for loader in parts.values())
        reports[name] = report

    for table in plan.catalog.schema.of_type("table"):
        parts = family(table.name, rtree.PARTS) if module_of(table) in rtree.MODULES else {}
        if len(parts) == len(rtree.PARTS) and (table.name in plan.hints.hurt or not _whole(parts)):
            note(table.name, parts, rtree.remake(table, parts, backup))
    for index in plan.catalog.searches:
        parts = family(index.name, fts.SHADOWS[index.module])
        text = parts.pop("content", None)
        if parts and (report := _Search(plan, context, index, parts, backup).mend(text, by_name)):
            note(index.name, parts, report)
    return reports


def _whole(parts: Mapping[str, Loader]) -> bool:
    return all(loader.report.whole for loader in parts.values())


class _Search:
    def __init__(
        self, plan: Plan, context: Context, index: SearchIndex, parts: dict[str, Loader], backup: Backup
    ) -> None:
        self._plan, self._site, self._db, self._backup = plan, context, context.store, backup
        self._index, self._parts, self._name = index, parts, quote(index.name)

    def mend(self, text: Loader | None, loaders: Mapping[str, Loader]) -> TableReport | None:
        """None if it stays as it is."""
        index = self._index
        sources = [text] if text else list(self._sources(loaders))
        # A search also fails on a bad page of a table that has come through whole.
        on_sound_pages = all(loader.copied for loader in (*self._parts.values(), *sources))
        is_broken = (index.name in self._plan.hints.hurt and on_sound_pages) or not _whole(self._parts)
        poorer = [loader.table.name for loader in sources if not loader.report.whole]
        if not (is_broken or poorer):
            return None
        if index.inline and index.reproducible:
            return self._rebuild(_OUR_DIGITS)
        if digits := self._proven_digits(sources):
            return self._rebuild(digits)
        is_current = self._is_in_backup() and all(map(self._is_as_in_backup, sources))
        if text and index.inline and not is_current:
            raise AttentionError(
                f"The search table {index.name} is damaged, and only the application can index its text again. "
                "No row has been changed.",
                "Run `maintd restore`.",
            )
        advice = "until the application fills it again"
        if not (is_broken or (text and is_current)):
            self._site.doubt(f"{index.name} is kept as it was, and may not match the rows of {poorer[0]} {advice}")
            return None
        if not self._is_in_backup():
            self._site.doubt(f"{index.name} is empty {advice}")
            return self._empty()
        self._site.doubt(f"{index.name} is as it was in the backup, and lacks later changes {advice}")
        return self._take_from_backup()

    def _sources(self, loaders: Mapping[str, Loader]) -> Iterator[Loader]:
        content = self._plan.catalog.schema.get(self._index.option("content") or "")
        names = {trigger.table.lower() for trigger in self._index.triggers}
        if content and content.type == "view":
            names |= {token.name.lower() for token in sqltext.tokenize(content.sql)}
        elif content:
            names.add(content.name.lower())
        return (loader for name, loader in loaders.items() if name.lower() in names)

    def _proven_digits(self, sources: list[Loader]) -> int | None:
        """If the backup proves that a rebuild gives the application's index: with which digits for real numbers."""
        index = self._index
        content = (index.option("content") or "").lower()
        is_of_one_table = [loader.table.name.lower() for loader in sources] == [content]
        if index.off_limits or not (is_of_one_table and self._is_in_backup() and self._backup.path):
            return None
        if not self._lists_every_row(sources[0]):
            return None
        is_fts5 = index.module == "fts5"
        check = ", rank) VALUES ('integrity-check', 1)" if is_fts5 else ") VALUES ('integrity-check')"
        for digits in (_OUR_DIGITS, _OLDER_DIGITS) if is_fts5 else (_OUR_DIGITS,):
            with closing(open_throwaway(self._backup.path)) as old, Catching(*SIGNS_OF_DAMAGE, Fault.UNSUPPORTED):
                old.execute("BEGIN")
                self._define(old, digits)
                old.execute(f"INSERT INTO {self._name} ({self._name}{check}")
                return digits
        return None

    def _define(self, db: Connection, digits: int) -> None:
        """For other digits than ours, it reads its table through a view that writes them."""
        index, definitions = self._index, [self._index.definition]
        if digits != _OUR_DIGITS:
            view = f"{OURS}{index.name}"
            texts = (f"iif(typeof({v}) = 'real', printf('%!.{digits}g', {v}), {v})" for v in index.values)
            select = f"SELECT id, {', '.join(texts)} FROM ({index.external().select})"
            options = [*index.column_specs, *index.token_options, f"content={literal(view)}", f"content_rowid={OURS}id"]
            header = f"CREATE VIEW {quote(view)} ({OURS}id, {name_list(index.columns)})"
            table = f"CREATE VIRTUAL TABLE {self._name} USING fts5({', '.join(options)})"
            definitions = [
                Definition("view", view, view, f"{header} AS {select}"),
                Definition("table", index.name, index.name, table),
            ]
        with surgery(db):
            db.execute("DELETE FROM main.sqlite_master WHERE type = 'table' AND name = ?", (index.name,))
        for definition in definitions:
            define(db, definition)

    def _lists_every_row(self, source: Loader) -> bool:
        """Since the backup, the application may have begun to keep rows out."""
        index, sizes = self._index, self._parts.get("docsize")
        if sizes and sizes.report.whole:
            key = quote(index.option("content_rowid") or "rowid")
            unlisted = f"SELECT _rowid_ FROM {source.name} WHERE {key} NOT IN (SELECT rowid FROM {sizes.name})"
            return source.table.has_rowids and source.supplied.issuperset(self._db.execute(unlisted))
        words = {token.word for trigger in index.triggers for token in sqltext.tokenize(trigger.sql)}
        return bool(index.insert_triggers) and words.isdisjoint(("WHEN", "SELECT"))

    def _is_in_backup(self) -> bool:
        schema, loaders = self._backup.schema, self._parts.values()
        return schema.get(self._index.name) == self._index.definition and all(
            loader.table.name in schema and loader.table.encoding == self._backup.encoding for loader in loaders
        )

    def _is_as_in_backup(self, loader: Loader) -> bool:
        pairs = zip_longest(read_records(self._db, "main", loader.table), self._backup.records(loader.table))
        return all(now == then for now, then in pairs)

    def _rebuild(self, digits: int) -> TableReport:
        db, stat = self._db, self._parts.get("stat")
        settings = rows(db, f"SELECT * FROM {stat.name} WHERE id = {_AUTOMERGE}") if stat else []
        self._empty()
        with transaction(db):
            self._define(db, digits)
            db.execute(f"INSERT INTO main.{self._name} ({self._name}) VALUES ('rebuild')")
        if stat:
            db.executemany(f"REPLACE INTO {stat.name} VALUES (?, ?)", settings)
        config = self._parts.get("config")
        return TableReport() if config is None or config.report.whole else config.report

    def _empty(self) -> TableReport:
        """But for its settings."""
        db, parts = self._db, self._parts
        for loader in (loader for part, loader in parts.items() if part != "config"):
            db.execute(f"DELETE FROM {loader.name}")
        if self._index.module == "fts5":
            with closing(open_memory()) as memory:
                deletable = int(self._index.option("contentless_delete") == "1")
                memory.execute(f"CREATE VIRTUAL TABLE t USING fts5(c, content='', contentless_delete={deletable})")
                for part in parts.keys() & {"data", "config"}:
                    db.executemany(
                        f"REPLACE INTO {parts[part].name} VALUES (?, ?)", rows(memory, f"SELECT * FROM t_{part}")
                    )
        return TableReport(maybe_more_lost=True)

    def _take_from_backup(self) -> TableReport:
        report = TableReport()
        with transaction(self._db):
            for loader in self._parts.values():
                self._db.execute(f"DELETE FROM {loader.name}")
                report.from_backup += sum(loader.insert(*row) for row in self._backup.records(loader.table))
        return report
