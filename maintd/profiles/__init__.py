"""What an application's tables mean. The profile follows from the stored schema, never from a version number."""

from pathlib import Path

from maintd.config import discovery
from maintd.model import Definition
from maintd.profiles.base import Profile
from maintd.profiles.hermes.profile import HermesProfile
from maintd.profiles.sessions import Sessions
from maintd.sqlite.schema import Schema

__all__ = ["Profile", "detect", "every_own_backup", "of_file", "sessions_of"]


def detect(schema: Schema) -> Profile:
    return HermesProfile() if HermesProfile.recognises(schema) else Profile()


def sessions_of(schema: Schema) -> Sessions | None:
    """None also where a table is gone that they lie in."""
    profile = detect(schema)
    return profile.sessions if all(table in schema for table in profile.counted) else None


def of_file(path: Path, known: list[Definition]) -> Profile:
    """For a file that may be too far gone to show whose it is: by its last good schema, or else by its name."""
    return HermesProfile() if not known and path.name == discovery.STORE else detect(Schema(known))


def every_own_backup(path: Path) -> list[Path]:
    return of_file(path, []).own_backups(path)
