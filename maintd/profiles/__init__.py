"""What an application's tables mean. The profile follows from the stored schema, never from a version number."""

from pathlib import Path

from maintd.config import discovery
from maintd.model import Definition
from maintd.profiles.base import Profile
from maintd.profiles.conversations import Conversations
from maintd.profiles.hermes.conversations import HermesConversations
from maintd.profiles.hermes.profile import HermesProfile
from maintd.sqlite.schema import Schema

__all__ = ["Profile", "conversations_of", "detect", "every_own_backup", "of_file"]


def detect(schema: Schema) -> Profile:
    return HermesProfile() if HermesProfile.recognises(schema) else Profile()


def conversations_of(schema: Schema) -> Conversations | None:
    is_whole = all(table in schema for table in HermesProfile.counted)
    return HermesConversations() if is_whole and HermesProfile.recognises(schema) else None


def of_file(path: Path, known: list[Definition]) -> Profile:
    """For a file that may be too far gone to show whose it is: by its last good schema, or else by its name."""
    return HermesProfile() if not known and path.name == discovery.STORE else detect(Schema(known))


def every_own_backup(path: Path) -> list[Path]:
    return of_file(path, []).own_backups(path)
