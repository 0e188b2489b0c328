"""What an application's tables mean. The profile follows from the stored schema, never from a version number."""

from pathlib import Path
from typing import TYPE_CHECKING

from maintd.apps.base import App
from maintd.apps.hermes.app import HermesApp
from maintd.apps.sessions import Sessions
from maintd.config import discovery
from maintd.model import Definition
from maintd.sqlite.schema import Schema

if TYPE_CHECKING:  # imported on use, as it loads a YAML library
    from maintd.apps.hermes.registering import ServerEntry


def detect(schema: Schema) -> App:
    return HermesApp() if HermesApp.recognises(schema) else App()


def sessions_of(schema: Schema) -> Sessions | None:
    """None also where a table is gone that they lie in."""
    app = detect(schema)
    return app.sessions if all(table in schema for table in app.counted) else None


def of_file(path: Path, known: list[Definition]) -> App:
    """For a file that may be too far gone to show whose it is: by its last good schema, or else by its name."""
    return HermesApp() if not known and path.name == discovery.STORE else detect(Schema(known))


def server_entry(
    path: Path, known: list[Definition], command: list[str], environment: dict[str, str]
) -> "ServerEntry | None":
    """What tells the application's agent of our MCP server. None if it has no agent."""
    from maintd.apps.hermes.registering import ServerEntry

    return ServerEntry(path, command, environment) if isinstance(of_file(path, known), HermesApp) else None
