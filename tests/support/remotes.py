"""Real rclone servers on loopback, and the addresses that reach them."""

import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyrage
import pytest

from tests.support.tools import require, unavailable

SECRET = "s3cr3t-of-the-test"
START_S = 20


@dataclass
class Served:
    address: str
    folder: Path
    """Where the server keeps what is written to that address."""

    def names(self, under=""):
        """Of the backups, or of the copies in that folder of a repository."""
        return sorted(path.name for path in self.folder.glob(f"*/{under}/*.zst"))

    def file(self, name):
        (found,) = self.folder.glob(f"*/{name}")
        return found


def put_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{require('rclone').parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in [name for name in os.environ if name.startswith(("AWS_", "RCLONE_", "SSH_AUTH"))]:
        monkeypatch.delenv(name)


def age_key(file):
    """Writes a new secret key there, and returns the public one."""
    secret = pyrage.x25519.Identity.generate()
    file.write_text(f"{secret}\n")
    return str(secret.to_public())


def s3_address(port, secret=SECRET):
    keys = f"env_auth=false,access_key_id=tester,secret_access_key={secret}"
    return f":s3,provider=Rclone,{keys},endpoint='http://127.0.0.1:{port}':bucket/copies"


def rclone_that_serves(protocol):
    rclone = require("rclone")
    offered = subprocess.run([rclone, "serve", "--help"], capture_output=True, text=True).stdout
    if not re.search(rf"(?m)^ +{protocol} ", offered):
        unavailable(f"{rclone} is too old for `rclone serve {protocol}`; run .ci/install-programs")
    return rclone


@contextmanager
def serving(protocol, root):
    rclone = rclone_that_serves(protocol)
    (root / "bucket").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    if protocol == "s3":
        options, address = ["--auth-key", f"tester,{SECRET}"], s3_address(port)
    else:
        hidden = subprocess.run([rclone, "obscure", SECRET], capture_output=True, text=True, check=True).stdout.strip()
        options = ["--user", "tester", "--pass", SECRET, "--authorized-keys", ""]
        address = f":sftp,host=127.0.0.1,port={port},user=tester,pass={hidden}:bucket/copies"
    # The server caches listings, so change its files only through it. With --dir-cache-time=0s it spins on a core.
    command = [rclone, "serve", protocol, root, "--addr", f"127.0.0.1:{port}", *options]
    command += ["--cache-dir", root.parent / "rclone-cache"]
    with (root.parent / "rclone.log").open("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            _wait_until_listening(server, port, Path(log.name))
            yield Served(address, root / "bucket" / "copies")
        finally:
            server.kill()


def _wait_until_listening(server, port, log):
    deadline = time.monotonic() + START_S
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    pytest.fail(f"rclone did not start to serve:\n{log.read_text()}")
