"""The real `hermes` command in a home that was restored from the recovery sheet alone."""

import os
import shlex
import shutil

from tests.support import app, folders, remotes
from tests.support.agent import Call, MockModel
from tests.support.cli import maintd

LEARNT = {
    "SOUL.md": "You speak like a lighthouse keeper.\n",
    "memories/MEMORY.md": "The boiler is a Kestrel.\n",
    "skills/garden/SKILL.md": "---\nname: garden\ndescription: How the garden is watered\n---\nWater at dusk.\n",
    ".env": "MOCK_KEY=zqxj7731\n",
}


def answer(messages):
    last = messages[-1]
    return (
        Call("skill_view", {"name": "garden"})
        if "garden" in str(last["content"]) and last["role"] == "user"
        else "Aye."
    )


def test_it_resumes_a_conversation_with_its_memory_and_skills(home, tmp_path, monkeypatch):
    remotes.put_on_path(monkeypatch)
    (remote := tmp_path / "remote").mkdir()
    sheet = tmp_path / "sheet.txt"
    with MockModel(answer) as model:
        folders.write(home / ".hermes", LEARNT | {"config.yaml": model.settings})
        model.hermes(home / ".hermes", "chat", "--quiet", "--query", "My walrus is called Tusk.")
        session = app.value(home / ".hermes/state.db", "SELECT id FROM sessions")
        maintd("config", "offsite", remote, "--sheet", sheet, "--yes")
        maintd("run-now", "backup")

        shutil.rmtree(home)
        (new := tmp_path / "another-user").mkdir()
        for name in ("HOME", "HERMES_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME"):
            monkeypatch.setenv(name, os.environ[name].replace(str(home), str(new)))
        line = next(line for line in sheet.read_text().splitlines() if "maintd restore --all" in line)
        words = shlex.split(line[line.index("maintd restore") :])[1:]
        maintd(*words[: words.index("--identity")], "--identity", sheet, "--yes")

        model.hermes(new / ".hermes", "chat", "--quiet", "--resume", session, "--query", "And the garden?")
        resumed = model.conversations[-1]
        model.hermes(new / ".hermes", "chat", "--quiet", "--query", "Hello.")
        fresh_prompt = model.conversations[-1][0]["content"]
    said = {role: " ".join(str(m["content"]) for m in resumed if m["role"] == role) for role in ("user", "tool")}
    assert "called Tusk" in said["user"] and "Water at dusk" in said["tool"]
    # A resumed conversation may bring its old prompt, so only a new one shows that these were read from the disk.
    assert all(text in fresh_prompt for text in ("lighthouse keeper", "Kestrel", "How the garden is watered"))
    assert (new / ".hermes/.env").read_text() == LEARNT[".env"] and not home.exists()
