"""Bringing the application's other files back: with a whole store, one by one, and for `undo`."""

import os
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from maintd.base import files, units
from maintd.config.discovery import known
from maintd.config.discovery.other_files import rules_for
from maintd.errors import BadCopyError, Exit, MaintdError, NotHeldError, UsageError
from maintd.model import JobResult, Status
from maintd.repository import bundle, file_lists
from maintd.repository.app_folder import listing, shown
from maintd.repository.bundle import Entry
from maintd.repository.copy import BEFORE_UPGRADE, Copy
from maintd.repository.file_lists import FileList
from maintd.restore import undo
from maintd.restore.file_writing import KEPT, NEVER_SENT, Writing
from maintd.state import Undo
from maintd.visit import Visit, confirm


def _folder_of(visit: Visit, inside: str) -> Path | None:
    """The application's, as seen from where the database lies now. A list cannot name any other place."""
    place = visit.target.path.parent
    if not inside:
        linked = rules_for(visit.target, visit.record.schema).folder
        return place if place.is_relative_to(linked) else linked
    usual = [one.inside for one in known.applications().values() if one.inside]
    depth = len(Path(inside).parts)
    if any(len(Path(one).parts) == depth and Path(inside).match(one) for one in usual) and place.match(inside):
        return place.parents[depth - 1]
    return None


def _placed(visit: Visit, found: FileList) -> tuple[Path, list[Entry], list[str]]:
    """The folder, the entries by their names in it, and the names of those that have no place here."""
    if folder := _folder_of(visit, found.inside):
        return folder, found.entries, []
    start = f"{found.inside}/"
    beside = [replace(one, name=one.name.removeprefix(start)) for one in found.entries if one.name.startswith(start)]
    others = [one.name for one in found.entries if one.type != "folder" and not one.name.startswith(start)]
    return visit.target.path.parent, beside, others


def _lists(visit: Visit, *, ask_remote: bool) -> list[Copy]:
    repository = visit.repository
    return repository.copies("files", offsite=True) if ask_remote else repository.known("files")


def _sentences(writing: Writing, *, done: bool) -> str:
    missing = sorted({*writing.written} - {*writing.replaced}) if done else writing.missing_names
    replaced = writing.replaced if done else [entry.name for entry in writing.differing]
    said = ""
    if missing:
        said += f" {'Put' if done else 'It puts'} back {units.count(len(missing), 'missing file')}: {listing(missing)}."
    if replaced:
        said += f" {'Replaced' if done else 'It replaces'} {units.count(len(replaced), 'file')}: {listing(replaced)}."
    if writing.newer_logins:
        said += f" These logins are newer than the copy's, and stay: {listing(writing.newer_logins)}."
    by_reason = defaultdict(list)
    for name, reason in writing.failed.items():
        by_reason[reason].append(name)
    for reason, names in list(by_reason.items())[:8]:
        said += f" Not brought back, since {reason}: {listing(names, 20)}."
    if NEVER_SENT in by_reason:
        said += " Set those up again. `maintd config offsite REMOTE` encrypts the copies, keys included."
    return said


def _report(writing: Writing, result: JobResult, *, done: bool) -> JobResult:
    result.summary += _sentences(writing, done=done)
    planned = len(writing.missing_names) + len(writing.differing)
    result.figures["files_restored"] = len(writing.written) if done else planned
    result.figures["files_not_restored"] = sorted(map(shown, writing.failed))
    if writing.failed:
        result.status, result.exit_code = Status.FAILED, Exit.FAILED
    return result


def _is_on_record(visit: Visit, writing: Writing) -> bool:
    """Whether the same restore was cut off, having kept all that is still to be replaced."""
    last = visit.record.undo
    kept = visit.repository.raw_file(last.files) if last else None
    if not (kept and kept.exists() and writing.differing):
        return False
    return {entry.name for entry in writing.differing} <= _writing_of_kept(visit, kept).same


