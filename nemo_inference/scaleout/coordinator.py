"""The command's own process. It keeps what is the whole job's, and no live request's tokens pass through it."""

import logging
import time
from contextlib import ExitStack, closing
from functools import partial

from nemo_inference.cluster.forker import Forker
from nemo_inference.cluster.network import LOOPBACK
from nemo_inference.engine.loads import LoadTable
from nemo_inference.frontend.opening import open_model
from nemo_inference.jobs.folder import StateFolder
from nemo_inference.kernels.choice import Backend
from nemo_inference.protocols.openai.batches.manager import Batches
from nemo_inference.protocols.openai.responses.store import ResponseStore, StoredResponse
from nemo_inference.scaleout.front import linked_frontend
from nemo_inference.scaleout.peer import Handlers
from nemo_inference.scaleout.plan import ServerPlan
from nemo_inference.scaleout.supervisor import Supervisor
from nemo_inference.server.access import has_key
from nemo_inference.server.app import create_app
from nemo_inference.server.listener import Listener
from nemo_inference.server.serving import stop_on_signals, until_stopped

log = logging.getLogger(__name__)


def coordinate(plan: ServerPlan, loads: LoadTable, forker: Forker, public: Listener, folder: StateFolder) -> None:
    """Returns once a signal has stopped the server, and raises if it has failed."""
    loads.column, policy = plan.http_workers, plan.policy
    engine = Supervisor(plan, loads, forker, _response_handlers(ResponseStore()))
    with ExitStack() as stack:
        stack.callback(engine.expect_exits)
        if not engine.starts_ranks:  # the launcher's other ranks are waiting
            engine.start_members()
        checkpoint = open_model(plan.settings)  # first, so that a download or an error comes once
        Backend(plan.settings, checkpoint.dtype)  # it refuses a layout for which there are too few GPUs
        if engine.starts_ranks:
            engine.start_members()
        facts = engine.await_replicas()
        frontend = linked_frontend(plan, checkpoint, engine, facts.description, facts.longest_prompt, loads.column)
        batches = stack.enter_context(closing(Batches(folder, frontend, facts.fingerprint, policy.api_key)))
        stack.callback(engine.stop)
        private, app = Listener(LOOPBACK, 0), create_app(frontend, policy, batches, logs_requests=False)
        private.start(app, engine.buffer.capacity, partial(has_key, policy), threads_at_once=False)
        stack.callback(private.stop)
        engine.await_workers(int(private.url.rpartition(":")[2]))
        public.stop_answering_while_loading()
        engine.open_port()
        stop_on_signals(engine)
        until_stopped(engine, public.url, facts.warning)
        engine.stop_members(time.monotonic() + policy.shutdown_grace)
    engine.raise_if_failed()


def _response_handlers(store: ResponseStore) -> Handlers:
    return {
        "responses.add": lambda tenant, id, stored: store.add(tenant, id, StoredResponse(*stored)),
        "responses.get": store.get,
        "responses.item": store.item,
        "responses.delete": store.delete,
    }
