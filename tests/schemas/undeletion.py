"""Delete, then `undelete`: the application sees what it saw before, or the command exits 1 and harms nothing."""

import shutil
from functools import partial

from maintd import runner
from maintd.base.clock import now
from maintd.restore import store
from maintd.restore.revert import revert
from maintd.restore.undelete import undelete
from tests.schemas import judge
from tests.schemas.judge import WrongError
from tests.schemas.observe import complaints
from tests.schemas.play import DONE, LEFT_OUT, Play


class Undeletion(Play):
    """The mistake hits one of the schema's features."""

    operations = ("undelete",)
    command = "undelete"

    def work(self, since):
        return partial(undelete, since=since, tables=(), session=None, yes=True)

    def victims(self):
        return [self.rng.choice(list(self.app.features))]

    def later_work(self):
        """Statements that the application runs between the mistake and the command."""
        return []

    def deletions(self, tag):
        """As the application deletes: with its own statements, and with its foreign keys on."""
        if self.app.features[tag] == "foreign_keys":
            return self.app.expiry.statements()
        return [sql for owner, sql in self.app.writes if owner == tag and ("DELETE FROM" in sql or "'delete'" in sql)]

    def execute(self, path, statements, n):
        """Returns whether any row changed."""
        with self.app.connect(path) as db:
            db.execute("BEGIN")
            for statement in statements:
                db.execute(statement, {"n": n})
            db.execute("COMMIT")
            return db.total_changes > 0

    def copy(self, job):
        run = self.maintd(runner.run, job) if job == "capture" else self.maintd(runner.run_jobs, [job])
        if run.exit_code:
            raise WrongError(f"no {job}", run.jobs[0].summary)

    def undelete(self):
        self.copy(self.rng.choice(("capture", "capture", "backup")))
        since = now().isoformat()
        model = shutil.copy(self.path, self.folder / "model.db")
        statements = [statement for tag in self.victims() for statement in self.deletions(tag)]
        if not any(self.execute(self.path, statements, n) for n in self.rng.sample(range(19), 19)):
            return None
        later = self.later_work()
        if later or self.rng.random() < 0.5:
            self.copy("capture")
        numbers = [self.add(path, later) for path in (self.path, model)]
        expected, before = self.look(model), self.look()
        self.mistaken = before
        run = self.maintd(runner.run, self.command, self.work(since))
        found = self.look()
        if run.exit_code not in (0, 1):
            raise WrongError(f"exit {run.exit_code}", run.jobs[0].summary)
        if run.exit_code:
            self.require_no_harm(expected, before, found)
            return LEFT_OUT
        if numbers[0] != numbers[1]:  # the mistake changed which ids later rows got, so the model lacks those rows
            self.require_no_harm(expected, before, found)
            return None
        self.require_back(expected, before, found)
        return DONE

    def add(self, path, statements):
        """Returns the rowid that each gave its row."""
        with self.app.connect(path) as db:
            return [db.execute(statement, {"n": 1}).lastrowid for statement in statements]

    def require_back(self, expected, before, found):
        """A log has noted the deletion, and keeps that."""
        for part in expected:
            if part.name in self.app.logs and part.kind.endswith("rows"):
                if part.kind == "rows" and found[part][: len(before[part])] != before[part]:
                    raise WrongError("changed a log")
                found[part] = expected[part]
        judge.require_same(self.app, expected, found)

    def require_no_harm(self, expected, before, found):
        if new := complaints(found) - complaints(expected) - complaints(before):
            raise WrongError("left it inconsistent", sorted(new)[0])
        for part, after in found.items():
            if part.kind in ("rows", "answer") and part.name not in self.app.logs:
                # A row whose link was cleared is replaced by the one that it was.
                is_whole = set(before[part]) & set(expected[part]) <= set(after) and len(after) >= len(before[part])
                if not (is_whole and set(after) <= {*before[part], *expected[part]}):
                    raise WrongError(f"failed, and lost or invented {part.kind}", part.name)
            elif part.kind in ("definition", "header", "later write") and after != before[part]:
                raise WrongError(f"failed, and changed {part.kind}", part.name)


class Undone(Undeletion):
    """And then `undo`."""

    operations = ("undelete", "undo")

    def undo(self):
        if self.result.outcomes.get("undelete") != DONE or not self.last.jobs[0].figures["rows"]:
            return None
        before = self.look()
        run = self.maintd(runner.run, "undo", partial(store.undo, yes=True))
        if run.exit_code not in (0, 1):
            raise WrongError(f"exit {run.exit_code}", run.jobs[0].summary)
        if run.exit_code:
            if new := complaints(self.look()) - complaints(before) - complaints(self.mistaken):
                raise WrongError("left it inconsistent", sorted(new)[0])
            return LEFT_OUT
        self.require_back(self.mistaken, before, self.look())
        return DONE


class Reversion(Undeletion):
    """The mistake edits rows too, and `revert` takes it back."""

    command = "revert"

    def deletions(self, tag):
        edits = [sql for owner, sql in self.app.writes if owner == tag and sql.startswith("UPDATE")]
        return [*edits, *super().deletions(tag)]

    def work(self, since):
        return partial(revert, since=since, yes=True)

    def require_no_harm(self, expected, before, found):
        if new := complaints(found) - complaints(expected) - complaints(before):
            raise WrongError("left it inconsistent", sorted(new)[0])


class Everywhere(Undeletion):
    """The mistake hits every feature at once."""

    def victims(self):
        return list(self.app.features)


class Busy(Undeletion):
    """The application goes on adding rows, which may take the keys of deleted ones or lie between them in an index."""

    def later_work(self):
        return [sql for _, sql in self.app.writes if sql.startswith("INSERT") and "'delete'" not in sql]
