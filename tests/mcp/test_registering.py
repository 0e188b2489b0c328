"""The entry in Hermes's config.yaml, and all else in that file."""

import difflib
from types import SimpleNamespace

import pytest
import yaml

from maintd import config
from maintd.apps.hermes.registering import ServerEntry
from maintd.cli.mcp import registered
from maintd.errors import MaintdError
from tests.support.cli import maintd

COMMAND = ["/opt/my tools/maintd", "mcp", "--db", "/home/zoë/#1: state.db"]
ENTRY = {"command": COMMAND[0], "args": COMMAND[1:], "env": {"A": "${B}"}}
FILES = {
    "empty": "",
    "comments alone": "# nothing yet",
    "no section": "# mine\nmodel:   {default: 'x'}   # keep\n\nlist:\n    - 010\n    - yes\n# the end\n",
    "no last line break": "model: x",
    "windows": "\ufeffmodel: x\r\nmcp_servers:\r\n  other:\r\n    command: x\r\n",
    "nothing in it": "mcp_servers:  # none\n# mcp_servers:\n#   example: {}\nmodel: x\n",
    "others": "mcp_servers:\n\n    # my files\n    files: &f\n        command: x\n    more: *f\nname: 日本語 🙂\n",
    "indented": "---\n  model: x\n",
}
REWRITTEN = {
    "null": "mcp_servers: null # none\nmodel: x\n",
    "braces": "mcp_servers: {}\nmodel: x # mine\n",
    "flow": "mcp_servers: {files: {command: x}} # mine\n",
    "flow, with ours": "mcp_servers: {maintd: {command: old}, files: {command: x}} # mine\n",
}


def register(folder, text):
    (folder / "config.yaml").write_bytes(text.encode())
    ServerEntry(folder / "state.db", COMMAND, ENTRY["env"]).save()
    assert ServerEntry(folder / "state.db", COMMAND, ENTRY["env"]).is_current
    return (folder / "config.yaml").read_bytes().decode()


@pytest.mark.parametrize("name", [*FILES, *REWRITTEN])
def test_the_rest_of_the_file_stays_as_it_is(tmp_path, name):
    before = (FILES | REWRITTEN)[name]
    after = register(tmp_path, before)
    settings = yaml.safe_load(before) or {}
    assert yaml.safe_load(after) == settings | {"mcp_servers": (settings.get("mcp_servers") or {}) | {"maintd": ENTRY}}
    gone = [line for line in difflib.ndiff(before.splitlines(), after.splitlines()) if line.startswith("- ")]
    assert len(gone) == (name in REWRITTEN)
    assert after.count("# ") == before.count("# ")
    assert after.count("\r\n") == (after.count("\n") if name == "windows" else 0)


def test_an_older_entry_is_brought_up_to_date_and_keeps_what_the_user_added(tmp_path):
    old = "mcp_servers:\n  maintd:\n    enabled: false\n    args:\n      - mcp\n\n  # my files\n  files: {command: x}\n"
    after = register(tmp_path, old)
    assert yaml.safe_load(after)["mcp_servers"]["maintd"] == ENTRY | {"enabled": False}
    assert after.endswith("\n\n  # my files\n  files: {command: x}\n")


@pytest.mark.parametrize("text", ["model: [", "- a list", "mcp_servers: 3", "{model: x}", "model: x\n...\n"])
def test_a_file_that_cannot_be_added_to_is_left(tmp_path, text):
    with pytest.raises(MaintdError, match="left as it is"):
        register(tmp_path, text)
    assert (tmp_path / "config.yaml").read_text() == text


def test_each_profile_gets_its_own_store_through_a_link_and_with_its_mode(make_store, home):
    stores = [make_store(), make_store(path=home / ".hermes/profiles/office/state.db")]
    (real := home / "dotfiles.yaml").write_text("model: x\n")
    real.chmod(0o640)
    stores[0].with_name("config.yaml").symlink_to(real)
    maintd("mcp", "--register", "--dry-run")
    assert real.read_text() == "model: x\n"
    maintd("mcp", "--register")
    for store in stores:
        entry = yaml.safe_load(store.with_name("config.yaml").read_text())["mcp_servers"]["maintd"]
        assert entry["args"][-3:] == ["mcp", "--db", str(store)]
    assert stores[0].with_name("config.yaml").is_symlink() and real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("answer", [True, False])
def test_install_asks_before_it_registers(store, answer):
    questions = []
    control = SimpleNamespace(confirm=lambda question: questions.append(question) or answer)
    invocation, targets = SimpleNamespace(control=control), config.load(None, [store]).targets
    assert registered(invocation, targets, agreed=False) == ([], 0) and not questions
    (line,), code = registered(invocation, targets, agreed=None)
    assert len(questions) == 1 and code == 0
    assert store.with_name("config.yaml").exists() == answer == ("mcp --register" not in line)
