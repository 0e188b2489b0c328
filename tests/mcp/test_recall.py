"""What the agent can recall, and what it never can."""

import asyncio
import io
import json
import os
import shutil

import pytest
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

from maintd.config.settings import BackupSettings, PruneSettings
from maintd.control import Control
from maintd.mcp import protocol
from maintd.mcp.tools import ANSWER_CHARACTERS, Tools
from maintd.past import recall
from maintd.repository import container
from maintd.restore.sessions import restore_session
from tests.support import copies, managed, points, remotes
from tests.support.agent import Call, MockModel
from tests.support.app import App, script, sql
from tests.support.cli import MAINTD, maintd
from tests.support.managed import DAY, add_session


class Agent:
    """One server, which stays up, in the test's own process."""

    def __init__(self, target):
        self.tools = Tools(target, Control()).by_name()

    def search(self, query, **more):
        return json.loads(self.tools["search_history"].call({"query": query, **more}))

    def ids(self, query="boiler"):
        return [found["id"] for found in self.search(query)["conversations"]]

    def read(self, id, offset=0):
        return json.loads(self.tools["read_session"].call({"id": id, "offset": offset}))

    def texts(self, id):
        return [message["text"] for message in self.read(id)["messages"]]


@pytest.fixture
def target(empty, make_target):
    return make_target(empty)


def talk(store, **sessions):
    """Each is older than the one before it, and all are due to be pruned."""
    with App(store) as app:
        for number, (id, texts) in enumerate(sessions.items()):
            add_session(app, id, 100 + number, texts=texts)


def delete(store, id):
    script(store, f"DELETE FROM messages WHERE session_id = '{id}'; DELETE FROM sessions WHERE id = '{id}'")


def put_back(target, id):
    managed.attend(target, lambda visit: restore_session(visit, id, None), command="restore")


def test_the_official_client_searches_and_reads_while_a_session_is_forgotten(target, make_store, make_target, home):
    talk(target.path, heating=["which boiler?", "A Kestrel 24"], leak=["boiler code zqxj7731"])
    office = make_store("newer", home / ".hermes/profiles/office/state.db", 0, 0)
    talk(office, contract=["the boiler contract"])
    maintd("run-now", "prune")

    async def session():
        arguments = [*MAINTD[1:], "mcp", "--db", str(target.path)]
        server = StdioServerParameters(command=MAINTD[0], args=arguments, env=dict(os.environ))
        async with stdio_client(server) as streams, ClientSession(*streams) as client:

            async def call(tool, **given):
                result = await client.call_tool(tool, given)
                assert not result.is_error
                return json.loads(result.content[0].text)

            await client.initialize()
            assert [tool.name for tool in (await client.list_tools()).tools] == ["search_history", "read_session"]
            found = await call("search_history", query="boiler")
            assert [each["id"] for each in found["conversations"]] == ["heating", "leak"]
            assert (await call("read_session", id="heating"))["messages"][1]["text"] == "A Kestrel 24"
            assert (await call("search_history", query='no "such thing* AND ('))["conversations"] == []
            maintd("forget", "--session", "leak", "--yes", "--db", target.path)
            assert (await call("search_history", query="zqxj7731"))["conversations"] == []
            assert (await call("read_session", id="leak"))["messages"] == []

    asyncio.run(session())
    assert not list(home.rglob("*.maintd-work"))


def test_the_hermes_command_recalls_a_pruned_conversation_and_a_clone_of_its_profile_does_not(target, home):
    def answer(messages):
        results = [message["content"] for message in messages if message["role"] == "tool"]
        if not any("maintd" in tool for tool in model.tools):
            return "I have no such tool."
        if len(results) == 2:
            return "It is a Kestrel." if "A Kestrel 24" in results[1] else "I do not know."
        if results:
            assert "heating" in results[0]
            return Call("mcp__maintd__read_session", {"id": "heating"})
        return Call("mcp__maintd__search_history", {"query": "boiler"})

    with App(target.path.with_name("new.db")).open_hermes() as app:
        add_session(app, "heating", 100, texts=["which boiler?", "A Kestrel 24"])
        app.sql("VACUUM INTO ?", str(home / "made.db"))
    shutil.copyfile(home / "made.db", target.path)
    maintd("run-now", "prune")
    assert sql(target.path, "SELECT id FROM sessions") == []
    with MockModel(answer) as model:
        target.path.with_name("config.yaml").write_text(model.settings)
        maintd("mcp", "--register")
        assert "It is a Kestrel." in model.hermes(target.path.parent, "chat", "--quiet", "--query", "My boiler?")

        (clone := home / ".hermes/profiles/guest").mkdir(parents=True)
        shutil.copy(target.path.with_name("config.yaml"), clone)
        model.tools.clear()
        assert "no such tool" in model.hermes(clone, "chat", "--quiet", "--query", "My boiler?")
        assert "another store" in (clone / "logs/mcp-stderr.log").read_text()