class WithStore:
    """The files that come with a whole store. Nothing that goes wrong with them keeps the store from coming back."""

    def __init__(self, visit: Visit, origin: Copy | None) -> None:
        """With no `origin`, none comes."""
        self._visit = visit
        self._writing: Writing | None = None
        self._trouble = ""
        self._caveat = ""
        try:
            if origin:
                self._look(origin)
        except (MaintdError, OSError) as error:
            self._fail(error)

    def _look(self, origin: Copy) -> None:
        visit, repository = self._visit, self._visit.repository
        # Until its first backup, a machine that has taken over from a lost one has only that one's lists.
        has_taken_over = bool(origin.offsite or (repository.identity and repository.identity.follows))
        is_from_afar = bool(origin.offsite and origin.inherited) or (has_taken_over and not repository.known("backup"))
        copies = _lists(visit, ask_remote=visit.target.access.only_offsite or is_from_afar)
        exact = next(file_lists.up_to(repository, copies, origin), None)
        found = exact or next(file_lists.opened(repository, reversed(copies)), None)
        passed_over = [repository.unreadable.pop(copy.name) for copy in copies if copy.name in repository.unreadable]
        if found is None:
            if passed_over:
                raise BadCopyError(passed_over[0])
            return
        if passed_over or not exact:
            self._caveat = f" The files are those of {units.when(found.copy.taken_at)}."
        # What maintd keeps unasked has no files of its own moment, only those of the backup before.
        is_snapshot = origin.label not in (None, BEFORE_UPGRADE)
        is_its_own = exact is not None and exact.copy.serial == origin.serial
        if is_snapshot and not is_its_own and (exact or passed_over):
            self._trouble = " ".join(
                [" The snapshot's own files cannot be read, so none is replaced.", *passed_over[:1]]
            )
        folder, entries, homeless = _placed(visit, found)
        self._writing = Writing(visit, folder, entries, replacing=is_snapshot and is_its_own)
        self._writing.failed |= dict.fromkeys(homeless, f"the database no longer lies in a folder {found.inside}")

    def _fail(self, error: MaintdError | OSError) -> None:
        self._visit.control.check()
        self._writing, self._trouble = None, f" The application's other files were not brought back. {error}"

    @property
    def plan(self) -> str:
        return (_sentences(self._writing, done=False) if self._writing else "") + self._trouble

    def write(self) -> None:
        """While the application is stopped, and once the store's own undo is on record."""
        try:
            if self._writing:
                self._writing = self._writing.again()  # the application may have written as it stopped
                if not _is_on_record(self._visit, self._writing) and (
                    kept := self._writing.keep_replaced(always=False)
                ):
                    undo.add_files(self._visit, kept)
                self._writing.write()
        except (MaintdError, OSError) as error:
            self._fail(error)

    def report(self, result: JobResult) -> JobResult:
        if self._writing:
            _report(self._writing, result, done=not self._visit.dry_run)
            result.summary += self._caveat if result.figures["files_restored"] else ""
        if self._trouble:
            result.summary += self._trouble
            result.status, result.exit_code = Status.FAILED, Exit.FAILED
        return result


def _limit(visit: Visit, wanted: str | None) -> Copy | datetime | None:
    if wanted is None:
        return None
    if copy := next(iter(visit.repository.named(wanted)), None):
        return copy
    return visit.repository.moment(wanted)


def _name_in(folder: Path, path: Path) -> str | None:
    """A path is taken from the working folder if that leads into the application's, and else from there."""
    absolute = Path(os.path.abspath(path))  # noqa: PTH100 (it takes out `..`)
    real = Path(os.path.realpath(absolute.parent)) / absolute.name
    for meant in (absolute, real, Path(os.path.realpath(absolute)), Path(os.path.normpath(folder / path))):
        if meant.is_relative_to(folder):
            return str(meant.relative_to(folder))
    return None


def _chosen(visit: Visit, found: FileList, paths: Sequence[Path]) -> tuple[Path, dict[Path, list[Entry]]]:
    """For each path, its entries, and those of the folders above it."""
    folder, entries, _ = _placed(visit, found)
    chosen = {}
    for path in paths:
        name = _name_in(folder, path)
        if name is None:
            raise UsageError(f"{path} does not lie in the application's folder, {folder}.", "Nothing was changed.")
        if folder / name in (visit.target.path, *visit.target.others):
            raise UsageError(f"{path} is a database with copies of its own.", "Give it to --db, and not to --file.")
        own = [one for one in entries if name in (".", one.name) or one.name.startswith(f"{name}/")]
        above = [one for one in entries if one.type == "folder" and name.startswith(f"{one.name}/")]
        chosen[path] = [*above, *own] if own else []
    return folder, chosen


def restore(visit: Visit, paths: Sequence[Path], wanted: str | None, *, yes: bool) -> JobResult:
    """Some files or folders, and nothing else. With no time or name, from the newest list that has them all."""
    repository, limit = visit.repository, _limit(visit, wanted)
    lacking, when = list(paths), f" at {wanted}" if limit else ""
    is_from_afar = visit.target.access.only_offsite or (isinstance(limit, Copy) and limit.inherited and limit.offsite)
    for ask_remote in (True,) if is_from_afar else (False, True):
        copies = _lists(visit, ask_remote=ask_remote)
        for found in islice(file_lists.up_to(repository, copies, limit), 1 if limit else None):
            folder, chosen = _chosen(visit, found, paths)
            lacking = [path for path, entries in chosen.items() if not entries]
            if not lacking:
                entries = {entry.name: entry for its_entries in chosen.values() for entry in its_entries}
                writing = Writing(visit, folder, entries.values(), replacing=True)
                return _write_alone(visit, writing, f"the files of {units.when(found.copy.taken_at)}", yes)
    if not copies:
        raise NotHeldError(
            f"No other files of {visit.target.name} have been saved.",
            "Name them with `files` in its [[database]], and run `maintd run-now backup`.",
        )
    first = units.when(copies[-1].taken_at)
    raise NotHeldError(
        f"No copy has {listing(map(str, lacking))}{when}. Files are kept from {first}.{repository.caveat()}",
        "Nothing was changed. `maintd backups list` shows when they were saved.",
    )


