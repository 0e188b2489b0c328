"""Replacing the off-site copies. Call it once the local ones are done, so that nothing old can be sent afterwards."""

import filecmp
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from shutil import rmtree

import msgspec

from maintd import files
from maintd.backups import catalog, container, offsite, provenance, timeline
from maintd.backups.catalog import Kind
from maintd.backups.offsite_points import RemoteChains
from maintd.backups.rclone import Remote
from maintd.errors import BadCopyError, BusyError, MaintdError
from maintd.forgetting import chains, copies
from maintd.forgetting.task import Task
from maintd.points import Chain, describe

NAME = "the remote"
_PATIENCE_S = 60.0


def erase(task: Task) -> None:
    target, control = task.visit.target, task.visit.control
    if not target.backup.offsite:
        return
    with task.trying(NAME):
        files.make_folder(timeline.log_of(target).folder, like=target.path)
        with _locked(task, target.backup_dir / f".{target.name}.offsite-lock"):
            for kind in offsite.KINDS:
                _erase_packed(task, kind)
        with _locked(task, timeline.log_of(target).side_file("offsite-lock")):
            remote = RemoteChains(target, control)
            for chain in reversed(remote.listed()):
                with task.trying(f"off-site {chain.path.name}"):
                    _replace_chain(task, remote, chain)


@contextmanager
def _locked(task: Task, lock: Path) -> Iterator[None]:
    if (descriptor := files.wait_for_lock(lock, _PATIENCE_S, task.visit.target.path, task.visit.control.sleep)) is None:
        raise BusyError("Another maintd is sending copies there.")
    try:
        yield
    finally:
        os.close(descriptor)


def _erase_packed(task: Task, kind: Kind) -> None:
    visit, failures = task.visit, len(task.left)
    remote = offsite.remote_of(visit.target, visit.control)
    twins = {copy.path.name: copy for copy in catalog.backups(visit.target, kind) if str(copy.path) not in task.left}
    for copy in offsite.copies(visit.target, visit.control, kind):
        with task.trying(f"off-site {copy.name}"):
            try:
                _replace_packed(task, remote, copy, twins.get(copy.name))
            finally:
                visit.scratch(copy.name).unlink(missing_ok=True)
    if len(task.left) == failures:  # what a killed upload left, ours or rclone's own
        folder = f"{visit.target.name}/archives" if kind == "archive" else visit.target.name
        for name in remote.sizes(folder):
            if catalog.SUFFIX in name and name.endswith(files.PARTIAL):
                remote.delete(f"{folder}/{name}")


def _replace_packed(task: Task, remote: Remote, copy: offsite.RemoteCopy, twin: catalog.Backup | None) -> None:
    target, file = task.visit.target, offsite.fetch(task.visit, copy)
    manifest = container.read_manifest(file)
    if twin and twin.manifest and twin.manifest.created_at == manifest.created_at:
        if not filecmp.cmp(file, twin.path, shallow=False):
            _send(task, remote, twin.path, copy.place)
            task.rewritten.append(f"off-site {copy.name}")
        file = twin.path
    elif not provenance.is_anothers(target, manifest.source) and copies.rewrite_packed(task, file):
        # This may be the only copy there is, so a proven one lies beside it while it is replaced.
        _send(task, remote, file, copy.place + files.PARTIAL)
        _send(task, remote, file, copy.place)
        task.rewritten.append(f"off-site {copy.name}")
    # Rotation knows a copy for ours by its size.
    ledger = target.backup_dir / f".{target.name}.offsite.json"
    with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeError):
        sent = msgspec.json.decode(ledger.read_bytes(), type=dict[str, int])
        if sent.get(copy.place) not in (None, offsite.UNCHECKED, files.size_of(file)):
            files.publish(ledger, msgspec.json.encode(sent | {copy.place: files.size_of(file)}), like=target.path)


def _send(task: Task, remote: Remote, file: Path, place: str) -> None:
    task.visit.control.step("sending off-site")
    remote.write(file, place)
    arrived = hashlib.sha256()
    for chunk in remote.read(place):
        arrived.update(chunk)
    with file.open("rb") as source:
        if hashlib.file_digest(source, "sha256").digest() != arrived.digest():
            raise MaintdError("Its replacement came back from the remote changed.")


def _replace_chain(task: Task, remote: RemoteChains, chain: Chain) -> None:
    visit, log = task.visit, timeline.log_of(task.visit.target)
    done = [] if str(log.folder) in task.left else [c for c in log.chains() if str(c.path) not in task.left]
    clean = {local.path.name: local for local in done}
    if chain.path.name in clean or not remote.segments(chain):
        return
    if twin := clean.get(chains.successor(chain).path.name):
        remote.put(twin, twin.sealed_files())
    elif not _is_superseded(task, remote, chain):
        fetched = _fetch(task, remote, chain)
        source = describe(next(fetched.points())).source
        if provenance.is_anothers(visit.target, source) or not chains.rewrite(task, fetched):
            return
        new = chains.successor(fetched)
        remote.put(new, new.sealed_files())
    remote.remove(chain.path.name)  # `put` has read its replacement back
    task.rewritten.append(f"off-site {chain.path.name}")


def _is_superseded(task: Task, remote: RemoteChains, chain: Chain) -> bool:
    """A run that was killed as it removed this chain has left any part of it, beside its whole successor."""
    names, new = remote.segments(chain).keys(), chains.successor(chain)
    if names <= remote.segments(new).keys():
        with suppress(BadCopyError):
            return bool(list(_fetch(task, remote, new).points()))
    return False


def _fetch(task: Task, remote: RemoteChains, chain: Chain) -> Chain:
    """Into a folder that holds nothing else."""
    fetched = replace(chain, path=task.visit.scratch("remote") / chain.path.name)
    rmtree(fetched.path.parent, ignore_errors=True)
    files.need_space(fetched.path, sum(remote.segments(chain).values()), "fetching the points")
    remote.get(chain, files.make_folder(fetched.path))
    return fetched
