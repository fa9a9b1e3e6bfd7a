import gc
import os

import pytest
import torch

from tests.support import backends  # noqa: F401 (it must come before anything imports Triton)
from tests.support.models import DISTILGPT2, SMOL, save_tiny
from tests.support.servers import in_process


def pytest_configure():
    """Every test process takes the two savings that the commands take, in `frontend.startup.quick_start`."""
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """No server that a test starts may take up the user's batches."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_model):
    with in_process(tiny_model) as client:
        yield client


@pytest.fixture(scope="session")
def distilgpt2():
    with in_process(DISTILGPT2) as client:
        yield client


@pytest.fixture(scope="session")
def smol():
    with in_process(SMOL) as client:
        yield client
