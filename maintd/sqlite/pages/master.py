"""The rows of `sqlite_master`, from its tree and from leaves that have lost their root."""

from dataclasses import dataclass
from itertools import islice

from maintd.model import Definition
from maintd.sqlite.pages import btree
from maintd.sqlite.pages.record import INTEGER, NULL, TEXT, Record
from maintd.sqlite.pages.survey import Survey
from maintd.sqlite.pages.tree import Tree
from maintd.sqlite.schema import CREATION_ORDER, MasterRow

ENCODINGS = ("UTF-8", "UTF-16le", "UTF-16be")
SAMPLED_PAGES = 200
_ENCODING_OF_TYPE = {type.encode(encoding): encoding for type in CREATION_ORDER for encoding in ENCODINGS}
_KINDS = {TEXT * 3 + root + sql for root in (INTEGER, NULL) for sql in (TEXT, NULL)}


@dataclass
class Master:
    rows: list[MasterRow]
    """A definition whose text is cut has a `sql` that does not parse."""
    encoding: str | None
    intact: bool
    reassembled: bool
    """Only its root is gone, and leaves of it were found."""


def _fits(record: Record) -> bool:
    return record.kinds in _KINDS and (not record.values or record.values[0] in _ENCODING_OF_TYPE)


def read(survey: Survey, *, search: bool = True) -> Master:
    """Must be the survey's first walk. `search` looks through the whole file when the tree has holes."""
    tree = survey.walk(Tree(1, is_table=True, fits=_fits))
    numbers = list(tree.pages)
    if tree.holes and search:
        # A freed leaf holds old definitions. The list is read aside, lest a wrong entry cost a table its page.
        aside = Survey(survey.image, survey.control)
        aside.owners[:] = survey.owners
        aside.read_free_list()
        for number in aside.unowned():
            data = survey.image.data(number)
            if data.startswith(bytes([btree.TABLE_LEAF])) and any(
                word in data for word in (b"CREATE", b"C\0R\0E", b"autoindex")
            ):
                page = survey.image.page(number)
                if page and survey.holds(page, tree):
                    survey.claim(tree, page, orphan=True)
                    numbers.append(number)

    found: dict[int, MasterRow] = {}
    encoding, misread = None, False
    for page in filter(None, map(survey.image.page, numbers)):
        for cell in page.cells:
            record, _ = survey.read(tree, page, cell)
            if not (record and _fits(record) and len(record.values) >= 4):
                misread = True
                continue
            type, name, table, root, sql = [*record.values, b"??"][:5]
            assert isinstance(type, bytes)
            encoding = encoding or _ENCODING_OF_TYPE[type]
            texts = (
                text.decode(encoding, "replace") if isinstance(text, bytes) else "" for text in (type, name, table, sql)
            )
            found.setdefault(cell[0], MasterRow(cell[0], root if isinstance(root, int) else 0, Definition(*texts)))
    if encoding is None and 1 <= survey.image.field(56) <= len(ENCODINGS):
        encoding = ENCODINGS[survey.image.field(56) - 1]
    reassembled = not tree.pages and [hole.page for hole in tree.holes] == [1] and bool(found) and not misread
    return Master([found[rowid] for rowid in sorted(found)], encoding, tree.intact and not misread, reassembled)


def guess_encoding(survey: Survey) -> str:
    """For a file with neither header nor schema. Most text has ASCII in it, which UTF-16 pads with zeros."""
    even = odd = total = 0
    for page in islice(survey.orphans(), SAMPLED_PAGES):
        for record in filter(None, (survey.outline(page, cell) for cell in page.cells)):
            for kind, text in zip(record.kinds, record.values, strict=False):
                if kind == TEXT and isinstance(text, bytes):
                    if len(text) % 2:
                        return ENCODINGS[0]
                    even, odd, total = even + text[::2].count(0), odd + text[1::2].count(0), total + len(text)
    return ENCODINGS[0 if 50 * abs(odd - even) <= total else 1 if odd > even else 2]