def _write_alone(visit: Visit, writing: Writing, title: str, yes: bool, own_bundle: Path | None = None) -> JobResult:
    for name in writing.newer_logins:
        writing.failed[name] = "a login that is newer is never replaced (move it away first if you mean that)"
    writing.newer_logins = []
    if not (writing.missing or writing.differing or writing.failed):
        summary = f"Nothing differs from {title}. Give --at an earlier time for an earlier version."
        return JobResult(status=Status.SKIPPED, summary=summary + visit.repository.caveat())
    if writing.differing:
        confirm(visit, f"This goes back to {title}.{_sentences(writing, done=False)}", yes)
    if visit.dry_run:
        return _report(writing, JobResult(summary=f"Would go back to {title}."), done=False)
    last = visit.record.undo
    goes_on = last is not None and last.command == undo.FILES_RESTORED and _is_on_record(visit, writing)
    if not goes_on and (kept := writing.keep_replaced(always=True)):
        undo.offer_files(visit, kept)
    writing.write(own_bundle)
    result = _report(writing, JobResult(summary=f"From {title}:{visit.repository.caveat()}"), done=True)
    if writing.written:
        result.summary += " `maintd undo` takes that back."
    return result


def kept_at(visit: Visit, wanted: str | Path | None) -> Path | None:
    """The bundle of replaced files that a name or a path stands for."""
    for copy in visit.repository.local("raw") if wanted else ():
        kept = copy.file / KEPT
        if copy.name.startswith("files-") and str(wanted) in (copy.name, str(copy.file), str(kept)):
            return kept
    return None


def _writing_of_kept(visit: Visit, kept: Path) -> Writing:
    lists = _lists(visit, ask_remote=False)
    inside = next((copy.manifest.inside for copy in lists if copy.manifest), "")
    folder = _folder_of(visit, inside) or visit.target.path.parent
    return Writing(visit, folder, bundle.entries(kept), replacing=True)


def _own_copy(visit: Visit, kept: Path) -> Path:
    """Keeping one more may rotate this one away."""
    own = visit.scratch("kept.db")
    own.unlink(missing_ok=True)
    files.copy(kept, own)
    return own


def restore_kept(visit: Visit, kept: Path, *, yes: bool) -> JobResult:
    writing = _writing_of_kept(visit, kept)
    return _write_alone(visit, writing, f"the files in {kept.parent.name}", yes, _own_copy(visit, kept))


class TakingBack:
    """The files that a restore replaced, if it did."""

    def __init__(self, visit: Visit, last: Undo) -> None:
        self._visit = visit
        self._kept = visit.repository.raw_file(last.files)
        self._is_lost = bool(last.files) and not (self._kept and self._kept.exists())
        self._kept = None if self._is_lost else self._kept
        self._writing = _writing_of_kept(visit, self._kept) if self._kept else None
        self.replaced: Path | None = None

    @property
    def plan(self) -> str:
        return _sentences(self._writing, done=False) if self._writing else ""

    def write(self) -> None:
        if self._writing:
            self.replaced = self._writing.keep_replaced(always=True)
            self._writing.write(self._kept)

    def report(self, result: JobResult) -> JobResult:
        if self._is_lost:
            result.summary += " The other files that were replaced are no longer kept, so those stay as they are."
            result.status, result.exit_code = Status.FAILED, Exit.FAILED
        return _report(self._writing, result, done=not self._visit.dry_run) if self._writing else result


def take_back(visit: Visit, last: Undo, *, yes: bool) -> JobResult:
    """Undo a restore of files alone."""
    taking_back, what = TakingBack(visit, last), f"the {last.command} of {units.when(last.at)}"
    confirm(visit, f"This takes back {what}.{taking_back.plan}", yes)
    if visit.dry_run:
        return taking_back.report(JobResult(summary=f"Would take back {what}."))
    taking_back.write()
    result = taking_back.report(JobResult(summary=f"Took back {what}."))
    if not result.exit_code:
        undo.offer_files(visit, taking_back.replaced or Path(last.raw_copy), undo.FILES_TAKEN_BACK)
    return result
