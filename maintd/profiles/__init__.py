"""What an application's tables mean. The profile follows from the stored schema, never from a version number."""

from pathlib import Path

from maintd.profiles.base import Profile
from maintd.profiles.hermes.profile import HermesProfile
from maintd.sqlite.schema import Schema

__all__ = ["Profile", "detect", "every_own_backup"]


def detect(schema: Schema) -> Profile:
    return HermesProfile() if HermesProfile.recognises(schema) else Profile()


def every_own_backup(path: Path) -> list[Path]:
    """For a file that is too far gone to show whose it is."""
    return HermesProfile().own_backups(path)