def test_with_several_profiles_none_is_guessed(target, make_store, home, monkeypatch):
    make_store("newer", home / ".hermes/profiles/office/state.db", 0, 0)
    monkeypatch.delenv("HERMES_HOME")
    assert "several profiles" in maintd("mcp", expect=2).err


def test_a_session_that_was_brought_back_is_recalled_only_as_it_was_pruned_again(target, make_target):
    talk(target.path, regretted=["I broke the boiler"], edited=["the boiler", "a boiler secret"], left=["boiler"])
    managed.run(target, "prune")
    agent = Agent(target)
    assert agent.ids() == ["regretted", "edited", "left"]
    put_back(target, "regretted")
    put_back(target, "edited")
    delete(target.path, "regretted")
    script(target.path, "DELETE FROM messages WHERE content = 'a boiler secret'")
    shutil.rmtree(target.state_dir)
    assert agent.ids() == ["left"] and agent.texts("regretted") == []

    script(target.path, "UPDATE sessions SET last_activity_at = started_at")
    managed.run(target, "prune")
    assert agent.ids() == ["edited", "left"] and agent.texts("edited") == ["the boiler"]
    copies.backups(target, "archive")[0].path.write_bytes(b"rotten")
    assert agent.ids() == ["left"] and "damaged" in agent.search("boiler")["note"]


def test_nor_is_one_that_came_back_with_the_whole_store(target):
    talk(target.path, early=["boiler"])
    managed.run(target, "prune")
    talk(target.path, regretted=["I broke the boiler"])
    managed.run(target, "prune")
    maintd("restore", copies.backups(target)[0].path, "--yes")
    delete(target.path, "regretted")
    assert Agent(target).ids() == ["early"]


def test_nor_on_a_new_machine(empty, make_target, tmp_path, monkeypatch, home):
    remotes.put_on_path(monkeypatch)
    (remote := tmp_path / "remote").mkdir()
    target = make_target(empty, backup=BackupSettings(offsite=str(remote)))
    talk(empty, regretted=["I broke the boiler"], left=["boiler"])
    managed.run(target, "prune")
    put_back(target, "regretted")
    delete(empty, "regretted")
    managed.run(target, "backup")
    shutil.rmtree(home / ".local")
    points.lose(empty)
    maintd("restore", "--all", "--from", remote, "--yes")
    assert Agent(make_target(empty)).ids() == ["left"]


def test_nor_is_one_that_the_prune_archived_and_did_not_delete(target):
    """Hermes would delete the shelved one by itself in time. One is written to during the prune, and one deleted."""
    talk(target.path, pruned=["boiler"], resumed=["boiler"], raced=["boiler"])
    with App(target.path) as app:
        add_session(app, "shelved", 100, texts=["boiler"], archived=1)

        def meanwhile():
            managed.add_message(app, "resumed", "again")
            delete(target.path, "raced")

        managed.run(target, "prune", control=managed.At("pruning", meanwhile))
    assert copies.backups(target, "archive")[0].manifest.rows["sessions"] == 4
    delete(target.path, "shelved")
    delete(target.path, "resumed")
    assert Agent(target).ids() == ["pruned"]


