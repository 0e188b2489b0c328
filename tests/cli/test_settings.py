from tests.support import app
from tests.support.cli import maintd
from tests.support.receiver import SECRET, Receiver


def test_init_then_check_then_show(home):
    database, file = home / "my $pace.db", home / ".config/maintd/config.toml"
    assert "[prune]" in maintd("config", "init", "--dry-run").out and not file.exists()
    maintd("config", "init", "--db", database)
    assert file.stat().st_mode & 0o777 == 0o600
    assert "exists already" in maintd("config", "init", expect=2).err
    assert f"{database} does not exist" in maintd("config", "check", expect=2).err
    database.touch()
    assert maintd("config", "check", "--json").json["databases"] == [{"name": "my-pace", "path": str(database)}]
    assert maintd("config", "show", "--json").json["database"][0]["prune"]["older_than"] == "60d"


def test_check_refuses_a_url_that_apprise_would_ignore(configure):
    configure(f'alerts.urls = ["nonsense://{SECRET}"]')
    refusal, shown = maintd("config", "check", expect=2).err, maintd("config", "show").out
    assert "nonsense://***" in refusal and "nonsense://***" in shown and SECRET not in refusal + shown


def test_alerts_test_says_which_deliveries_failed(configure):
    assert "No alerts are set up" in maintd("alerts", "test", expect=2).err
    with Receiver() as good, Receiver() as bad:
        bad.status = 403
        configure(f'alerts = {{ urls = ["{good.url}", "{bad.url}"], heartbeat_url = "{good.heartbeat_url}" }}')
        outcome = maintd("alerts", "test", "--json", expect=1)
    assert [delivery["ok"] for delivery in outcome.json["deliveries"]] == [True, False, True]
    assert (good.titles, len(good.pings)) == (["test alert"], 1)
    assert SECRET not in outcome.out + outcome.err


def test_status_knows_of_a_failed_test_until_one_arrives(home, configure):
    app.script(home / "a.db", "CREATE TABLE t (x)")
    with Receiver() as receiver:
        configure(f'alerts.urls = ["{receiver.url}"]\ndatabase = [{{ path = "~/a.db" }}]')
        maintd("run-now", "backup")
        receiver.status = 403
        maintd("alerts", "test", expect=1)
        assert "did not reach json://***" in maintd("status", expect=3).out
        receiver.status = 200
        maintd("alerts", "test")
    maintd("status")
