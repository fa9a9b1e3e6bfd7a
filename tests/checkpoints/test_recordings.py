import pytest

from tests.checkpoints.recordings import NAMES, assert_gives_its_recordings, assert_gives_recordings, fixture
from tests.support.pairs import SMALL, check_on_two_ranks
from tests.support.servers import in_process


@pytest.mark.parametrize("name", NAMES)
def test_one_rank_gives_nemo_s_replies(name):
    with in_process(fixture(name), **SMALL) as server:
        assert_gives_recordings(server, name)


def test_two_ranks_give_nemo_s_replies():
    assert len(NAMES) == 8
    check_on_two_ranks(assert_gives_its_recordings, map(fixture, NAMES))
