"""What an application's tables mean. The profile follows from the stored schema, never from a version number."""

from pathlib import Path

from maintd.apps.base import App
from maintd.apps.hermes.app import HermesApp
from maintd.apps.sessions import Sessions
from maintd.config import discovery
from maintd.model import Definition
from maintd.sqlite.schema import Schema


def detect(schema: Schema) -> App:
    return HermesApp() if HermesApp.recognises(schema) else App()


def sessions_of(schema: Schema) -> Sessions | None:
    """None also where a table is gone that they lie in."""
    app = detect(schema)
    return app.sessions if all(table in schema for table in app.counted) else None


def of_file(path: Path, known: list[Definition]) -> App:
    """For a file that may be too far gone to show whose it is: by its last good schema, or else by its name."""
    return HermesApp() if not known and path.name == discovery.STORE else detect(Schema(known))
