"""find."""

from collections import Counter
from functools import partial

import click
from rich.console import Console
from rich.text import Text

from maintd import runner
from maintd.base import units
from maintd.cli import output
from maintd.cli.common import Invocation, common_options
from maintd.errors import Exit, worst_exit
from maintd.past import finding


@click.command()
@click.argument("words", metavar="TEXT", nargs=-1, required=True)
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, help="Matches for each database.")
@click.option("--offsite", is_flag=True, help="Also fetch the copies that only the remote has.")
@common_options
def find(invocation: Invocation, words: tuple[str, ...], limit: int, offsite: bool) -> None:
    """Find a text, title or id in the database and all its copies.

    It names the sessions or rows, best match first, the copies that hold each, and the command that brings back
    what is gone. The words may stand in any order, whatever their case. For a phrase use double quotes, inside
    the shell's own: '"service code"'. Put -- before a TEXT that starts with a dash.
    """
    text = " ".join(words)
    work = partial(finding.find, text=text, limit=limit, remote=offsite)
    results = []
    for target in invocation.targets:
        results.append(runner.consult(target, invocation.control, work))
        if results[-1].exit_code is Exit.ATTENTION and target.path.exists():  # status must know of it
            runner.check(target, invocation.control, quick=False)
    code = worst_exit([found.exit_code for found in results])
    invocation.emit({"databases": results, "exit_code": code}, output.each(results, _render))
    invocation.exit(code)


def _render(console: Console, found: finding.Found) -> None:
    console.print(Text.assemble((found.database, "bold"), f"  {found.path}"), soft_wrap=True)
    for match in found.matches:
        name = match.id if match.row is None else f"{match.id}, row {match.row}"
        details = filter(None, [match.time and units.when(match.time), match.title])
        console.print(Text.assemble("\n  ", (name, "bold"), *(f"  {detail}" for detail in details)), soft_wrap=True)
        console.print(f"    {match.excerpt}", soft_wrap=True)
        console.print(f"    {'Only in' if match.lost else 'In'} {_places(match.copies)}.", soft_wrap=True)
        for number, command in enumerate(match.commands):
            console.print(f"    {'or' if number else 'To get it back'}: {command}", soft_wrap=True)
    notes = [f"Not searched: {cause}" for cause in found.unreadable]
    if found.remote:
        notes.append(found.remote)
    if not found.matches:
        notes.insert(0, "Nothing that was searched holds that text." if notes else "Nothing holds that text.")
    elif more := found.total - len(found.matches):
        notes.insert(0, f"There are {more:,} more; --limit shows them.")
    if notes and found.matches:
        console.line()
    for note in notes:
        console.print(f"  {note}", soft_wrap=True)


def _places(copies: list[finding.Place]) -> str:
    def named(kind: str, offsite: bool, count: int) -> str:
        noun = f"off-site {kind}" if offsite else kind
        if kind == finding.LIVE:
            return "the database"
        return f"the {noun}" if kind == "points" else units.count(count, noun)

    counts = Counter((place.kind, place.offsite) for place in copies)
    return ", ".join(named(*place, count) for place, count in counts.items())
