"""Real applications are found by `add`, lose their folder, are restored, and work. `make applications` runs this."""

import shutil

import pytest

from tests.applications import more_applications as more
from tests.support.cli import maintd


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
