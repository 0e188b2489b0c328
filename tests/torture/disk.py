"""A disk that promises only what POSIX does: a sync keeps that file's bytes, or that folder's entries, and no more."""

import math
import shutil
from collections import defaultdict
from dataclasses import dataclass, field

from tests.torture.forks import HarnessError

SECTOR_BYTES = 512
SURVIVORS = {"nothing": (0, 0), "names": (1, 0), "data": (0, 1), "half": (0.5, 0.5), "most": (0.9, 0.9)}
"""Of what was not synced: the chance that a change to a folder is kept, and that a change to a file is."""
_TORN_SHARE = 0.2


@dataclass(eq=False)
class _Node:
    content: bytes | dict
    """Before the first call: a file's bytes, or a folder's nodes by their names."""
    mode: int


@dataclass
class _Change:
    moment: int
    entries: list = field(default_factory=list)
    """Folders, names and nodes, with None for a name that goes. They last together or not at all."""
    file: _Node | None = None
    offset: int = 0
    data: bytes | None = None
    """None cuts the file at the offset."""
    synced_at: float = math.inf


def _scan(path):
    content = {child.name: _scan(child) for child in path.iterdir()} if path.is_dir() else path.read_bytes()
    return _Node(content, path.stat().st_mode & 0o777)


class _Contents(dict):
    def __missing__(self, node):
        self[node] = dict(node.content) if isinstance(node.content, dict) else bytearray(node.content)
        return self[node]

    def apply(self, change, lands=None):
        for folder, name, node in change.entries:
            self[folder].pop(name, None)
            if node:
                self[folder][name] = node
        if change.file:
            content, start, data = self[change.file], change.offset, change.data or b""
            end = start + len(data)
            content.extend(bytes(max(end - len(content), 0)))
            if change.data is None:
                del content[end:]
            for sector in range(start - start % SECTOR_BYTES, end, SECTOR_BYTES) if lands else ():
                if lands():
                    low, high = max(sector, start), min(sector + SECTOR_BYTES, end)
                    content[low:high] = data[low - start : high - start]
            if not lands:
                content[start:end] = data


class Disk:
    """It stands for the named folders of `root`. What they hold when it is made counts as synced."""

    def __init__(self, root, names):
        self._path, self._names = root, names
        self._root = _Node({name: _scan(root / name) for name in names}, 0)
        self._cache, self._changes, self._unsynced = _Contents(), [], defaultdict(list)
        self._written = {path: self._find(path) for name in names for path in (root / name).rglob("*")}

    def _find(self, path):
        node = self._root
        for name in path.relative_to(self._path).parts:
            node = node and self._cache[node].get(name)
        return node

    def _entry(self, path, node):
        return self._find(path.parent), path.name, node

    def follow(self, moment, call):
        node = self._find(call.path)
        if call.kind == "create" and node:
            return
        if not (node or (call.kind in ("create", "mkdir") and self._find(call.path.parent))):
            raise HarnessError(f"the recording has a {call.kind} of {call.path}, which the model lacks")
        change = _Change(moment)
        match call.kind:
            case "sync":
                for earlier in self._unsynced.pop(node, ()):
                    earlier.synced_at = min(earlier.synced_at, moment)
                return
            case "create" | "mkdir":
                change.entries = [
                    self._entry(call.path, _Node({}, 0o700) if call.kind == "mkdir" else _Node(b"", 0o600))
                ]
            case "unlink":
                change.entries = [self._entry(call.path, None)]
            case "link":
                change.entries = [self._entry(call.to, node)]
            case "rename":
                change.entries = [self._entry(call.path, None), self._entry(call.to, node)]
            case "write" | "truncate":
                change.file, change.data = node, call.data if call.kind == "write" else None
                change.offset = len(self._cache[node]) if call.offset is None else call.offset
        self._cache.apply(change)
        self._changes.append(change)
        for touched in [folder for folder, _, _ in change.entries] or [node]:
            self._unsynced[touched].append(change)

    def _walk(self, contents, node, path):
        for name, child in contents[node].items():
            yield path / name, child
            if isinstance(child.content, dict):
                yield from self._walk(contents, child, path / name)

    def differences(self, wanted):
        """Where the real files and the model differ. A `-shm` file is written through memory, unseen."""
        real = {path for name in self._names for path in (self._path / name, *(self._path / name).rglob("*"))}
        model = dict(self._walk(self._cache, self._root, self._path))
        files = (path for path in real & set(model) if path.is_file() and not path.name.endswith("-shm"))
        unequal = {path for path in files if path.read_bytes() != self._cache[model[path]]}
        return sorted(filter(wanted, unequal | (real ^ set(model))))

    def cut(self, moment, survivors, rng):
        """Make the real files what a power cut just before that moment could have left."""
        contents, (of_names, of_data) = _Contents(), SURVIVORS[survivors]
        for change in (change for change in self._changes if change.moment < moment):
            chance = of_data if change.file else of_names
            if change.synced_at < moment:
                contents.apply(change)
            elif rng.random() < chance:
                torn = chance < 1 and rng.random() < _TORN_SHARE
                contents.apply(change, (lambda: rng.random() < 0.5) if torn else None)
        left = dict(self._walk(contents, self._root, self._path))
        for path in [path for name in self._names for path in (self._path / name).rglob("*")]:
            if path not in left or left[path] is not self._written.get(path):  # the others keep their inodes
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        for path, node in left.items():
            path.mkdir(exist_ok=True) if isinstance(node.content, dict) else path.write_bytes(contents[node])
            path.chmod(node.mode)
        self._written = left
