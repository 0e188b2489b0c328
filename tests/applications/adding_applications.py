"""Real applications are found by `add`, lose their folder, are restored, and work. `make applications` runs this."""

import shutil

import pytest

from maintd.config import display
from maintd.config.discovery import known
from tests.applications import more_applications as more
from tests.applications.round_trip import connect
from tests.support.cli import maintd

MODEL = r"""
import http.server, threading
asked = []
class Model(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        asked.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        chunk = {"id": "1", "choices": [{"index": 0, "delta": {"content": "tusk"}, "finish_reason": "stop"}]}
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model)
threading.Thread(target=server.serve_forever, daemon=True).start()
options = {"baseURL": f"http://127.0.0.1:{server.server_port}/v1"}
provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"echo": {}}}
os.environ["OPENCODE_CONFIG_CONTENT"] = json.dumps({"provider": {"local": provider}})
def ask(*words):
    assert "tusk" in opencode("run", "-m", "local/echo", *words)
"""


class Llm(more.Llm):
    file, searched = ".config/io.datasette.llm/logs.db", None
    make = f"""{more.Llm.make}
command("keys", "set", "echo", "--value", "zqxj7731")
command("-m", "echo", "--system", "Be brief.", "--save", "brief")
"""
    use = f"""{more.Llm.use}
assert command("keys", "get", "echo").strip() == "zqxj7731"
assert "Be brief." in command("templates", "show", "brief")
"""


class Beets(more.Beets):
    file, searched = ".config/beets/library.db", None
    make = f"{more.Beets.make}\nopen('config.yaml', 'w').write('directory: /music')"
    use = f"{more.Beets.use}\nfrom beets import config\nassert config['directory'].get() == '/music'"


class Opencode(more.Opencode):
    searched = None
    make = f"{more.Opencode.make}\njson.dump({{'groq': {{'type': 'api', 'key': 'zqxj7731'}}}}, open('auth.json', 'w'))"
    use = f"{more.Opencode.use}\nassert 'groq' in opencode('auth', 'list').lower()"


class Crush(more.Crush):
    searched = "app"


class OpenWebUi(more.OpenWebUi):
    searched = "app"
    start = f"""{more.OpenWebUi.start}
from open_webui.models.files import FileForm, Files
"""
    make = f"""{more.OpenWebUi.make}
upload = str(open_webui.config.UPLOAD_DIR / "1_tusks.txt")
open(upload, "w").write("two")
assert wait(Files.insert_new_file("user", FileForm(id="1", filename="tusks.txt", path=upload)))
"""
    use = f"{more.OpenWebUi.use}\nassert open(wait(Files.get_file_by_id('1')).path).read() == 'two'"


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Llm, "llm"), (Beets, "beets"), (Opencode, "opencode"), (Crush, "crush"), (OpenWebUi, "open-webui")],
)
def test_an_application_is_found_deleted_and_restored(home, kind, name):
    app = kind(home)
    found = maintd("add", *([home / kind.searched] if kind.searched else []), "--yes", "--json").json["databases"]
    assert [(one["name"], one["application"], one["path"]) for one in found] == [(name, name, str(app.db))]
    shutil.rmtree(app.db.parent)
    maintd("restore", "--db", name, "--yes")
    app.works()


def test_opencode_goes_on_with_a_conversation_whose_events_have_expired(home, configure):
    def events():
        with connect(app.db) as db:
            return db.execute("SELECT count(*) FROM event").fetchone()[0]

    app = Opencode(home)
    app.run(f"{MODEL}\nask('first')")
    assert events() > 10
    rule = known.applications()["opencode"].expire[0] | {"older_than": "1ms"}
    configure(display.database_entry({"path": str(app.db), "expire": [rule]}))
    maintd("run-now", "prune")
    assert events() == 0
    app.run(f"{MODEL}\nask('second', '--continue')\nassert any(b'first' in one and b'second' in one for one in asked)")
    app.works()
