"""An application's folder of plain files, and a small database to go in it."""

from tests.support import app

NOTES = "CREATE TABLE note (id INTEGER PRIMARY KEY, text); INSERT INTO note (text) VALUES ('one'), ('two')"
TEXTS = "SELECT group_concat(text) FROM note"


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    """Every plain file in it but the databases."""
    found = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(folder)): path.read_text() for path in found if ".db" not in path.name}


def notes(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    app.script(path, NOTES)
    return path
