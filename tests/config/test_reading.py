"""A file as people save it gives what a clean one gives, and what is wrong is refused by name."""

import tomllib
from pathlib import Path

import pytest

from maintd.base.units import DAY
from maintd.config import display, load
from maintd.config.settings import ExpireRule, Target
from maintd.errors import UsageError

PUBLIC_KEY = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p"

EXAMPLES = Path(__file__).parents[2] / "config"
CLEAN = '# Grüße\n[prune]\nolder_than = "90d"\n\n[[database]]\npath = "büro.db"\n'


def refusal(configure, text):
    configure(text)
    with pytest.raises(UsageError) as caught:
        load()
    assert caught.value.next_step
    return str(caught.value)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(configure, encoding, newline):
    file = configure(CLEAN)
    clean = load()
    file.write_bytes(CLEAN.replace("\n", newline).encode(encoding))
    assert load() == clean
    assert clean.targets[0].path == file.parent / "büro.db"


def test_a_legacy_encoding_is_refused_by_line(configure):
    configure("").write_bytes(CLEAN.removeprefix("# Grüße\n").encode("cp1252"))
    with pytest.raises(UsageError, match=r"line 5.*Save the file as UTF-8"):
        load()


@pytest.mark.parametrize(
    ("line", "attribute", "expected"),
    [
        ('prune.older_than = "60 Days"', "older_than_s", 60 * DAY),
        ('prune.older_than = " 2 weeks "', "older_than_s", 14 * DAY),
        ('prune.older_than = "1d 12H"', "older_than_s", 1.5 * DAY),
        ('prune.older_than = "6 months"', "older_than_s", 180 * DAY),
        ('prune.older_than = "Never"', "older_than_s", None),
        ('prune.keep_archives = "1y"', "keep_archives_s", 365 * DAY),
        ('prune.archive = "No"', "archive", False),
        ('prune.sources = { cron = "14d", cli = "never" }', "sources", {"cron": 14 * DAY, "cli": None}),
        ('schedule.probe = "500ms"', "probe_s", 0.5),
        ('schedule.maintain = "@Weekly"', "maintain", "0 0 * * 0"),
        ('schedule.maintain = "17  2 * * SUN"', "maintain", "17 2 * * SUN"),
        ('schedule.backup = "never"', "backup", None),
        ('schedule.capture = "Never"', "capture_s", None),
        ('schedule.capture = "2 Seconds"', "capture_s", 2),
        ('backup.keep_points = "2 weeks"', "keep_points_s", 14 * DAY),
        ('schedule.timezone = "america/new york"', "timezone", "America/New_York"),
        ('backup.keep_last = "3"', "keep_last", 3),
        ("backup.keep_monthly = 12", "keep_monthly", 12),
        ('schedule.verify = "never"', "verify", None),
        (f'backup.encrypt_to = " {PUBLIC_KEY.upper()} "', "encrypt_to", (PUBLIC_KEY,)),
        (f'backup.encrypt_to = ["{PUBLIC_KEY}", "{PUBLIC_KEY}"]', "encrypt_to", (PUBLIC_KEY,)),
        ('backup.max_size = "1.5 gb"', "max_size_bytes", 1_500_000_000),
        ('backup.max_size = "2GiB"', "max_size_bytes", 2**31),
        ('backup.offsite = "box:a/b"', "offsite", "box:a/b"),
        ('vacuum.max_stall = "0s"', "max_stall_s", 0),
        ("vacuum.stop_service = true", "stop_service", True),
        ('repair.auto = "OFF"', "auto", "off"),
        ("metrics.listen = 9791", "listen", "127.0.0.1:9791"),
        ('alerts.urls = "ntfy://topic"', "urls", ("ntfy://topic",)),
    ],
)
def test_spellings(configure, line, attribute, expected):
    configure(line)
    assert getattr(getattr(load(), line.partition(".")[0]), attribute) == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[prune]\nolder_then = "9d"', ["prune.older_then", "`older_than`"]),
        ('[Prune]\nolder_than = "9d"', ["Prune", "`prune`"]),
        ('older_than = "9d"', ["under [prune]"]),
        ("[backup]\ndiscover = false", ["top of the file"]),
        ("[[database]]\npath = 'a'\n[database.backup]\nkeep-last = 2", ["database[1].backup.keep-last", "keep_last"]),
        ('prune.older_than = "6m"', ['prune.older_than = "6m"', "ambiguous", '"6min"', '"180d"']),
        ('prune.older_than = "-5d"', ["negative"]),
        ('prune.older_than = "0d"', ["ambiguous"]),
        ("prune.older_than = 60", ["no unit"]),
        ('prune.older_than = "1,5d"', ["not a duration"]),
        ('prune.older_than = "1.000 days"', ["ambiguous", "1000 or 1.0000"]),
        ('backup.max_size = "2.500 MB"', ["ambiguous"]),
        ("backup.keep_last = 1.000", ["whole number"]),
        ('backup.offsite = "cloud/laptop"', ["no colon"]),
        ('backup.offsite = "cloud"', ["no colon"]),
        ('backup.offsite = "//nas/share"', ["rclone"]),
        ('backup.dir = "cloud:laptop"', ["backup.offsite"]),
        ('backup.dir = "me@nas:/backups"', ["backup.offsite"]),
        ('prune.older_than = "5 parsecs"', ["unknown unit"]),
        ('prune.older_than = "99999999999y"', ["thousand years"]),
        ('prune.sources = { cron = "1m" }', ["prune.sources.cron", "ambiguous"]),
        ('prune.sources = { cron = "1d", Cron = "never" }', ["two spellings"]),
        ("```toml\ndiscover = false\n```", ["line 1", "backticks"]),
        ('prune.sources = "cron"', ["not a table"]),
        ('prune = "60d"', ["is a section"]),
        ('prune.archive = "perhaps"', ["neither true nor false"]),
        ('schedule.backup = "17 2 30 2 *"', ["schedule.backup", "never fire"]),
        ('schedule.backup = "0 17 2 * * *"', ["five fields"]),
        ('schedule.backup = "@reboot"', ["five fields"]),
        ('schedule.probe = "0s"', ["out of range"]),
        ('schedule.timezone = "Europe/Berln"', ['"Europe/Berlin"']),
        ("backup.keep_last = 0", ["1 or more"]),
        ("backup.keep_last = true", ["whole number"]),
        ("backup.max_size = 5", ["no unit"]),
        ('backup.dir = "$NOWHERE/x"', ["$NOWHERE", "not set"]),
        ('backup.dir = ""', ["empty"]),
        ('backup.offsite = "s3://bucket"', ["rclone"]),
        (f'backup.encrypt_to = ["{PUBLIC_KEY[:-1]}"]', ["backup.encrypt_to", "not an age public key"]),
        (f'backup.encrypt_to = ["{PUBLIC_KEY.replace("z", "q", 1)}"]', ["typing error"]),
        ('repair.auto = "losless"', ["`lossless`"]),
        ('metrics.listen = "0.0.0.0:9791"', ["loopback"]),
        ('backup.keep_points = "never"', ["schedule.capture"]),
        ("[[database]]\nname = 'a'", ["no `path`"]),
        ("[[database]]\npath = 'a'\nstop_command = 'docker stop a'", ["list of words"]),
        ("[[database]]\npath = 'a'\nstop_command = ['halt']", ["Give both"]),
        ("[[database]]\npath = 'a'\nservice = 'a'\nstop_command = ['b']\nstart_command = ['c']", ["one way"]),
        ("[[database]]\npath = 'a'\nname = '../b'", ["file name"]),
        ("[[database]]\npath = 'a'\nservice = '--now'", ["systemd unit"]),
        ("[[database]]\npath = 'a'\nname = 'x'\n[[database]]\npath = 'b'\nname = 'X'", ["two databases"]),
        ("[[database]]\npath = 'a'\n[[database.expire]]\ntable = 't'\ncolumn = 'c'\nolder_than = '9d'", ["`unit`"]),
        ("prune.older_than = 60d", ["line 1", "needs quotes"]),
        ("prune.older_than = \u201c60d\u201d", ["curly quotes"]),
        ("[prune]\n[prune]", ["Keep one"]),
    ],
)
def test_refusals(configure, text, said):
    message = refusal(configure, text)
    assert [part for part in ["config.toml", *said] if part not in message] == []


