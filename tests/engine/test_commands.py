from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from nemo_inference.command import Command
from nemo_inference.errors import CommandError, EngineStoppedError, InvalidRequestError, UnavailableError
from nemo_inference.query import Query
from nemo_inference.server.policy import Policy
from tests.support.runners import Gate
from tests.support.servers import PATIENCE, in_process, until


@dataclass(frozen=True)
class Rename(Command):
    drains = clears_cache = True
    version: str
    sizes: tuple[int, ...] = ()

    def after(self, state):
        return state._replace(weight_version=self.version, lacks_weights=False)

    def after_failure(self, state):
        return state._replace(lacks_weights=True)


@pytest.fixture
def server(tiny_model):
    def handle(command):
        if command.version == "refused":
            raise InvalidRequestError("version", "no")
        return lambda: 1 / len(command.version)

    with in_process(tiny_model, Gate, Policy(("user",), admin_key="admin")) as server:
        server.model.runner.commands.handlers[Rename] = handle
        yield server


def test_a_command_travels_as_json():
    assert Command.decode(Rename("a", (1, 2)).encode()) == Rename("a", (1, 2))


def test_a_draining_command_runs_after_earlier_queries_and_before_later_ones(server):
    buffer, gate, query = server.engine.buffer, server.runner, Query([1] * 40, 3)
    earlier = buffer.put([query])
    gate.held()
    with ThreadPoolExecutor() as pool:
        done = pool.submit(server.engine.commands.run, Rename("v2"))
        until(lambda: buffer._orders)
        gate.release()
        gate.held()
        until(lambda: buffer._held is not None)
        later, cancelled = buffer.put([query]), buffer.put([query])
        cancelled.cancel()
        assert not done.done()
        gate.open()
        assert done.result(PATIENCE) == [0.5]
    assert [len(call.results()[0]) for call in (earlier, later)] == [3, 3]
    assert (earlier.weight_version, later.weight_version, later.cached_tokens) == (None, "v2", {0: 0})
    assert server.engine.commands.history == [Rename("v2")]


def test_a_refused_command_changes_nothing_and_a_failed_one_says_so(server):
    run, buffer = server.engine.commands.run, server.engine.buffer
    server.runner.open()
    with pytest.raises(InvalidRequestError, match="version: no"):
        run(Rename("refused"))
    buffer.put([Query([1], 1)]).results()
    with pytest.raises(CommandError, match=r"ZeroDivisionError.*only partly"):
        run(Rename(""))
    with pytest.raises(UnavailableError, match="only partly"):
        buffer.put([Query([1], 1)])
    run(Rename("v"))
    buffer.put([Query([1], 1)]).results()
    assert server.engine.commands.history == [Rename("v")]


def test_a_waiting_command_ends_with_the_engine(server):
    server.engine.buffer.put([Query([1], 1)])
    server.runner.held()
    with ThreadPoolExecutor() as pool:
        done = pool.submit(server.engine.commands.run, Rename("v"))
        until(lambda: server.engine.buffer._orders)
        server.engine.stop()
        with pytest.raises(EngineStoppedError):
            done.result(PATIENCE)
    server.runner.open()


def test_admin_routes_take_the_admin_key_alone_and_need_it_to_exist(server, tiny):
    def status(path, key):
        return server.request("GET", path, Authorization=f"Bearer {key}").status

    assert [status("/get_weight_version", key) for key in ("admin", "user", "")] == [200, 401, 401]
    assert [status("/v1/models", key) for key in ("admin", "user")] == [401, 200]
    assert tiny.request("GET", "/get_weight_version").status == 404
