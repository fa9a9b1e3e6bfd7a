"""Rank 0 as a server: it serves until a signal comes or the engine fails."""

import logging
import os
import signal
import threading
import time
from contextlib import closing
from wsgiref.types import WSGIApplication

from nemo_inference.engine.loop import Engine
from nemo_inference.frontend.model import LoadedModel, exit_in_a_step
from nemo_inference.jobs.folder import StateFolder
from nemo_inference.protocols.openai.batches.manager import Batches
from nemo_inference.server.access import has_key
from nemo_inference.server.app import create_app
from nemo_inference.server.listener import Listener
from nemo_inference.server.metrics import Throughput
from nemo_inference.server.policy import Policy

log = logging.getLogger(__name__)

_REPORT_SECONDS = 10
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def lead(model: LoadedModel, policy: Policy, listener: Listener, folder: StateFolder) -> None:
    """Starts the model, and serves every route, the Batch API's included."""
    frontend = model.start()
    with closing(Batches(folder, frontend, model.fingerprint(), policy.api_key)) as batches:
        serve(create_app(frontend, policy, batches), model, policy, listener, uploads=True)


def serve(app: WSGIApplication, model: LoadedModel, policy: Policy, listener: Listener, uploads: bool = False) -> None:
    """Serves a model that has been started. Returns once a signal has stopped it, and raises if its engine fails."""
    engine = model.frontend.engine
    stop_on_signals(engine)
    listener.start(app, engine.buffer.capacity, lambda header: uploads and has_key(policy, header))
    until_stopped(engine, listener.url, model.runner.warning)
    deadline = time.monotonic() + policy.shutdown_grace
    has_stopped = model.stop(policy.shutdown_grace)
    listener.stop(0 if engine.failed else deadline - time.monotonic())
    if not has_stopped:
        exit_in_a_step(engine.failed)
    engine.raise_if_failed()


def until_stopped(engine: Engine, url: str, warning: str) -> None:
    if warning:
        log.warning(warning)  # again, since the load's lines may have pushed it out of sight
    throughput = Throughput(engine)
    log.info("ready at %s", url)
    while not engine.wait(_REPORT_SECONDS):
        throughput.log()


def stop_on_signals(engine: Engine) -> None:
    def first(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, second)
        threading.Thread(target=engine.stop_admitting).start()  # this thread may be holding a lock that it needs

    def second(number: int, _: object) -> None:
        os._exit(128 + number)  # a container's first process has no default action

    for number in _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
        signal.signal(number, first)
