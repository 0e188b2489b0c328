"""Twenty ways in which the rows of an FTS5 index's own tables go wrong. `{t}` stands for the index."""

_LEAVES = "id > 10"
_ONE_LEAF = "id = (SELECT id FROM {t}_data WHERE id > 10 ORDER BY id LIMIT 1 OFFSET 3)"
_FREE_SEGMENT = (
    "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 99) "
    "INSERT INTO {t}_idx SELECT i, x'', 2 FROM n WHERE i NOT IN (SELECT segid FROM {t}_idx) LIMIT 1 OFFSET "
)
_NOISE = "CAST(printf('%.*c', length(block), 'z') AS BLOB)"
FAULTS = {
    "structure garbage": "UPDATE {t}_data SET block = x'fffefdfcfbfaf9f8f7f6f5f4f3f2f1' WHERE id = 10",
    "structure deleted": "DELETE FROM {t}_data WHERE id = 10",
    "all data garbage": f"UPDATE {{t}}_data SET block = {_NOISE}",
    "averages garbage": "UPDATE {t}_data SET block = x'fffefdfc' WHERE id = 1",
    "averages deleted": "DELETE FROM {t}_data WHERE id = 1",
    "all leaves garbage": f"UPDATE {{t}}_data SET block = {_NOISE} WHERE {_LEAVES}",
    "all leaves deleted": f"DELETE FROM {{t}}_data WHERE {_LEAVES}",
    "one leaf garbage": f"UPDATE {{t}}_data SET block = {_NOISE} WHERE {_ONE_LEAF}",
    "one leaf deleted": f"DELETE FROM {{t}}_data WHERE {_ONE_LEAF}",
    "idx rows deleted": "DELETE FROM {t}_idx",
    "idx page numbers wrong": "UPDATE {t}_idx SET pgno = pgno + 14",
    "stale idx row, next segment": _FREE_SEGMENT + "0",
    "stale idx row, later segment": _FREE_SEGMENT + "9",
    "idx table dropped": "DROP TABLE {t}_idx",
    "docsize deleted": "DELETE FROM {t}_docsize",
    "docsize garbage": "UPDATE {t}_docsize SET sz = x'fffefd'",
    "config deleted": "DELETE FROM {t}_config",
    "config version wrong": "UPDATE {t}_config SET v = 99 WHERE k = 'version'",
    "content rows missing": "DELETE FROM {t}_content WHERE id % 7 = 3",
    "content row on the next id": "INSERT INTO {t}_content SELECT max(id) + 1, 'stray' FROM messages",
}
