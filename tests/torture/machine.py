"""What this machine lets the harness do."""

import os
import shutil
import subprocess
import sys

OWN_MOUNTS = ["unshare", "--mount", "--propagation", "private", *([] if os.geteuid() == 0 else ["--map-root-user"])]
OWN_PROCESSES = [*OWN_MOUNTS, "--pid", "--kill-child", "--mount-proc"]
"""maintd looks at every process for holders, which is a third of what a run on a small store costs."""
REASONS = {
    "mount": "a full disk needs a private mount namespace",
    "strace": "I/O errors and power cuts need strace, able to attach",
}


def allows(need):
    if need in ("mount", "processes"):
        command = [*(OWN_MOUNTS if need == "mount" else OWN_PROCESSES), "mount", "-t", "tmpfs", "none", "/tmp"]
        return bool(shutil.which("unshare")) and subprocess.run(command, capture_output=True).returncode == 0
    if not shutil.which("strace"):
        return False
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as child:
        command = ["strace", "-o", os.devnull, "-p", str(child.pid)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
            attached = "attached" in tracer.stderr.readline()
            child.stdin.close()
    return attached
