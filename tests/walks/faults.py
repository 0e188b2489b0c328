"""Faults that maintd once had, put back to show that the walks notice. Each lasts until the process ends."""

from maintd.base import clock
from maintd.forget import checking, copies
from maintd.health import loss
from maintd.past import deleted, stories
from maintd.repository.repository import Repository

FAULTS = {}


def fault(function):
    FAULTS[function.__name__] = function
    return function


@fault
def trusting_reused_keys():
    """`undelete` puts a deleted chat's messages into a stranger's chat."""
    stories.Stories.judge = lambda *_, **__: None


@fault
def refilling_the_outbox():
    """`undelete` sends mail again."""
    deleted._Search._is_a_queue = lambda *_: False


@fault
def forgetting_only_the_database():
    """`forget` exits 0 with the text still in the copies."""
    copies.erase_here = lambda *_: None
    checking.Search.copies = lambda *_: None


@fault
def deaf_to_lost_rows():
    """A table loses most of its rows, and the last backup from before rotates away."""
    loss.falls = lambda *_: {}


@fault
def preferring_old_points():
    """A time picks an older point over a newer backup."""
    Repository._is_later = lambda *_: True


@fault
def trusting_the_clock():
    """A clock that has jumped ahead prunes what is not old."""
    clock.following = lambda before, after: after
