import pytest

from tests.support.images import save_tiny_vision
from tests.support.servers import in_process


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return save_tiny_vision(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def seeing(vision_model):
    with in_process(vision_model, threads=2) as client:
        yield client
