import pytest

pytest.register_assert_rewrite("tests.applications.round_trip")
