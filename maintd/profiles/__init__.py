"""What an application's tables mean. The profile follows from the stored schema, never from a version number."""

from maintd.profiles.base import Profile
from maintd.profiles.hermes.profile import HermesProfile
from maintd.sqlite.schema import Schema

__all__ = ["Profile", "detect"]


def detect(schema: Schema) -> Profile:
    return HermesProfile() if HermesProfile.recognises(schema) else Profile()
