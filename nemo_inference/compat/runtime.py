"""A loaded model in a program that every rank runs. Rank 0 generates or serves; the others follow it."""

import atexit
import logging
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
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
from nemo_inference.engine.call import Caller
from nemo_inference.environment import warn_of_unread
from nemo_inference.errors import FatalError, InvalidRequestError, StartupError, StepError
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.model import LoadedModel
from nemo_inference.protocols.nemo import generation
from nemo_inference.server import serving
from nemo_inference.server.app import create_app
from nemo_inference.server.listener import Listener
from nemo_inference.server.policy import Policy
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
        if layout.pipeline > (layers := shape.num_layers):
            raise StartupError(f"{PIPELINE}={layout.pipeline} needs as many layers, and the model has {layers}")
        warn_of_unread([*Policy.__annotations__, "join_timeout", "rank_timeout"], "NeMo's script and classes")
        self._policy = Policy.from_environment()
        self._model = model = LoadedModel(settings, checkpoint)
        self.ranks = model.ranks
        self.ranks.dismiss_at_exit()
        model.frontend = replace(model.make_frontend(), for_nemo_clients=True, takes_any_name=True)
        model.frontend.engine.stop()  # until a call or the server starts one
        self._serves = False
        self._lock = threading.Lock()

    @property
    def frontend(self) -> Frontend:
        return self._model.frontend

    def generate(self, inputs: Any, keywords: Mapping[str, Any]) -> Results | None:
        """Every rank gets rank 0's results or its error, but one that only follows gets None for an error."""
        if self.ranks.rank:
            return self._follow(inputs)
        with self._lock:
            if not self._serves:
                return self._lead(inputs, keywords)
        return _complete(self.frontend, inputs, keywords)

    def open_app(self) -> Flask:
        with self._lock:
            if not self._serves and self.ranks.rank == 0:
                self._summon()
                self._serves = True
                self._model.start()
                atexit.register(self._model.stop)
        return create_app(self.frontend, self._policy)

    def serve(self, app: Flask, listener: Listener | None) -> NoReturn:
        """Only rank 0 has a listener. This ends the program, because the other ranks have ended theirs."""
        while listener is None:
            self._follow(None)
        serving.serve(app, self._model, self._policy, listener)
        raise SystemExit(0)

    def _lead(self, inputs: Any, keywords: Mapping[str, Any]) -> Results:
        self._send([_Command.GENERATE, _digest(inputs) if self.ranks.size > 1 else 0])
        frontend = self._model.start()
        try:
            results = _complete(frontend, inputs, keywords)
        except BaseException as error:
            self._release()
            self._send({"error": str(error) or repr(error), "invalid": isinstance(error, InvalidRequestError)})
            raise
        self._release()
        self._send({"token_ids": results.token_ids, "logprobs": results.logprobs}, results.full_logprobs)
        return results

    def _release(self) -> None:
        self._model.stop(patience=threading.TIMEOUT_MAX / 2)
        self.frontend.engine.raise_if_failed()

    def _follow(self, inputs: Any) -> Results | None:
        (command, detail), _ = self._receive()
        if command == _Command.SERVE and _world_collectives() == detail:
            self._broadcast_choice()
        with torch.autocast(self.ranks.device.type, enabled=False):  # a Trainer may have turned it on
            self._model.runner.follow()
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


def _complete(frontend: Frontend, inputs: Any, keywords: Mapping[str, Any]) -> Results:
    request = calls.to_request(inputs, keywords)
    result = frontend.prepare(request, Caller()).run_in_parts()
    tables = [table for events in result.choices for table in generation.full_logprobs(events)]
    return Results(
        generation.token_ids(result),
        generation.logprobs(result) if request.scoring else None,
        torch.from_numpy(np.concatenate(tables)) if tables else None,
    )
