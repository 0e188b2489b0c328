"""What processes did to files, as strace saw it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_NAMING = r"/^(open|mkdir|rmdir|unlink|rename|link)(at2?)?$"
_CALLS = f"write,pwrite64,ftruncate,truncate,fsync,fdatasync,{_NAMING},/^clone"
_LINE = re.compile(r"(\d+)\.(\d+) (\w+)\(")
_NAME = re.compile(r'(?:<([^>]*)>, )?"([^"]*)"')
_DESCRIPTOR = re.compile(r"\d+<([^>]*)>(\(deleted)?")


@dataclass(frozen=True)
class Call:
    time_ns: int
    kind: str
    """create, mkdir, unlink, rename, link, write, truncate or sync."""
    path: Path
    to: Path | None = None
    data: bytes = b""
    offset: int | None = None
    """A write without one appends. For `truncate` it is the length."""


def command(folder):
    """A prefix. It leaves a file for each thread, and stops a process only at the calls that are wanted."""
    style = ["-qq", "-y", "-xx", "-s", "16000000", "--absolute-timestamps=format:unix,precision:ns", "--signal=none"]
    return ["strace", "-ff", "--seccomp-bpf", "-o", folder / "calls", *style, f"--trace={_CALLS}"]


def take(folder, pid, wanted):
    """The calls of a process that has ended and of its threads, on the paths that are `wanted`. Removes their files."""
    file, calls, threads = folder / f"calls.{pid}", [], []
    with file.open() as lines:
        for line in lines:
            start, (arguments, _, result) = _LINE.match(line), line.rpartition(" = ")
            if not (start and result[0].isdigit()):
                continue
            if start[3].startswith("clone"):
                threads.append(int(result))
            else:
                time_ns, arguments = int(start[1] + start[2]), arguments[start.end() :].rstrip(") ")
                calls += (Call(time_ns, *call) for call in _parse(start[3], arguments, result, wanted))
    file.unlink()
    return calls + [call for thread in threads for call in take(folder, thread, wanted)]


def _bytes(text):
    return bytes.fromhex(text.replace("\\x", ""))


def _path(*parts):
    return Path(*(os.fsdecode(_bytes(part)) for part in parts))


def _parse(name, arguments, result, wanted):
    if name.startswith("open"):
        if "O_CREAT" in arguments and wanted(path := _path(_DESCRIPTOR.match(result)[1])):
            yield "create", path
            if "O_TRUNC" in arguments:
                yield "truncate", path, None, b"", 0
    elif name in ("write", "pwrite64", "ftruncate", "fsync", "fdatasync"):
        descriptor = _DESCRIPTOR.match(arguments)
        if descriptor[2] or not wanted(path := _path(descriptor[1])):
            return
        last = arguments.rpartition(" ")[2]
        if name == "ftruncate":
            yield "truncate", path, None, b"", int(last)
        elif name.endswith("sync"):
            yield "sync", path
        else:
            data = _bytes(arguments.split('"')[1])[: int(result)]
            yield "write", path, None, data, None if name == "write" else int(last)
    else:
        paths = [_path(*parts) for parts in _NAME.findall(arguments)]
        if not all(map(wanted, paths)):
            return
        if name == "truncate":
            yield name, *paths, None, b"", int(arguments.rpartition(" ")[2])
        else:
            yield re.sub("at2?$", "", name).replace("rmdir", "unlink"), *paths
