"""Rules about the source that no import contract can express."""

import ast

import pytest

from maintd.state import Incident, Record
from tests.support.references import ROOT

OWNERS = {
    "health/continuity.py": {"schema", "marks", "history_missing", "wal"},
    "health/incident.py": {"incident", "diagnosis", *Incident.__struct_fields__},
    "restore/undo.py": {"undo"},
    "search/notes.py": {"cuts_at_nul", "index_debt", "rebuilt", "search_settings"},
    "health/pages.py": {"unreproducible", "breaches"},
    "health/preflight.py": {"application_sqlite", "unlocked_writers"},
    "app_service.py": {"stopped_service"},
    "apps/hermes/retracted.py": {"transcripts"},
    "restore/put_back.py": {"restored_sessions", "counting_rows"},
    "apps/hermes/pruning.py": {"doomed_files"},
    "apps/hermes/preserving.py": {"archived_sessions"},
}


@pytest.fixture(scope="module")
def nodes():
    package = ROOT / "maintd"
    trees = {str(file.relative_to(package)): ast.parse(file.read_text()) for file in package.rglob("*.py")}
    return [(name, node) for name, tree in trees.items() for node in ast.walk(tree)]


def test_one_module_assigns_each_field_of_the_record(nodes):
    assigned = set()
    for file, node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            place = node.value if isinstance(node, ast.Subscript) else node
            if isinstance(place, ast.Attribute) and ast.unparse(place.value).endswith(("record", "incident")):
                assigned.add((file, place.attr))
    assert assigned <= {(file, field) for file, fields in OWNERS.items() for field in fields}
    assert {field for _, field in assigned} >= set(Record.__struct_fields__) - {"format"}


def callers(nodes, *names):
    calls = ((file, ast.unparse(node.func)) for file, node in nodes if isinstance(node, ast.Call))
    return {file for file, called in calls if called.endswith(names)}


def test_only_the_editor_applies_the_nul_rule_to_changed_rows(nodes):
    assert callers(nodes, "before_delete", "after_insert") == {"sqlite/edits.py"}
