"""The coordinator's record of its processes."""

from unittest.mock import Mock

import pytest

from nemo_inference.errors import StartupError
from nemo_inference.scaleout.members import Members
from nemo_inference.scaleout.plan import ServerPlan
from nemo_inference.server.policy import Policy
from nemo_inference.settings import Settings


def test_a_member_that_is_lost_just_before_it_would_serve_is_not_taken_to_be_back():
    members = Members(ServerPlan(Settings(model="tiny"), Policy(), 2), Mock(), {}, Mock())
    members.lose(worker := members.start(True, 0), "it was killed")
    with pytest.raises(StartupError, match="it was killed"):
        members.admit(worker)
    assert not worker.serves  # so whoever started it tries again