@pytest.mark.parametrize(
    ("text", "said"),
    [("#" * 1_000_001, "over 1 MB"), ("a = " + "[" * 100_000, "deep"), ("a." * 400_000 + "a = 1", "100 parts")],
    ids=["large", "deep", "dotted"],
)
def test_files_beyond_any_real_size(configure, text, said):
    assert said in refusal(configure, text)


def test_an_endless_file_and_a_missing_one(tmp_path):
    with pytest.raises(UsageError, match="over 1 MB"):
        load(Path("/dev/zero"))
    with pytest.raises(UsageError, match="does not exist"):
        load(tmp_path / "absent.toml")


def test_a_dangling_link_does_not_mean_the_defaults(configure):
    file = configure("")
    file.unlink()
    file.symlink_to("unmounted")
    with pytest.raises(UsageError, match="does not exist"):
        load()


def test_paths(configure, home, monkeypatch):
    monkeypatch.setenv("DATA", str(home / "my data"))
    paths = ["~/a.db", "$DATA/b.db", "${DATA}/c$$.db", "../d.db"]
    configure("".join(f"[[database]]\npath = '{path}'\n" for path in paths))
    expected = ["a.db", "my data/b.db", "my data/c$.db", ".config/d.db"]
    assert [target.path for target in load().targets] == [home / path for path in expected]


