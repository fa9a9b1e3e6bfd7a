"""An HTTP worker: the Flask app with its own threads and batch buffer, on the port that all workers share."""

import logging
import os
import signal
import threading
import time
from functools import partial
from typing import Any, cast

import msgspec

from nemo_inference.cluster.network import LOOPBACK
from nemo_inference.command import ModelState
from nemo_inference.description import Description
from nemo_inference.engine.loads import LoadTable
from nemo_inference.frontend.opening import open_model
from nemo_inference.protocols.openai.batches.manager import Batches
from nemo_inference.protocols.openai.responses.store import ResponseStore, StoredResponse
from nemo_inference.scaleout.front import LinkedEngine, linked_frontend
from nemo_inference.scaleout.peer import Peer
from nemo_inference.scaleout.plan import ForkRequest, ServerPlan
from nemo_inference.scaleout.uplink import Uplink
from nemo_inference.server.access import has_key
from nemo_inference.server.app import create_app
from nemo_inference.server.forwarding import forward_job_wide_routes
from nemo_inference.server.listener import Listener

_LINK_SECONDS = 5


class HttpWorker:
    def __init__(self, plan: ServerPlan, request: ForkRequest, loads: LoadTable, listener: Listener) -> None:
        self._plan, self._loads, self._listener = plan, loads, listener
        loads.column = request.number
        self._engine = engine = LinkedEngine(plan, loads)
        self._is_loaded = threading.Event()
        handlers = {
            "load": self._is_loaded.wait,
            "replicas": engine.set_replicas,
            "prepare": self._prepare,
            "serve": self._serve,
            "counts": engine.counts,
            "pause": engine.buffer.pause,
            "resume": lambda state: engine.buffer.resume(msgspec.convert(state, ModelState)),
            "stop": engine.stop_admitting,
            "fail": engine.fail,
        }
        address = LOOPBACK, request.coordinator_port
        self._uplink = Uplink(address, plan.token, handlers, plan.settings.join_timeout)  # type: ignore[arg-type]
        self._uplink.on_tick = engine.tick
        self._uplink.peer.tell("hello", True, request.number, request.life)

    def run(self, coordinator_pid: int) -> None:
        """A frozen coordinator would keep the port, and no launcher would end it, so a worker does."""
        self._uplink.on_silence = partial(os.kill, coordinator_pid, signal.SIGKILL)
        engine, grace, ours = self._engine, self._plan.policy.shutdown_grace, logging.getLogger("nemo_inference")
        level = ours.level
        ours.setLevel(max(level, logging.ERROR))  # the coordinator has said what there is to say of the model
        self._checkpoint = open_model(self._plan.settings)
        ours.setLevel(level)
        self._is_loaded.set()
        engine.wait(threading.TIMEOUT_MAX)
        deadline = time.monotonic() + grace
        engine.finish(deadline)
        self._listener.stop(0 if engine.failed else deadline - time.monotonic())
        self._uplink.is_leaving = True

    def _prepare(self, description: Any, longest_prompt: int, coordinator_http_port: int) -> None:
        plan, facts = self._plan, (msgspec.convert(description, Description), longest_prompt)
        frontend = linked_frontend(plan, self._checkpoint, self._engine, *facts, self._loads.column)
        batches = cast(Batches, object())  # its routes are listed here, and answered by the coordinator
        self._app = create_app(frontend, plan.policy, batches, _CoordinatorStore(self._uplink.peer))
        forward_job_wide_routes(self._app, coordinator_http_port)

    def _serve(self) -> None:
        self._engine.await_links(_LINK_SECONDS)
        self._uplink.timeout = self._plan.settings.rank_timeout
        excess = partial(self._loads.excess_connections, workers=self._plan.http_workers)
        self._listener.start(
            self._app, self._engine.buffer.capacity, partial(has_key, self._plan.policy), False, excess
        )


class _CoordinatorStore(ResponseStore):
    """A response can be continued at any worker, and outlives the one that made it."""

    def __init__(self, coordinator: Peer) -> None:
        self._coordinator = coordinator

    def _ask(self, name: str, *arguments: object) -> Any:
        return self._coordinator.ask(name, *arguments).result()

    def add(self, tenant: str, id: str, stored: StoredResponse) -> None:
        self._ask("responses.add", tenant, id, stored)

    def get(self, tenant: str, id: str, field: str) -> StoredResponse:
        return StoredResponse(*self._ask("responses.get", tenant, id, field))

    def item(self, tenant: str, id: str, field: str) -> bytes:
        return bytes(self._ask("responses.item", tenant, id, field))

    def delete(self, tenant: str, id: str) -> None:
        self._ask("responses.delete", tenant, id)
