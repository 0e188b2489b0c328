"""What salvage can know about Hermes."""

from maintd.profiles.recovery import Recovery


class HermesRecovery(Recovery):
    pass
