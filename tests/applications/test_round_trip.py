"""Four real applications, each with a habit that a careless copy would break."""

import pytest

from tests.applications.round_trip import Application, back_from_a_point, capture, contents, round_trip
from tests.support.cli import maintd


class SqliteUtils(Application):
    """A search index over the rowids of a table with no declared key, and triggers that count."""

    folder, table = "sqlite-utils", "articles"
    start = "import sqlite_utils\ndb = sqlite_utils.Database(path)\narticles = db['articles']"
    make = """
articles.insert_all({"title": f"walrus {n}", "body": "tusk " * 30, "shelf": f"s{n % 5}"} for n in range(400))
articles.extract("shelf")
articles.enable_fts(["title", "body"], create_triggers=True)
articles.enable_counts()
db.enable_wal()
with db.conn:
    db.execute("DELETE FROM articles WHERE rowid % 4 = 0")
"""
    delete = "with db.conn: articles.delete_where('rowid BETWEEN 190 AND 210')"
    use = """
assert [row["title"] for row in articles.search("walrus 201")] == ["walrus 201"]
articles.insert({"title": "seal", "body": "flipper"})
assert len(list(articles.search("walrus"))) == 300 and list(articles.search("seal"))
assert db.cached_counts()["articles"] == articles.count
db.execute("INSERT INTO articles_fts (articles_fts, rank) VALUES ('integrity-check', 1)")
"""


class Django(Application):
    """AUTOINCREMENT keys, and migrations that rebuild tables."""

    folder, table = "django", "auth_user"
    start = """
import django, uuid
from django.conf import settings
from django.core.management import call_command
settings.configure(INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth"],
                   DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": path}})
django.setup()
from django.contrib.auth.models import Group, User
"""
    make = """
call_command("migrate")
users = User.objects.bulk_create(User(username=f"user{n}", password="x" * 80) for n in range(400))
Group.objects.create(name="editors").user_set.add(*users[::2])
"""
    delete = "User.objects.filter(username__startswith='user1').delete(); Group.objects.all().delete()"
    use = """
call_command("migrate", check_unapplied=True)
assert User.objects.filter(groups__name="editors").count() == 200
User.objects.create(username=uuid.uuid4().hex)
"""


class Anki(Application):
    """Keys in a collation of its own."""

    folder, file, table = "anki", "app/collection.anki2", "notes"
    start = """
from anki.collection import Collection
collection = Collection(path)
def add(front, *tags):
    note = collection.new_note(collection.models.by_name("Basic"))
    note["Front"], note.tags = front, list(tags)
    collection.add_note(note, 1)
"""
    make = """
for n in range(150):
    add(f"walrus {n}", ("animal", "Biology", "coast", "Deep")[n % 4])
collection.close()
"""
    delete = "collection.remove_notes(collection.find_notes('tag:biology')); collection.close()"
    use = """
add("seal")
assert len(collection.find_notes("walrus")) == 150 and len(collection.find_notes("tag:biology")) == 38
assert collection.db.scalar("PRAGMA integrity_check") == "ok"
collection.close()
"""


class SqliteVec(Application):
    """Texts in a table with no declared key, and their vectors under the same rowids."""

    folder, table = "sqlite-vec", "passages"
    start = """
import apsw, sqlite_vec
db = apsw.Connection(path)
db.enable_load_extension(True)
db.load_extension(sqlite_vec.loadable_path())
def add(n):
    db.execute("INSERT INTO passages VALUES (?)", (f"passage {n} " + "." * 80,))
    db.execute("INSERT INTO vectors (rowid, point) VALUES (?, ?)", (db.last_insert_rowid(), f"[{n}, 0]"))
"""
    make = """
with db:
    db.execute("CREATE TABLE passages (body TEXT); CREATE VIRTUAL TABLE vectors USING vec0(point float[2])")
    for n in range(1, 400):
        add(n)
    db.execute("DELETE FROM passages WHERE rowid < 20; DELETE FROM vectors WHERE rowid < 20")
"""
    delete = "db.execute('DELETE FROM passages WHERE rowid = 200')"
    use = """
add(1000)
nearest = db.execute("SELECT body FROM vectors JOIN passages ON passages.rowid = vectors.rowid "
                     "WHERE point MATCH '[200, 0]' AND k = 1").get
assert nearest.startswith("passage 200 "), nearest
"""


@pytest.mark.parametrize("kind", [SqliteUtils, Django, Anki, SqliteVec])
def test_an_application_still_works_after_upkeep_restore_and_repair(home, kind):
    round_trip(kind(home))


@pytest.mark.parametrize("kind", [SqliteUtils, Django, Anki, SqliteVec])
def test_an_application_reads_what_undelete_and_a_point_bring_back(home, kind):
    back_from_a_point(kind(home))


def test_undelete_fails_for_vectors_and_a_point_has_them(home):
    app = SqliteVec(home)
    moment = capture(app)
    app.run(f"{app.delete}; db.execute('DELETE FROM vectors WHERE rowid = 200')")
    assert "lacks their module" in maintd("undelete", "--since", moment, "--yes", "--db", app.db, expect=1).out
    maintd("restore", "--at", moment, "--yes", "--db", app.db)
    app.works()


def test_backups_go_on_after_a_django_migration(home):
    """The newest user was deleted, so the migration that rebuilds the table lowers its AUTOINCREMENT counter."""
    app, copy = Django(home), home / "restored.db"
    app.run("call_command('migrate', 'auth', '0011'); User.objects.latest('id').delete()")
    maintd("run-now", "backup", "--db", app.db)
    app.run("call_command('migrate')")
    migrated = contents(app.db)

    maintd("run-now", "--db", app.db)
    maintd("check", "--db", app.db)
    maintd("restore", "--db", app.db, "--to", copy)
    assert contents(app.db) == contents(copy) == migrated
    app.works()
