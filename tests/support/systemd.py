"""A real, unprivileged systemd user manager in private namespaces, over a fake cgroup tree.

It has its own /run, processes and network, so it can neither see nor change the machine's services.
"""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import tools
from tests.support.daemon import wait_for

HOME = "/run/h"
SPAWNED_LOG, ENDED = "/run/u/spawned.log", "/run/u/spawned.ended"
NAMESPACES = ["--pid", "--mount", "--net", "--ipc", "--uts"]
AS_USER = [
    *("setpriv", "--reuid", "65534", "--regid", "65534", "--clear-groups", "env", "-i"),
    *("PATH=/usr/bin:/bin", f"HOME={HOME}", "XDG_RUNTIME_DIR=/run/u", "LANG=C.UTF-8"),
    f"SYSTEMD_UNIT_PATH={HOME}/.config/systemd/user:/run/units",
]
SCRIPT = r"""
set -e; [ $$ = 1 ]
mount -t tmpfs none /run; mount -t tmpfs none /sys/fs/cgroup
mkdir -p /run/systemd/system /run/u /run/h /run/units; C=/sys/fs/cgroup/systemd
for g in . init.scope app.slice{,/maintd.service,/app.service}; do
  mkdir -p $C/$g; ln -s /dev/null $C/$g/cgroup.procs
done
for unit in basic default; do printf '[Unit]\nDescription=stub\n' > /run/units/$unit.target; done
chown -hR 65534:65534 $C /run/u /run/h; chmod 700 /run/u
{expose}
"$@" &
wait
"""


def _expose():
    """Commands that let the test user reach the interpreter and the checkout when they lie in a private folder."""
    needed = {Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), Path(__file__).parents[2]}
    closed = {
        path: private[-1]
        for path in sorted(needed)
        if (private := [parent for parent in path.parents if not parent.stat().st_mode & 0o001])
    }
    lines = [f"mkdir /run/kept{n}; mount --bind '{path}' /run/kept{n}" for n, path in enumerate(closed)]
    lines += [f"mount -t tmpfs -o mode=755 none '{folder}'" for folder in set(closed.values())]
    lines += [f"mkdir -p '{path}'; mount --bind /run/kept{n} '{path}'" for n, path in enumerate(closed)]
    return "\n".join(lines)


class Systemd:
    def __enter__(self):
        manager = tools.require("systemd")
        for name in ("systemctl", "unshare", "nsenter", "setpriv"):
            tools.require(name)
        if os.geteuid() != 0 or subprocess.run(["unshare", *NAMESPACES, "--fork", "true"]).returncode:
            tools.unavailable("a private systemd needs root, and the right to make namespaces")
        unshare = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc", "--propagation", "private"]
        script = SCRIPT.replace("{expose}", _expose())
        command = [*unshare, "bash", "-c", script, "rig", *AS_USER, manager, "--user"]
        self._process = subprocess.Popen(command, cwd="/", umask=0o022)
        try:
            children = Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children")
            self._pid = wait_for(lambda: children.read_text().strip())
            # This socket exists only in there, so nothing is run before the private /run is in place.
            wait_for(self.outside("/run/u/systemd/private").exists)
        except BaseException:
            self.__exit__()
            raise
        return self

    def outside(self, path):
        """A path in there, as the test reaches it."""
        return Path(f"/proc/{self._pid}/root{path}")

    def run(self, *command, check=True):
        enter = ["nsenter", "--target", self._pid, *NAMESPACES]
        done = subprocess.run([*enter, *AS_USER, *map(str, command)], capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def spawn(self, *command):
        """Start a program in there, which ends with the namespace."""
        self.run("sh", "-c", f'("$@"; touch {ENDED}) >>{SPAWNED_LOG} 2>&1 &', "spawn", *command)

    def wait_for_servers(self, *ports):
        """Fails as soon as a spawned program has ended."""
        for port in ports:
            script = f"until : </dev/tcp/127.0.0.1/{port}; do [ -e {ENDED} ] && exit 1; sleep .1; done"
            failed = self.run("timeout", "30", "bash", "-c", script, check=False).returncode
            assert not failed, f"nothing listens on port {port}:\n{self.outside(SPAWNED_LOG).read_text()}"

    def linger(self):
        """There is no logind in there, so a private mount shows what it would have written."""
        script = "mount -t tmpfs none /var/lib/systemd; cd /var/lib/systemd; mkdir linger; touch linger/$(id -nu 65534)"
        subprocess.run(["nsenter", "--target", self._pid, "--mount", "sh", "-ec", script], check=True, umask=0o022)

    def start_loopback(self):
        """The private network has nothing else, and even this starts switched off."""
        switch_on = (
            "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"
        )
        subprocess.run(["nsenter", "--target", self._pid, "--net", sys.executable, "-c", switch_on], check=True)

    def write(self, path, data):
        self.run("install", "-D", "-m", "600", "/dev/null", path)
        self.outside(path).write_bytes(data)

    def show(self, name):
        return self.run("systemctl", "--user", "show", "--value", "-p", name, "maintd").stdout.strip()

    def __exit__(self, *error):
        self._process.kill()
        self._process.wait()
