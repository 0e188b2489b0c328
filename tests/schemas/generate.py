"""One database, and the application that owns it, from one seed."""

from tests.schemas import expiry, tables, virtual
from tests.schemas.application import Application, Builder


def generate(path, rng):
    features = rng.sample(tables.FEATURES, rng.randint(1, 3)) + rng.sample(virtual.FEATURES, rng.choice((0, 1, 1, 2)))
    if rng.random() < 0.5:
        features.append(expiry.foreign_keys)
    rng.shuffle(features)
    pragmas = {
        "page_size": rng.choice((512, 512, 512, 1024, 1024, 1024, 2048, 4096, 4096, 8192, 65536)),
        "encoding": rng.choice(("'UTF-8'",) * 4 + ("'UTF-16le'", "'UTF-16be'")),
        "auto_vacuum": rng.choice(("none", "none", "full", "incremental")),
        "journal_mode": rng.choice(("delete", "wal")),
        "secure_delete": rng.choice(("on", "off")),
        "user_version": rng.choice((0, 7, -2)),
        "application_id": rng.choice((0, 0x0F055111)),
    }
    habits = [
        habit for habit in ("odd names", "overridden built-ins", "statistics", "free pages") if rng.random() < 0.3
    ]
    app = Application(overrides_builtins="overridden built-ins" in habits)
    app.settings = [f"{name}={value}" for name, value in pragmas.items() if value] + habits

    with app.connect(path) as db:
        for name, value in pragmas.items():
            db.execute(f"PRAGMA {name} = {value}")
        if "free pages" in habits:
            db.execute("CREATE TABLE junk AS SELECT zeroblob(150000)")
        for n, feature in enumerate(features):
            app.features[f"t{n}"] = feature.__name__
            db.execute("BEGIN")
            feature(Builder(app, db, rng, f"t{n}", "odd names" in habits))
            db.execute("COMMIT")
        db.execute("DROP TABLE IF EXISTS junk")
        if "statistics" in habits:
            db.execute("ANALYZE")
    return app
