"""The process that `delivery.send` starts: a request on standard input, a line for each URL as soon as it is done."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import apprise


def main() -> None:
    request = json.load(sys.stdin)
    asset = apprise.AppriseAsset(app_id="maintd", app_desc="maintd", async_mode=False)
    services = [apprise.Apprise(asset=asset) for _ in request["urls"]]
    understood = [service.add(url) for service, url in zip(services, request["urls"], strict=True)]

    def deliver(number: int) -> None:
        if not understood[number]:
            word = "invalid"
        elif request["message"] is None:
            word = "valid"
        else:
            sent = services[number].notify(**request["message"], body_format=apprise.NotifyFormat.TEXT)
            word = "sent" if sent else "failed"
        os.write(sys.stdout.fileno(), f"{number} {word}\n".encode())

    with ThreadPoolExecutor(8) as pool:
        pool.map(deliver, range(len(services)))


if __name__ == "__main__":
    main()
