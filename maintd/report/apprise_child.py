"""The process that `delivery.send` starts: a request on standard input, a line for each URL as soon as it is done."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import apprise


def _service(url: str, asset: apprise.AppriseAsset) -> apprise.Apprise | None:
    """None if Apprise does not understand the URL."""
    with suppress(Exception):  # whatever a plugin's parser makes of this URL, the others must be served
        if plugin := apprise.Apprise.instantiate(url, asset=asset):
            if plugin.overflow_mode == apprise.OverflowMode.UPSTREAM:  # which leaves a long message to be refused
                plugin.overflow_mode = apprise.OverflowMode.SPLIT
            return apprise.Apprise(plugin, asset=asset)
    return None


def main() -> None:
    request = json.load(sys.stdin)
    asset = apprise.AppriseAsset(app_id="maintd", app_desc="maintd", async_mode=False)
    services = [_service(url, asset) for url in request["urls"]]

    def deliver(number: int) -> None:
        if (service := services[number]) is None:
            word = "invalid"
        elif request["message"] is None:
            word = "valid"
        else:
            sent = service.notify(**request["message"], body_format=apprise.NotifyFormat.TEXT)
            word = "sent" if sent else "failed"
        os.write(sys.stdout.fileno(), f"{number} {word}\n".encode())

    # A thread each, so that those that hang keep no other waiting.
    with ThreadPoolExecutor(len(services)) as pool:
        pool.map(deliver, range(len(services)))


if __name__ == "__main__":
    main()
