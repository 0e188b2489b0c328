import pytest


@pytest.fixture
def target(empty, make_target):
    return make_target(empty)
