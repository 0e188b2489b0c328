"""What the application was told, kept outside the database and safe from the writer's own death."""

import json
from contextlib import contextmanager

CANARY = "canarysecret"
"""In every message that the writers store, and so in nothing that maintd says."""
LEAK, SECRET = "leak", "zqxj7731"
"""The session that is to be forgotten, and what it alone holds."""


class Ledger:
    def __init__(self, path):
        self._path = path

    def _note(self, *entry):
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    @contextmanager
    def writing(self, key, text):
        """A write that fails or is cut off may have landed or not. None stands for no message."""
        self._note("tried", key, text)
        yield
        self._note("acknowledged", key, text)

    def complain(self, what, *, stumbled=False):
        self._note("stumble" if stumbled else "complaint", what, None)

    def _entries(self):
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        return [json.loads(line) for line in lines]

    def count(self, *kinds):
        return sum(kind in kinds for kind, _, _ in self._entries())

    def complaints(self):
        return [what for kind, what, _ in self._entries() if kind == "complaint"]

    def missing(self, texts):
        """The keys whose message, among `texts`, is not as the writer was told."""
        stored = {text.partition(" ")[0]: text for text in texts if text}
        allowed = {}
        for kind, key, text in self._entries():
            if kind == "acknowledged":
                allowed[key] = {text}
            elif kind == "tried":
                allowed.setdefault(key, {None}).add(text)
        return [key for key, options in allowed.items() if stored.get(key) not in options]