def test_secrets_come_from_variables_and_files_and_are_masked(configure, monkeypatch):
    monkeypatch.setenv("TOKEN", "hush1")
    monkeypatch.setenv("BEAT", "https://monitor.example/hush2")
    file = configure("""
        alerts = { urls = ["tgram://${TOKEN}/1", "file:urls"], heartbeat_url = "env:BEAT" }
        backup.offsite = ":s3,secret_access_key=hush4:bucket"
        database = [{ path = "a.db" }]
    """)
    file.with_name("urls").write_text("# ours\r\nntfy://hush3\r\n\r\n", encoding="utf-16")
    config = load()
    assert config.alerts.urls == ("tgram://hush1/1", "ntfy://hush3")
    assert config.alerts.heartbeat_url == "https://monitor.example/hush2"
    assert config.backup.offsite == ":s3,secret_access_key=hush4:bucket"
    assert "hush" not in f"{config!r} {display.as_toml(config)} {display.as_document(config)}"


@pytest.mark.parametrize(
    "line", ['alerts.urls = ["hush"]', "alerts.heartbeat_url = 'ftp://hush'", 'alerts.urls = "hush']
)
def test_refusals_do_not_quote_secrets(configure, line):
    assert "hush" not in refusal(configure, line).partition("config.toml")[2]


def test_a_missing_alert_secret_stops_only_those_who_insist(configure):
    configure('alerts = { urls = ["mailto://me:pa$hush@host"], heartbeat_url = "file:absent" }')
    config = load()
    assert (config.alerts.urls, config.alerts.heartbeat_url, len(config.missing_secrets)) == ((), None, 2)
    with pytest.raises(UsageError, match=r"alerts\.urls uses a variable, which is not set"):
        config.require_secrets()


def test_a_url_whose_secret_is_missing_leaves_the_others(configure):
    configure('alerts.urls = ["ntfy://first", "tgram://${NO_TOKEN}/1", "ntfy://last"]')
    alerts = load().alerts
    assert (alerts.urls, alerts.some_left_out) == (("ntfy://first", "ntfy://last"), True)


@pytest.mark.parametrize("example", sorted(EXAMPLES.rglob("*.toml")), ids=lambda path: path.stem)
def test_examples_load_and_survive_being_shown(example, tmp_path):
    config = load(example)
    assert len(config.targets) == len(tomllib.loads(example.read_text()).get("database", []))
    (tmp_path / "shown.toml").write_text(display.as_toml(config))
    assert display.as_document(load(tmp_path / "shown.toml")) == display.as_document(config)


def test_the_template_holds_the_defaults_and_its_comments_are_valid(configure, tmp_path):
    target = load(EXAMPLES / "defaults.toml").target_for(tmp_path / "a.db")
    assert target == Target(target.path, "a", target.state_home, target.data_home)
    lines = (EXAMPLES / "defaults.toml").read_text().splitlines()
    configure("\n".join(line[2:] if line[:3] == "# [" or line.split()[:3:2] == ["#", "="] else line for line in lines))
    assert load().targets[1].expire == (ExpireRule("session", "time_updated", "ms", 90 * DAY, "pinned = 1"),)


@pytest.mark.parametrize("form", ['"{}"', '["{}"]', "{}", '{{ key = "{}" }}', '"file:{}"', '"# key\\n{}"'])
def test_a_secret_key_is_refused_and_never_repeated(configure, form):
    message = refusal(configure, "backup.encrypt_to = " + form.format("AGE-SECRET-KEY-1" + "Q7" * 29))
    assert "Q7Q7" not in message.upper()


@pytest.mark.parametrize(
    ("source", "age_s"),
    [("telegram", None), ("Telegram", None), ("discord", 365 * DAY), ("cron", 60 * DAY), ("cli", 60 * DAY)],
)
def test_a_source_in_capitals_counts_and_a_misspelt_one_only_keeps_more(configure, source, age_s):
    configure('prune.sources = { Telegram = "never", discrod = "1y", corn = "1d" }')
    assert load().prune.age_for(source) == age_s
