"""Which sessions make up the conversation. Its parts may lie in different copies, and in none but those."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from maintd import apps
from maintd.base import files
from maintd.config.settings import Target
from maintd.forget import places, remote
from maintd.forget.task import Task
from maintd.past.row_versions import heaps
from maintd.points import Chain
from maintd.repository import catalog, elsewhere, offsite, sources, timeline
from maintd.rows.contents import Scan
from maintd.sqlite.connection import Connection, open_frozen, quote
from maintd.sqlite.schema import Schema

_NOTE = "forgotten.json"


@dataclass
class Survey:
    sessions: list[str] = field(default_factory=list)
    """Empty if nothing knows of the session."""
    holders: list[str] = field(default_factory=list)
    titles: dict[str, str] = field(default_factory=dict)
    """The newest that each had. They are for the question alone."""
    unread: dict[str, str] = field(default_factory=dict)


def survey(task: Task, session: str) -> Survey:
    """Only reads. `task` is used up."""
    visit, conversation, found = task.visit, task.application.conversation(session), Survey()

    def look(name: str, copy: Connection, reading: Scan = quote) -> None:
        held, has_sessions = conversation.held_by(copy), apps.sessions_of(Schema.read(copy))
        titles = task.application.titles(copy, reading)
        found.titles = {id: titles[id] for id in held if titles.get(id)} | found.titles
        if (held or (has_sessions and task.application.holds_messages(copy, session))) and name not in found.holders:
            found.holders.append(name)

    def look_through(copies: Iterable[sources.Copy], chains: Iterable[Chain], prefix: str = "") -> None:
        for copy in copies:
            name = prefix + (str(copy.parent) if isinstance(copy, Path) else sources.name_of(copy))
            with task.trying(name):
                origin = sources.open_copy(visit, copy, visit.scratch("copy.db"))
                with closing(open_frozen(origin.plain)) as opened:
                    look(name, opened)
        for chain in chains:
            with task.trying(prefix + chain.path.name):
                for heap, reading in heaps(visit, chain):
                    look(prefix + chain.path.name, heap, reading)

    with visit.db.read() as reader:
        look(str(visit.target.path), reader)
    visit.reopen()  # the copies can take long, and need no connection
    for target in places.of(visit.target):
        look_through(_local(target), reversed(timeline.log_of(target).chains()))
    with task.trying(remote.NAME):
        copies = [copy for kind in offsite.KINDS for copy in sources.find(visit, kind, places=["offsite"])]
        look_through(copies, elsewhere.chains(visit), "off-site ")
    earlier = _noted(visit.target).get(session, [])
    if found.holders or earlier:
        found.sessions = list(dict.fromkeys([*earlier, *conversation.members()]))
    found.unread = task.left
    return found


def _local(target: Target) -> Iterator[sources.Copy]:
    for kind in offsite.KINDS:
        yield from catalog.backups(target, kind)
    for folder in reversed(places.raw_folders(target)):
        if files.size_of(folder / target.path.name):
            yield folder / target.path.name


def _noted(target: Target) -> dict[str, list[str]]:
    with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode((target.state_dir / _NOTE).read_bytes(), type=dict[str, list[str]])
    return {}


def note(target: Target, session: str, sessions: list[str]) -> None:
    """Before the first deletion: once the rows are gone, nothing else says what a second run has to finish."""
    noted = _noted(target) | {session: sessions}
    files.publish(files.make_folder(target.state_dir) / _NOTE, msgspec.json.encode(noted))
