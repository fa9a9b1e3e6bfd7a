"""Puts the parts together, and serves until a signal comes or the engine fails."""

import logging
import os
import signal
import threading
from collections.abc import Sequence
from wsgiref.types import WSGIApplication

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.random_weights import random_checkpoint
from nemo_inference.cluster.job import join
from nemo_inference.cluster.place import assigned
from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.grammar import GrammarCompiler
from nemo_inference.engine.loop import Engine
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.errors import FatalError
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.server.app import create_app
from nemo_inference.server.listener import Listener
from nemo_inference.server.nemo.chat import templates
from nemo_inference.server.service import Service
from nemo_inference.settings import Settings
from nemo_inference.step import Runner

log = logging.getLogger(__name__)

LAST_STEP_SECONDS = 5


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
    return Engine(
        buffer, [(Scheduler(it.cache_blocks, length, rows, it.step_tokens, it.stages), it) for it in replicas]
    )


def start_service(settings: Settings, checkpoint: Checkpoint, replicas: Sequence[Runner]) -> Service:
    template, sentence_template = [checkpoint.chat_template] * 2 if settings.chat_template else templates(checkpoint)
    return Service(
        name=settings.served_model_name or settings.model,
        architecture=checkpoint.architecture,
        tokenizer=checkpoint.tokenizer,
        eos_ids=checkpoint.eos_ids,
        chat_template=template,
        sentence_template=sentence_template,
        grammars=GrammarCompiler(checkpoint.tokenizer.to_json(), checkpoint.eos_ids),
        engine=start_engine(settings, checkpoint, replicas),
        for_nemo_clients=bool(checkpoint.nemo_config),
        takes_any_name=bool(checkpoint.nemo_config) and not settings.served_model_name,
    )


def lead(settings: Settings, checkpoint: Checkpoint, runner: ModelRunner, listener: Listener) -> None:
    """Rank 0's life."""
    service = start_service(settings, checkpoint, runner.replicas)
    with runner.ranks.working(service.engine.fail):
        serve(create_app(service), service.engine, listener)
    runner.ranks.send_stop()


def serve(app: WSGIApplication, engine: Engine, listener: Listener) -> None:
    """Returns once the engine has been stopped, as by a signal, and its threads have left."""

    def on_signal(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        engine.stop()

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, on_signal)
        signal.signal(signal.SIGTERM, on_signal)
    listener.start(app, engine.buffer.capacity)
    log.info("ready at %s", listener.url)
    has_left = engine.join(LAST_STEP_SECONDS)
    listener.stop()
    if not has_left:  # Python cannot shut down cleanly around a thread that is inside a kernel or a collective
        log.warning("leaving a step unfinished")
        os._exit(engine.failed)
    if engine.failed:
        raise FatalError("the engine failed; the cause is above")
