"""A loaded model in a program that every rank runs. Rank 0 generates or serves; the others follow it."""

import atexit
import logging
import threading
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial
from typing import Any, NoReturn

import numpy as np
import orjson
import torch
import torch.distributed as dist
from flask import Flask
from torch import Tensor

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.compat import calls
from nemo_inference.compat.calls import Results
from nemo_inference.compat.keys import PIPELINE, TENSOR
from nemo_inference.engine.loop import Engine
from nemo_inference.environment import warn_of_unread
from nemo_inference.errors import FatalError, InvalidRequestError, StartupError, StepError
from nemo_inference.query import Output, Query
from nemo_inference.runner.describing import describe
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.server import serving
from nemo_inference.server.app import create_app
from nemo_inference.server.listener import Listener
from nemo_inference.server.nemo import generation
from nemo_inference.server.policy import Policy
from nemo_inference.server.tenure import Tenure
from nemo_inference.settings import Settings

log = logging.getLogger(__name__)


class _Command(IntEnum):
    GENERATE = 1  # then come steps, a stop, and the outcome
    SERVE = 2  # then come steps, until the program ends


class Runtime:
    """Only one thread at a time may use the ranks, so each call has an engine of its own, and the ranks are
    the caller's again when it returns. Serving keeps them for good, and later calls share its engine."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        shape, layout = checkpoint.architecture, settings.layout
        if layout.tensor not in (sizes := shape.tensor_parallel_sizes()):
            raise StartupError(f"{TENSOR}={layout.tensor} cannot split this model; those that can: {str(sizes)[1:-1]}")
        if layout.pipeline > shape.num_layers:
            raise StartupError(
                f"{PIPELINE}={layout.pipeline} needs as many layers, and the model has {shape.num_layers}"
            )
        warn_of_unread([*Policy.__annotations__, "join_timeout", "rank_timeout"], "NeMo's script and classes")
        policy = Policy.from_environment()
        self._runner = ModelRunner(checkpoint, settings)
        self.ranks = self._runner.ranks
        self.ranks.dismiss_at_exit()
        parts = settings, checkpoint, self._runner.replicas
        self._start_engine = partial(serving.start_engine, *parts)
        self.service = replace(serving.start_service(*parts, policy), for_nemo_clients=True, takes_any_name=True)
        self.service = replace(self.service, description=describe(settings, self._runner))
        self.service.engine.stop()
        self._serves = False
        self._lock = threading.Lock()

    def generate(self, inputs: Any, keywords: Mapping[str, Any]) -> Results | None:
        """Every rank gets rank 0's results or its error, but one that only follows gets None for an error."""
        if self.ranks.rank:
            return self._follow(inputs)
        with self._lock:
            if not self._serves:
                return self._lead(inputs, keywords)
        return _complete(self.service.engine, calls.queries(self.service, inputs, keywords))

    def open_app(self) -> Flask:
        with self._lock:
            if not self._serves and self.ranks.rank == 0:
                self._summon()
                self._serves = True
                self.service = replace(self.service, engine=self._start_engine())
                atexit.register(Tenure(self.service.engine, self.ranks).end)
        return create_app(self.service)

    def serve(self, app: Flask, listener: Listener | None) -> NoReturn:
        """Rank 0 brings the listener. This ends the program, because the other ranks have ended theirs."""
        while listener is None:
            self._follow(None)
        serving.serve(app, self.service, listener)
        raise SystemExit(0)

    def _lead(self, inputs: Any, keywords: Mapping[str, Any]) -> Results:
        self._send([_Command.GENERATE, _digest(inputs) if self.ranks.size > 1 else 0])
        engine = self._start_engine()
        try:
            with self.ranks.working(engine.fail):
                results = _complete(engine, calls.queries(self.service, inputs, keywords))
        except BaseException as error:
            self._release(engine)
            self._send({"error": str(error) or repr(error), "invalid": isinstance(error, InvalidRequestError)})
            raise
        self._release(engine)
        self._send({"token_ids": results.token_ids, "logprobs": results.logprobs}, results.full_logprobs)
        return results

    def _release(self, engine: Engine) -> None:
        engine.stop()
        with self.ranks.working():
            engine.join(threading.TIMEOUT_MAX / 2)
        engine.raise_if_failed()
        self.ranks.send_stop()

    def _follow(self, inputs: Any) -> Results | None:
        (command, detail), _ = self._receive()
        if command == _Command.SERVE and _world_collectives() == detail:
            self._broadcast_choice()
        with torch.autocast(self.ranks.device.type, enabled=False):  # a Trainer may have turned it on
            self._runner.follow()
        if command == _Command.SERVE:
            raise SystemExit(0)
        outcome, table = self._receive()
        if "error" in outcome:
            if inputs is None:
                return None
            raise InvalidRequestError(None, outcome["error"]) if outcome["invalid"] else StepError(outcome["error"])
        if inputs is not None and _digest(inputs) != detail:
            log.error("rank %d gets the reply to rank 0's inputs, not its own: ranks share one model", self.ranks.rank)
        return Results(outcome["token_ids"], outcome["logprobs"], table)

    def _summon(self) -> None:
        """In NeMo's scripts the other ranks wait for a broadcast 0, and only then call `generate(model)`.
        One that calls it at once sees from the count of collectives that it has yet to take that broadcast."""
        if self.ranks.size > 1:
            count = _world_collectives()
            (choice := threading.Thread(target=self._broadcast_choice, daemon=True)).start()
            self._send([_Command.SERVE, count])
            with self.ranks.waiting():
                choice.join()

    def _broadcast_choice(self) -> None:
        self.ranks.bind_thread()
        dist.broadcast(torch.zeros(1, dtype=torch.int64, device=self.ranks.device), 0)

    def _send(self, value: object, table: Tensor | None = None) -> None:
        if self.ranks.size > 1:
            message = {"json": np.frombuffer(orjson.dumps(value), np.uint8)}
            with self.ranks.waiting():
                self.ranks.send(message if table is None else {**message, "table": table.numpy()})

    def _receive(self) -> tuple[Any, Tensor | None]:
        """When rank 0's program has ended, so does this one; rank 0's exit code tells how it went."""
        with self.ranks.waiting(), suppress(FatalError):
            if message := self.ranks.receive():
                table = torch.from_numpy(message["table"]) if "table" in message else None
                return orjson.loads(message["json"].data), table
        raise SystemExit(0)


def _digest(inputs: Any) -> int:
    with suppress(InvalidRequestError):
        return zlib.crc32(ascii(calls.plain(inputs)).encode())
    return 0


def _world_collectives() -> int:
    world: Any = dist.group.WORLD
    return int(world._get_sequence_number_for_group())


def _complete(engine: Engine, queries: Sequence[Query]) -> Results:
    outputs: list[list[Output]] = []
    for first in range(0, len(queries), room := engine.buffer.capacity):
        outputs += engine.buffer.put(queries[first : first + room]).results()
    tables = [output.vocabulary_logprobs for row in outputs for output in row if output.vocabulary_logprobs is not None]
    return Results(
        generation.token_ids(queries, outputs),
        generation.logprobs(outputs) if queries[0].scoring else None,
        torch.from_numpy(np.concatenate(tables)) if tables else None,
    )
