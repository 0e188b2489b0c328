from tests.support.cli import maintd


def test_the_demo_tells_of_a_bad_update_in_two_screens_without_log_lines():
    told = maintd("demo")
    lines = told.out.splitlines()
    assert not told.err and len(lines) <= 48 and max(map(len, lines)) <= 80
    steps = ["UPDATE messages", "maintd log", "mass edit: 400", "maintd revert", "400 of the 400"]
    assert sorted(steps, key=told.out.index) == steps
