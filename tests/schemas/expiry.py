"""A table under an expiry rule, the tables that refer to it, and a model of what the rule must leave."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime

from maintd.config.settings import ExpireRule
from tests.schemas import virtual

DAY = 86_400
GOES, SPARES, IS_UNLINKED = "goes", "spares", "is unlinked"
KEYS = {
    "REFERENCES {} ON DELETE CASCADE": GOES,
    "NOT NULL REFERENCES {}": GOES,
    "REFERENCES {}": SPARES,
    "REFERENCES {} ON DELETE RESTRICT": SPARES,
    "REFERENCES {} ON DELETE SET NULL": IS_UNLINKED,
}
STAMPS = {
    "s": int,
    "ms": lambda seconds: int(seconds * 1000),
    "iso": lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S"),
}


@dataclass
class _Referrer:
    table: str
    parent: str
    fate: str
    parents: dict
    """The id that each row refers to, by its own."""


@dataclass
class Expiry:
    rule: ExpireRule
    table: str
    old: list
    referrers: list

    def _consequences(self, table, id):
        """The statements that remove a row, or None if something spares it."""
        statements = []
        for referrer in (r for r in self.referrers if r.parent == table):
            for child in (child for child, parent in referrer.parents.items() if parent == id):
                if referrer.fate == IS_UNLINKED:
                    statements.append(f"UPDATE {referrer.table} SET parent = NULL WHERE id = {child}")
                elif referrer.fate == SPARES or (below := self._consequences(referrer.table, child)) is None:
                    return None
                else:
                    statements += below
        return [*statements, f"DELETE FROM {table} WHERE id = {id}"]

    def statements(self):
        return [statement for id in self.old for statement in self._consequences(self.table, id) or ()]


def foreign_keys(b):
    table, unit = b.name("chats"), b.pick(*STAMPS)
    options = b.pick("", "", "WITHOUT ROWID")
    b.run(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, at, pinned, body TEXT) {options}")
    if not options and b.pick(True, False, False):
        virtual.index_plainly(b, table)
    ids = b.ids()[:40]
    ages = {id: b.pick(1, 20, 40, 400) for id in ids} | {ids[-1]: 0}
    pinned = b.rng.sample(ids, b.pick(0, 4))
    b.insert(table, ((id, STAMPS[unit](time.time() - ages[id] * DAY), id in pinned, b.text()) for id in ids))
    b.writes(f"UPDATE {table} SET body = 'round ' || :n WHERE id % 7 = :n")

    referrers, rows = [], {table: ids}
    for n in range(b.pick(1, 2, 3, 4)):
        child, parent, key = b.name(f"child{n}"), b.pick(table, *rows), b.pick(*KEYS)
        b.run(f"CREATE TABLE {child} (id INTEGER PRIMARY KEY, parent INTEGER {key.format(parent)}, body TEXT)")
        if b.pick(True, False):
            b.run(f"CREATE INDEX {b.name(f'by_parent{n}')} ON {child} (parent)")
        parents = {id: b.pick(*rows[parent]) for id in b.ids()[: 10 if KEYS[key] == SPARES else 50]}
        b.insert(child, ((id, to, b.text()) for id, to in parents.items()))
        referrers.append(_Referrer(child, parent, KEYS[key], parents))
        rows[child] = list(parents)

    rule = ExpireRule(table.plain, "at", unit, 30 * DAY, "pinned" if pinned else None)
    b.app.expiry = Expiry(rule, table, [id for id in ids if ages[id] > 30 and id not in pinned], referrers)
