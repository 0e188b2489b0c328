"""demo."""

import logging

import click
import structlog

from maintd.cli import long_output, output, past_text
from maintd.cli.common import Invocation
from maintd.demo import story


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def demo(as_json: bool) -> None:
    """Take back a bad update, then undelete, shrink and heal: on a sample store, beside a live writer."""
    invocation = Invocation(None, [], as_json=as_json)
    # The story says all that the log would, and its errors are meant.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))

    def tell(news: story.News) -> None:
        if not as_json:
            invocation.clear_progress()
            long_output.print_lines(_lines(news))

    try:
        outcome = story.play(invocation.control, tell)
    finally:
        invocation.clear_progress()
    if as_json:
        output.print_json(outcome)
    invocation.exit(outcome.exit_code)


def _lines(news: story.News) -> list[str]:
    if isinstance(news, str):
        return news.split("\n")
    when = past_text.Times(change.at for change in news)
    return [f"   {line}" for line in past_text.change_lines(news, when, folded=True)]
