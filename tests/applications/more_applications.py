"""Applications too large or too slow for CI. `make applications` installs them, and names this file to pytest."""

import pytest

from maintd.config import display
from maintd.config.discovery import known
from tests.applications.round_trip import Application, back_from_a_point, connect, round_trip
from tests.support.cli import maintd

YEAR_S = 365 * 86_400
PROGRAM = """
import json, os, subprocess, time, uuid
def call(*args, text=""):
    done = subprocess.run(args, input=text, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
"""


class Offline(Application):
    """Some of these would call home, so each gets a network of its own, with nothing but a loopback."""

    launcher = (
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'PATH=$PATH:/sbin ip link set lo up && exec "$@"',
        "-",
    )


class Llm(Offline):
    folder, file, table = "llm", "app/logs.db", "parts"
    start = """
import json, os, llm
from click.testing import CliRunner
os.environ["LLM_USER_PATH"] = os.path.dirname(path)
from llm.cli import cli
from llm.plugins import pm

class Echo(llm.Model):
    model_id = "echo"
    def execute(self, prompt, stream, response, conversation):
        yield prompt.prompt * 20

class Plugin:
    @llm.hookimpl
    def register_models(self, register):
        register(Echo())

pm.register(Plugin(), name="echo")
def command(*args):
    result = CliRunner().invoke(cli, args, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
"""
    make = "for n in range(25): command('-m', 'echo', f'walrus number {n} and its tusks. ')"
    use = """
command("-m", "echo", "a seal")
assert len(json.loads(command("logs", "-q", "walrus", "-n", "0", "--json"))) == 25
"""


class Fossil(Offline):
    """A repository with its search turned on, which reads through a view that calls Fossil's functions."""

    file, table = "app/project.fossil", "blob"
    start = f"""{PROGRAM}
import random
os.environ["USER"] = "user"
def fossil(*args, text=""):
    return call("fossil", *args, "-R", path, text=text)
"""
    make = """
call("fossil", "init", path)
for n in range(40):
    fossil("wiki", "create", f"Page{n}", text=f"walrus number {n} {random.Random(n).randbytes(400).hex(' ', 8)}")
for setting in (("enable", "w"), ("index", "on"), ("reindex",)):
    fossil("fts-config", *setting)
"""
    use = """
fossil("wiki", "commit", "Page0", text=f"walrus {uuid.uuid4()}")
assert "0 errors" in fossil("test-integrity")
assert "number 17" in fossil("wiki", "export", "Page17")
assert int(fossil("sql", "SELECT count(*) FROM ftsidx WHERE ftsidx MATCH 'number'")) >= 39
"""


class IPython(Offline):
    folder, file, table = "ipython", "app/history.sqlite", "history"
    start = """
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
shell = InteractiveShell.instance(config=Config({"HistoryManager": {"hist_file": path}}))
"""
    make = "for n in range(300): shell.run_cell(f'walrus = {n}  # ' + 'tusk ' * 10, store_history=True)"
    use = """
shell.run_cell("seal = 1", store_history=True)
assert len(list(shell.history_manager.search("walrus*"))) == 300
assert list(shell.history_manager.search("seal*"))
"""


class Beets(Offline):
    folder, file, table = "beets", "app/library.db", "items"
    start = "from beets.library import Item, Library\nlibrary = Library(path)"
    make = """
for a in range(15):
    library.add_album([Item(title=f"walrus {n}", album=f"Ice {a}", path=f"/music/{a}/{n}.mp3", mood="cold")
                       for n in range(10)])
"""
    delete = "library.albums(\"album:'Ice 7'\").get().remove()"
    use = """
library.add(Item(title="seal", path="/music/seal.mp3"))
assert len(library.items("title:walrus mood:cold")) == 150 and len(library.albums()) == 15
assert len(library.albums("album:'Ice 7'").get().items()) == 10
"""


class Opencode(Offline):
    folder, file, table = "opencode", ".local/share/opencode/opencode.db", "part"
    example, chats = "opencode", "session"
    start = (
        f"""{PROGRAM}
os.environ.update(OPENCODE_DISABLE_MODELS_FETCH="1", OPENCODE_DISABLE_AUTOUPDATE="1")
import glob
program = min(glob.glob(installed + "/node_modules/opencode-linux-*/bin/opencode"), key=len)
def opencode(*args):
    return call(program, "--pure", *args)
"""
        + """
def add(id, age_s=0, count=30):
    at = int(time.time() - age_s) * 1000
    messages = [{
        "info": {"id": f"msg_{id}{n:03}", "sessionID": f"ses_{id}", "role": "user", "time": {"created": at},
                 "agent": "build", "model": {"providerID": "none", "modelID": "none"}},
        "parts": [{"id": f"prt_{id}{n:03}", "sessionID": f"ses_{id}", "messageID": f"msg_{id}{n:03}",
                   "type": "text", "text": "tusk " * 60}],
    } for n in range(count)]
    info = {"id": f"ses_{id}", "slug": id, "projectID": "global", "directory": os.getcwd(), "title": id,
            "version": "1", "time": {"created": at, "updated": at}}
    with open("session.json", "w") as file:
        json.dump({"info": info, "messages": messages}, file)
    opencode("import", "session.json")
"""
    )
    make = "add('walrus')"
    delete = "opencode('session', 'delete', 'ses_walrus')"
    use = """
add(uuid.uuid4().hex, count=1)
assert [len(m["parts"]) for m in json.loads(opencode("export", "ses_walrus"))["messages"]] == [1] * 30
"""

    def add_old_chat(self):
        self.run(f"add('old', {YEAR_S})")


