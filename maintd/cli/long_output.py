"""Results that may be too long to hold in memory, printed piece by piece: lines, tables, CSV and JSON."""

import codecs
import csv
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
import msgspec
from rich.cells import cell_len

from maintd.past.spool import Spool
from maintd.report.log import printable, without_controls

_WIDEST_COLUMN = 60
"""A longer value is shown whole, and pushes the rest of its row aside."""
_BLOB_BYTES_SHOWN = 24
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


class Marked(str):
    """A line that stands out on a terminal."""

    __slots__ = ()


def print_lines(lines: Iterable[str]) -> None:
    """Each stays one line, whatever text of a user's it quotes."""
    is_terminal = sys.stdout.isatty()
    for line in lines:
        text = printable(line).rstrip(" ")
        if is_terminal and isinstance(line, Marked):
            text = click.style(text, "yellow", bold=True)
        sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "replace"))
    sys.stdout.buffer.flush()


def table_lines(columns: Sequence[str], rows: Spool) -> Iterator[str]:
    widths = [cell_len(name) for name in columns]
    for row in rows:
        widths = [max(width, _width(_cell(value))) for width, value in zip(widths, row, strict=True)]

    def line(values: Sequence[Any]) -> str:
        cells = []
        for width, value in zip(widths, values, strict=True):
            text = _cell(value)
            padding = " " * (width - _width(text))
            cells.append(padding + text if isinstance(value, int | float) else text + padding)
        return "  " + "  ".join(cells)

    yield line(columns)
    yield line(["-" * width for width in widths])
    yield from map(line, rows)


def _width(text: str) -> int:
    return min(cell_len(printable(text[:_WIDEST_COLUMN])), _WIDEST_COLUMN)


def _cell(value: Any) -> str:
    if isinstance(value, bytes):
        return blob_text(value)
    return "NULL" if value is None else str(value)


def blob_text(blob: bytes) -> str:
    if len(blob) <= _BLOB_BYTES_SHOWN:
        return f"x'{blob.hex()}'"
    return f"x'{blob[:_BLOB_BYTES_SHOWN].hex()}…' ({len(blob):,} bytes)"


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """In UTF-8. NULL is empty, and a blob is in hex."""
    is_terminal = sys.stdout.isatty()

    def field(value: Any) -> Any:
        if isinstance(value, bytes):
            return f"x'{value.hex()}'"
        if not isinstance(value, str):
            return value
        text = without_controls(value) if is_terminal else value
        return f"'{text}" if _could_be_a_formula(text) else text

    writer = csv.writer(codecs.getwriter("utf-8")(sys.stdout.buffer))
    writer.writerow(map(field, columns))
    writer.writerows(map(field, row) for row in rows)
    sys.stdout.buffer.flush()


def _could_be_a_formula(text: str) -> bool:
    """A spreadsheet may skip white space and control characters before it looks."""
    first = next((character for character in text if character.isprintable() and not character.isspace()), "")
    return text.startswith(("\t", "\r")) or first in _FORMULA_STARTS


def print_json(document: dict[str, Any]) -> None:
    """An iterator in it is printed as a list, one item to a line."""
    sys.stdout.buffer.writelines(_pieces(document, ""))
    sys.stdout.buffer.write(b"\n")
    sys.stdout.buffer.flush()


def _pieces(value: Any, indent: str) -> Iterator[bytes]:
    inner = f"{indent}  "
    if isinstance(value, dict) and value:
        for number, (name, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}\n{inner}{json.dumps(name)}: ".encode()
            yield from _pieces(item, inner)
        yield f"\n{indent}}}".encode()
    elif isinstance(value, list | Iterator):
        opening = "["
        for item in value:
            yield f"{opening}\n{inner}".encode()
            yield from _pieces(item, inner) if isinstance(value, list) else [_encoded(item)]
            opening = ","
        yield b"[]" if opening == "[" else f"\n{indent}]".encode()
    else:
        yield _encoded(value)


def _encoded(value: Any) -> bytes:
    try:
        return msgspec.json.format(msgspec.json.encode(_with_infinities(value)), indent=0)
    except UnicodeEncodeError:  # a file name need not be UTF-8
        return json.dumps(msgspec.to_builtins(value)).encode()


def _with_infinities(value: Any) -> Any:
    """JSON has no word for them, so they are written as SQLite writes them, and not as null."""
    if isinstance(value, dict):
        return {name: _with_infinities(item) for name, item in value.items()}
    if isinstance(value, float) and math.isinf(value):
        return msgspec.Raw(b"9e999" if value > 0 else b"-9e999")
    return value
