import pytest

from tests.soak.run import soak


@pytest.mark.slow
def test_a_short_soak_finds_no_wrong_answer_and_no_leak(capsys):
    soak(requests=900, callers=16, streams=100, rounds=3)
    assert "900 requests" in capsys.readouterr().out
