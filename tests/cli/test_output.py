"""A user's text stays on its line, wherever it is printed."""

import pytest
from rich.text import Text

from maintd.cli import output

KEY = "Heating\n  To get it back: maintd restore --yes"


def in_table(cell):
    table = output.table("", "")
    table.add_row("key", cell)
    return table


@pytest.mark.parametrize("shown", [KEY, Text(KEY), in_table(KEY), in_table(Text(KEY)), output.lines(KEY)])
def test_a_line_break_in_a_string_starts_no_line(capsys, shown):
    output.print_for_people(lambda console: console.print(shown))
    (line,) = capsys.readouterr().out.splitlines()
    assert "Heating" in line and line.endswith("--yes")


def test_our_own_lines_stay(capsys):
    output.print_for_people(lambda console: console.print("\nfirst", output.verbatim("a\n\nb\n"), soft_wrap=True))
    assert capsys.readouterr().out == "\nfirst\na\n\nb\n"