def test_an_archive_of_an_earlier_release_gives_what_was_old_enough_to_prune(empty, make_target):
    target = make_target(empty, prune=PruneSettings(older_than_s=95 * DAY))
    talk(empty, pruned=["boiler"])
    with App(empty) as app:
        add_session(app, "preserved", 80, texts=["boiler"])
    managed.run(target, "prune")
    (archive,) = copies.backups(target, "archive")
    assert archive.manifest.rows["sessions"] == 2
    body = archive.path.read_bytes().removesuffix(container.manifest_frame(archive.manifest))
    archive.manifest.stayed = None
    archive.path.write_bytes(body + container.manifest_frame(archive.manifest))
    shutil.rmtree(target.state_dir)
    assert Agent(target).ids() == ["pruned"]


def test_a_turn_that_was_taken_back_is_left_out_and_one_that_was_compacted_is_not(target):
    talk(target.path, chat=["taken back", "compacted", "kept"])
    script(target.path, "UPDATE messages SET active = 0, compacted = content = 'compacted' WHERE content != 'kept'")
    managed.run(target, "prune")
    agent = Agent(target)
    assert agent.texts("chat") == ["compacted", "kept"] and agent.ids("taken") == []


@pytest.mark.parametrize("memory", ["ample", "short"])
def test_the_best_match_is_first_in_any_language(target, monkeypatch, memory):
    if memory == "short":
        monkeypatch.setattr(recall, "_UNPACKED_BYTES", 0)
        monkeypatch.setattr(recall, "_WEIGHED", 2)
    talk(
        target.path,
        apart=["which service?", "the code is 1"],
        scattered=[f"code {'word ' * 200} service"],
        near=["the code for its service"],
        exact=["The Service\nCode is 4471"],
        chinese=["锅炉的服务代码是四四七一"],
        japanese=["給湯器のサービスコードを確認"],
    )
    managed.run(target, "prune")
    agent = Agent(target)
    ranked = ["exact", "near", "scattered", "apart"]
    assert agent.ids("service code")[0] == "exact" if memory == "short" else agent.ids("service code") == ranked
    assert agent.ids('"service code"') == ["exact"]
    assert agent.ids("代码 锅炉") == agent.ids("锅炉代码") == agent.ids("炉") == ["chinese"]
    assert agent.ids("ｺｰﾄﾞ 給湯器") == ["japanese"]


def test_answers_are_bounded_and_the_pages_add_up(target):
    texts = ["start", f"{'x ' * 40_000}needle{' y' * 9_000}", "\x01" * 9_000, *(f"line {n}" for n in range(500))]
    talk(target.path, long=texts, **{f"s{n}": ["haystack " + "\x01" * 500] for n in range(40)})
    managed.run(target, "prune")
    agent = Agent(target)
    many = agent.search("haystack", limit="1000")
    assert many["more"] and len(json.dumps(many)) < ANSWER_CHARACTERS + 1_000
    (found,) = agent.search("needle")["conversations"]
    assert "needle" in agent.read("long", found["offset"])["messages"][0]["text"]
    read, offset = [], 0
    while offset is not None:
        page = agent.read("long", offset)
        assert len(json.dumps(page)) < ANSWER_CHARACTERS + 1_000
        for part in page["messages"]:
            read.append(read.pop() + part["text"] if part.get("continued") else part["text"])
        offset = page["next_offset"]
    assert read == texts


def test_the_server_outlives_whatever_it_is_sent(target):
    def call(arguments, name="search_history"):
        return json.dumps({"id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}})

    refused = ["{", "3", "[" * 100_000, "x" * 2_500_000, '{"id": 1, "method": "resources/list"}', call({}, "delete")]
    failed = [call({}), call({"query": " "}), call({"query": "x" * 5_000}), call({"query": "a", "limit": "many"})]
    unanswered = ["", '{"method": "notifications/initialized"}']
    fine = [call({"query": "\ud800 \0"}), call({"id": "../x", "offset": -1}, "read_session")]
    lines, out = "\n".join([*refused, *failed, *unanswered, *fine]), io.BytesIO()
    protocol.serve(Tools(target, Control()).by_name(), io.BytesIO(lines.encode()), out, lambda: None)
    answers = [json.loads(line) for line in out.getvalue().splitlines()]
    outcomes = ["refused" if "error" in answer else answer["result"]["isError"] for answer in answers]
    assert outcomes == ["refused"] * len(refused) + [True] * len(failed) + [False] * len(fine)
    assert b"unexpected" not in out.getvalue()
