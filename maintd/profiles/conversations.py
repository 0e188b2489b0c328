"""What `diff` and `undelete` ask of an application that keeps its history in sessions."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from maintd.sqlite.connection import Connection


class Session(Struct, frozen=True):
    id: str
    title: str
    messages: int
    """How many were added or removed."""


class SessionChanges(Struct):
    added: list[Session]
    removed: list[Session]
    shortened: list[Session]


class Conversations(Protocol):
    def changes(self, connection: Connection, before: str, after: str) -> SessionChanges:
        """Between two attached databases."""

    def tables(self, connection: Connection) -> list[str]:
        """Those whose rows come back with a session."""

    def deleted(self, lost: Connection, live: str, left_at: Mapping[str, Mapping[int, int]]) -> dict[str, int]:
        """The sessions of which `lost` has rows, parents first, each with the number of its messages there.

        Afterwards `lost` holds each of them whole, for `Sessions.gather`. `left_at` orders the deletions.
        """
