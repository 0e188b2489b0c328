"""Destroying pages of tables, indexes and shadow tables, and knowing which rows they held."""

from dataclasses import dataclass

from tests.schemas.application import owner

INDEX_INTERIOR, INDEX_LEAF, TABLE_LEAF = 2, 10, 13


@dataclass(frozen=True)
class Wound:
    kind: str
    name: str
    page: int
    rows: range
    """The places, in key order, of the entries on this page and below it."""
    how: str

    def __str__(self):
        return f"{self.how} page {self.page} of {self.kind} {self.name}"


def leave_no_row_before(wounds):
    """Whether each begins at its tree's first entry, or where another ends."""
    ends = {(wound.name, wound.rows.stop) for wound in wounds}
    return all(wound.rows.start == 0 or (wound.name, wound.rows.start) in ends for wound in wounds)


def pages(data, size, number, first=0):
    """Each page of a b-tree with the places of its entries, the root last."""
    page = data[(number - 1) * size : number * size]
    cells = int.from_bytes(page[3:5])
    if page[0] in (INDEX_LEAF, TABLE_LEAF):
        return [(number, range(first, first + cells))]
    found, place = [], first
    for at in [*(int.from_bytes(page[12 + 2 * n : 14 + 2 * n]) for n in range(cells)), 8]:
        found += pages(data, size, int.from_bytes(page[at : at + 4]), place)
        place = found[-1][1].stop
        if page[0] == INDEX_INTERIOR and at != 8:  # such a cell is an entry itself
            place += 1
    return [*found, (number, range(first, place))]


def damage(app, path, rng):
    with app.connect(path) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        size = db.execute("PRAGMA page_size").fetchone()[0]
        trees = db.execute("SELECT type, name, rootpage FROM sqlite_master WHERE rootpage ORDER BY name").fetchall()
    trees = [tree for tree in trees if owner(tree[1].removeprefix("sqlite_autoindex_")) in app.features]
    sound = path.read_bytes()
    data, wounds = bytearray(sound), []
    for kind, name, root in rng.choices(trees, k=rng.choice((1, 1, 1, 2, 3))):
        page, rows = rng.choice(pages(sound, size, root))
        how = rng.choice(("zeroed", "noise"))
        # Noise that starts like a b-tree page may read as rows, which nothing could tell from the application's.
        data[(page - 1) * size : page * size] = bytes(size) if how == "zeroed" else b"\xa5" + rng.randbytes(size - 1)
        wounds.append(Wound(kind, name, page, rows, how))
    path.write_bytes(data)
    return wounds


def witnessed(app, path):
    """For each table, its indexes that list every row and need nothing of the application's."""
    plain = """
        SELECT m.name, i.name FROM sqlite_master m, pragma_index_list(m.name) i
        JOIN sqlite_master stored ON stored.name = i.name
        WHERE m.type = 'table' AND NOT i.partial
          AND NOT EXISTS (SELECT 1 FROM pragma_index_xinfo(i.name) WHERE cid = -2 OR coll != 'BINARY')"""
    found = {}
    with app.connect(path) as db:
        for table, index in db.execute(plain):
            found.setdefault(table, set()).add(index)
    return found
