"""Talking to the systemd that started us, if one did."""

import os
import socket
from contextlib import suppress

_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class Notifier:
    def __init__(self) -> None:
        self.handover = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        """What a program that takes our place, in this process, must find in its environment."""
        # Taken out of the environment, or rclone in a child would report as the service.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        is_ours = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.watchdog_s = int(microseconds) / 1e6 if is_ours and microseconds.isdecimal() else None

    def send(self, *assignments: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(0.2)
                message = "\n".join(assignment.replace("\n", " ") for assignment in assignments)
                channel.sendto(message.encode(errors="replace"), self._address)