class Crush(Offline):
    """It writes a session only for a prompt, so a stand-in for the model answers on the loopback."""

    folder, file, table = "crush", "app/.crush/crush.db", "messages"
    example, chats = "crush", "sessions"
    start = (
        PROGRAM
        + """
import http.server, threading
class Model(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        chunk = {"id": "1", "choices": [{"index": 0, "delta": {"content": "tusk " * 200}, "finish_reason": "stop"}],
                 "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}}
        self.wfile.write(f"data: {json.dumps(chunk)}\\n\\ndata: [DONE]\\n\\n".encode())
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.chdir("..")
provider = {"type": "openai-compat", "base_url": f"http://127.0.0.1:{server.server_port}/v1", "api_key": "none",
            "models": [{"id": "echo", "name": "echo", "context_window": 100000, "default_max_tokens": 1000}]}
options = {"disable_provider_auto_update": True, "disable_metrics": True, "disable_default_providers": True}
with open("crush.json", "w") as file:
    json.dump({"providers": {"local": provider}, "options": options}, file)
def ask(prompt):
    assert "tusk" in call(installed + "/bin/crush", "run", "--quiet", prompt)
"""
    )
    make = "for n in range(8): ask(f'walrus {n} ' * 100)"
    delete = """
import sqlite3
sqlite3.connect(path).executescript("PRAGMA foreign_keys = ON; DELETE FROM sessions WHERE rowid < 4")
"""
    use = """
ask("seal")
import sqlite3  # it has no command that prints a session
found = "SELECT count(*) FROM sessions s JOIN messages ON session_id = s.id WHERE parts LIKE '%walrus%'"
assert sqlite3.connect(path).execute(found).fetchone() == (8,)
"""

    def add_old_chat(self):
        self.run("ask('old')")
        with connect(self.db) as db:  # a trigger would put the time back
            name = "update_sessions_updated_at"
            (trigger,) = db.execute("SELECT sql FROM sqlite_master WHERE name = ?", (name,)).fetchone()
            db.executescript(f"""
                DROP TRIGGER {name};
                UPDATE sessions SET updated_at = updated_at - {YEAR_S} WHERE rowid = (SELECT max(rowid) FROM sessions);
                {trigger}""")


class OpenWebUi(Offline):
    """Its migrations and its data layer, without the server, which needs several gigabytes of libraries."""

    folder, file, table = "open-webui", "app/webui.db", "chat"
    example, chats = "open-webui", "chat"
    start = """
import asyncio, os, time
os.environ.update(DATA_DIR=os.getcwd(), STATIC_DIR=os.getcwd() + "/static", VECTOR_DB="none", OFFLINE_MODE="true",
                  WEBUI_SECRET_KEY="test", FRONTEND_BUILD_DIR=installed + "/open_webui/frontend")
import open_webui.config
from open_webui.models.chats import ChatImportForm, Chats
wait = asyncio.new_event_loop().run_until_complete
def add(title, age_s=0, **fields):
    at = int(time.time() - age_s)
    message = {"id": "m", "role": "user", "content": "tusk " * 40, "timestamp": at, "parentId": None, "childrenIds": []}
    chat = {"title": title, "history": {"currentId": "m", "messages": {"m": message}}, "messages": [message]}
    assert wait(Chats.import_chats("user", [ChatImportForm(chat=chat, created_at=at, updated_at=at, **fields)]))
"""
    make = """
from open_webui.models.users import Users
wait(Users.insert_new_user("user", "user", "user@example.com", role="admin"))
for n in range(40):
    add(f"walrus {n}")
"""
    delete = """
for chat in wait(Chats.get_chats_by_user_id_and_search_text("user", "walrus"))[:5]:
    assert wait(Chats.delete_chat_by_id(chat.id))
"""
    use = """
add("seal")
assert len(wait(Chats.get_chats_by_user_id_and_search_text("user", "walrus"))) == 40
"""

    def add_old_chat(self):
        self.run(
            f"add('old', {YEAR_S}); add('pinned', {YEAR_S}, pinned=True); add('archived', {YEAR_S}, archived=True)"
        )


@pytest.mark.parametrize("kind", [Llm, Fossil, IPython, Beets, Opencode, Crush, OpenWebUi])
def test_an_application_still_works_after_upkeep_restore_and_repair(home, kind):
    round_trip(kind(home))


@pytest.mark.parametrize("kind", [Llm, Fossil, IPython, Beets, Opencode, Crush, OpenWebUi])
def test_an_application_reads_what_undelete_and_a_point_bring_back(home, kind):
    back_from_a_point(kind(home))


@pytest.mark.parametrize(
    ("kind", "dependants"), [(Opencode, ("message", "part")), (Crush, ("messages",)), (OpenWebUi, ("chat_message",))]
)
def test_the_example_rule_expires_the_old_chat_and_no_other(home, configure, kind, dependants):
    def counts():
        with connect(app.db) as db:
            assert db.execute("PRAGMA foreign_key_check").fetchall() == []
            return {table: db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables}

    app, tables = kind(home), (kind.chats, *dependants)
    app.add_old_chat()
    before = counts()
    configure(display.database_entry({"path": str(app.db), "expire": list(known.applications()[kind.example].expire)}))
    maintd("run-now", "prune")
    after = counts()
    assert after[kind.chats] == before[kind.chats] - 1
    assert all(0 < after[table] < before[table] for table in dependants), (before, after)
    app.works()
