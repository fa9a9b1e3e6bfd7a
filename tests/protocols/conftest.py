import pytest

from tests.support.agents import THINKING_TEMPLATE
from tests.support.models import byte_level_tokenizer, save_tiny
from tests.support.runners import Faulty, Scripted
from tests.support.servers import in_process


@pytest.fixture(scope="session")
def _scripted_server(tmp_path_factory):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = THINKING_TEMPLATE
    folder = save_tiny(tmp_path_factory.mktemp("model"), tokenizer=tokenizer, max_position_embeddings=1000)

    def wrap(runner):
        return Scripted(Faulty(runner, lambda step: server.fault(step)))

    with in_process(folder, wrap, state_dir=tmp_path_factory.mktemp("state"), threads=1) as server:
        yield server


@pytest.fixture
def server(_scripted_server):
    """Its model writes what `say` gives it, and otherwise samples. A step fails if `fault` returns an error."""
    server = _scripted_server
    server.fault, server.runner.script = lambda step: None, [5]
    server.say = lambda text: setattr(server.runner, "script", server.frontend.tokenizer.encode(text))
    return server
