"""Puts the parts together, and serves until a signal comes or the engine fails."""

import logging
import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from wsgiref.types import WSGIApplication

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.random_weights import random_checkpoint
from nemo_inference.cluster.job import join
from nemo_inference.cluster.launcher import assigned
from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.grammar import GrammarCompiler
from nemo_inference.engine.loop import Engine
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.jobs.room import Room
from nemo_inference.runner.describing import describe
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.server.access import has_key
from nemo_inference.server.app import create_app
from nemo_inference.server.batches.folder import StateFolder
from nemo_inference.server.batches.manager import Batches
from nemo_inference.server.images import Images
from nemo_inference.server.listener import Listener
from nemo_inference.server.metrics import Throughput
from nemo_inference.server.nemo.chat import templates
from nemo_inference.server.policy import Policy
from nemo_inference.server.provenance import provenance
from nemo_inference.server.service import Service
from nemo_inference.server.tenure import LAST_STEP_SECONDS, Tenure, exit_in_a_step
from nemo_inference.settings import Settings
from nemo_inference.step import Runner

log = logging.getLogger(__name__)

_REPORT_SECONDS = 10
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def load(settings: Settings) -> tuple[Checkpoint, ModelRunner]:
    if (layout := settings.layout).size > 1 and assigned():  # first, so that they learn at once if this rank fails
        join(layout.size, str(layout), settings.nodes, settings.join_timeout)
    if settings.random_weights:
        checkpoint = random_checkpoint(settings.model, settings.chat_template)
    else:
        checkpoint = open_checkpoint(settings.model, settings.tokenizer, settings.chat_template)
    return checkpoint, ModelRunner(checkpoint, settings)


def start_engine(settings: Settings, checkpoint: Checkpoint, replicas: Sequence[Runner]) -> Engine:
    rows, length = settings.max_batch_size, checkpoint.architecture.context_length
    buffer = BatchBuffer(rows, settings.max_queue, settings.batch_wait_ms / 1000, len(replicas))

    def scheduler(runner: Runner) -> Scheduler:
        sizes = runner.cache_blocks, length, rows, runner.step_tokens, runner.stages
        draft_budget = runner.draft_budget if settings.speculation else 0
        return Scheduler(*sizes, prefix_cache=settings.prefix_cache, draft_budget=draft_budget)

    return Engine(buffer, [(scheduler(runner), runner) for runner in replicas])


def start_service(settings: Settings, checkpoint: Checkpoint, replicas: Sequence[Runner], policy: Policy) -> Service:
    template, sentence_template = [checkpoint.chat_template] * 2 if settings.chat_template else templates(checkpoint)
    return Service(
        name=settings.served_model_name or settings.model,
        architecture=checkpoint.architecture,
        tokenizer=checkpoint.tokenizer,
        eos_ids=checkpoint.eos_ids,
        chat_template=template,
        sentence_template=sentence_template,
        grammars=GrammarCompiler(checkpoint.tokenizer.to_json(), checkpoint.eos_ids),
        images=Images.of(checkpoint, settings),
        engine=start_engine(settings, checkpoint, replicas),
        policy=policy,
        for_nemo_clients=bool(checkpoint.nemo_config),
        takes_any_name=bool(checkpoint.nemo_config) and not settings.served_model_name,
    )


def start_batches(
    settings: Settings, checkpoint: Checkpoint, runner: ModelRunner, service: Service, folder: StateFolder
) -> Batches:
    room = Room(service.engine.buffer.background_capacity)
    return Batches(folder, service, provenance(settings, checkpoint, runner, service), room)


def lead(
    settings: Settings,
    policy: Policy,
    checkpoint: Checkpoint,
    runner: ModelRunner,
    listener: Listener,
    folder: StateFolder,
) -> None:
    """Rank 0's life."""
    service = start_service(settings, checkpoint, runner.replicas, policy)
    service = replace(service, description=describe(settings, runner))
    tenure = Tenure(service.engine, runner.ranks)
    with closing(start_batches(settings, checkpoint, runner, service, folder)) as batches:
        serve(create_app(service, batches), service, listener, takes_uploads=True)
    tenure.end()


def serve(app: WSGIApplication, service: Service, listener: Listener, takes_uploads: bool = False) -> None:
    """Returns once the engine has been stopped, as by a signal, and its threads have left."""
    engine = service.engine
    if threading.current_thread() is threading.main_thread():
        _stop_on_signals(engine)
    listener.start(app, engine.buffer.capacity, lambda header: takes_uploads and has_key(service.policy, header))
    log.info("ready at %s", listener.url)
    throughput = Throughput(engine)
    while not engine.wait(_REPORT_SECONDS):
        throughput.log()
    deadline = time.monotonic() + (0 if engine.failed else service.policy.shutdown_grace)
    if left := len(engine.buffer):
        log.info("stopping: %d queries have %g s to finish", left, service.policy.shutdown_grace)
    while len(engine.buffer) and time.monotonic() < deadline:
        time.sleep(0.02)
    engine.stop()
    has_left = engine.join(LAST_STEP_SECONDS)
    listener.stop(0 if engine.failed else deadline - time.monotonic())
    if not has_left:
        exit_in_a_step(engine.failed)
    engine.raise_if_failed()


def _stop_on_signals(engine: Engine) -> None:
    def first(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, second)
        threading.Thread(target=engine.stop_admitting).start()  # this thread may be holding a lock that it needs

    def second(number: int, _: object) -> None:
        os._exit(128 + number)  # a container's first process has no default action

    for number in _STOP_SIGNALS:
        signal.signal(number, first)
