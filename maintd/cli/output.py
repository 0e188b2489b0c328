"""Results on standard output, for people or as one JSON document."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, TypeVar

import click
import msgspec
import structlog
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from maintd.base import units
from maintd.base.clock import now
from maintd.errors import Exit, MaintdError
from maintd.model import Run, Status
from maintd.report import log

STYLES = {Status.OK: "green", Status.SKIPPED: "dim", Status.DEFERRED: "yellow", Status.FAILED: "bold red"}
PIPE_WIDTH = 1000
"""A pipe has no edge, and whoever reads it wants each message on one line."""

_T = TypeVar("_T")
_printed_document = False


class PlainConsole(Console):
    """Shows text as text: no markup, no control sequence but its own, and no line break inside a string.

    Use `rich.text.Text` for colour, and `lines` for several lines.
    """

    def __init__(self, *, stderr: bool = False) -> None:
        width = None if (sys.stderr if stderr else sys.stdout).isatty() else PIPE_WIDTH
        super().__init__(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)

    def render_str(self, text: str, **options: Any) -> Text:
        return _on_one_line(super().render_str(log.without_controls(text), **options))

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        if isinstance(renderable, Text):
            renderable = _on_one_line(renderable)
        for segment in super().render(renderable, options):
            yield segment if segment.control else Segment(log.without_controls(segment.text), segment.style)


def _on_one_line(text: Text) -> Text:
    """Empty lines before it are layout, and stay. A later break may be a user's, and could forge a line of ours."""
    words = text.plain.lstrip("\n")
    if "\n" not in words:
        return text
    shown = text.copy()
    shown.plain = text.plain.removesuffix(words) + log.printable(words)
    return shown


def lines(*parts: str | Text) -> Group:
    """Each on a line of its own, for `console.print` or a table's cell."""
    return Group(*parts)


def verbatim(text: str) -> Group:
    """A whole file of maintd's own making, with its line breaks."""
    return Group(*text.removesuffix("\n").split("\n"))


def print_json(document: object) -> None:
    global _printed_document
    try:
        data = msgspec.json.format(msgspec.json.encode(document, enc_hook=os.fspath), indent=2)
    except UnicodeEncodeError:
        # A file name need not be UTF-8.
        data = json.dumps(msgspec.to_builtins(document, enc_hook=os.fspath), indent=2).encode()
    _printed_document = True
    click.echo(data)


def print_for_people(render: Callable[[Console], None]) -> None:
    console = PlainConsole()
    with console.capture() as capture:
        render(console)
    text = "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())
    click.echo(text.encode(console.encoding, "replace"), nl=False)


def each(items: Iterable[_T], render_one: Callable[[Console, _T], None]) -> Callable[[Console], None]:
    """Draws them with an empty line between."""

    def render(console: Console) -> None:
        for number, item in enumerate(items):
            if number:
                console.line()
            render_one(console, item)

    return render


def fail(error: MaintdError, *, as_json: bool) -> Exit:
    if sys.stderr.isatty():
        click.echo(f"{click.style('error:', 'red', bold=True)} {log.printable(error.cause)}", err=True)
        if error.next_step:
            click.echo(log.printable(error.next_step), err=True)
    else:
        log.setup()
        structlog.get_logger().error("command.failed", message=str(error), exit_code=int(error.exit_code))
    if as_json and not _printed_document:
        print_json({"error": {"cause": error.cause, "next_step": error.next_step}, "exit_code": error.exit_code})
    return error.exit_code


class _Table(Table):
    def add_row(self, *cells: RenderableType | None, **options: Any) -> None:
        """A column is measured before it is drawn, so it must have its cells as they will be shown."""
        super().add_row(*(_on_one_line(cell) if isinstance(cell, Text) else cell for cell in cells), **options)


def table(*headers: str, indent: int = 0) -> Table:
    """Columns without lines, which fold long words instead of cutting them. Empty headers are not shown."""
    result = _Table(box=None, show_header=any(headers), pad_edge=bool(indent), padding=(0, 0, 0, 2))
    for header in headers:
        result.add_column(header, overflow="fold")
    return result


def distance(at: datetime) -> str:
    seconds = (now() - at).total_seconds()
    span = units.span(abs(seconds)) if abs(seconds) >= 120 else f"{abs(seconds):.0f} s"
    return f"{span} ago" if seconds >= 0 else f"in {span}"


def moment(at: datetime) -> str:
    return f"{units.when(at, weekday=True)} ({distance(at)})"


def render_run(console: Console, run: Run) -> None:
    heading = Text.assemble((run.database, "bold"), f"  {run.path}")
    if run.dry_run:
        heading.append("  (dry run: nothing was changed)", "yellow")
    console.print(heading, soft_wrap=True)
    rows = table("", "", "", "", indent=2)
    for result in run.jobs:
        took = units.span(result.duration_s) if result.duration_s else ""
        rows.add_row(result.job, Text(result.status, STYLES[result.status]), Text(took, "dim"), result.summary)
    console.print(rows)
    if run.diagnosis and (run.diagnosis.findings or run.diagnosis.notes):
        rows = table("", "", indent=2)
        for finding in run.diagnosis.findings:
            rows.add_row(
                Text("found", "red"), f"{finding} (affects your rows)" if finding.rows_affected else str(finding)
            )
        for note in run.diagnosis.notes:
            rows.add_row(Text("note", "dim"), note)
        console.print(rows)
    before, after = units.size(run.bytes_before), units.size(run.bytes_after)
    if run.bytes_after:
        console.print(f"  {after}" if before == after else f"  {before} before, {after} after")
