import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints.recordings import NAMES, SMALL, assert_gives_recordings, fixture
from tests.support.servers import PATIENCE, in_process


@pytest.mark.parametrize("name", NAMES)
def test_one_rank_gives_nemo_s_replies(name):
    with in_process(fixture(name), **SMALL) as server:
        assert_gives_recordings(server, name)


def test_two_ranks_give_nemo_s_replies(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.checkpoints.recordings", tmp_path / "store"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "TORCHDYNAMO_DISABLE": "1"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert len(NAMES) == 8
    assert [line for line in done.stdout.splitlines() if line in NAMES] == NAMES
