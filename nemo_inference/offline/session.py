"""Rank 0's loaded model, with an engine and no server."""

from collections.abc import Generator, Iterable
from dataclasses import replace
from functools import partial

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.engine.call import Caller
from nemo_inference.errors import EngineStoppedError
from nemo_inference.jobs.room import Room
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.server import serving
from nemo_inference.server.openai.answering import answers
from nemo_inference.server.openai.requests import Json, Request
from nemo_inference.server.policy import Policy
from nemo_inference.server.provenance import provenance
from nemo_inference.server.tenure import Tenure
from nemo_inference.settings import Settings


class Session:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, runner: ModelRunner) -> None:
        self.service = replace(serving.start_service(settings, checkpoint, runner.replicas, Policy()), job=Caller())
        buffer = self.service.engine.buffer
        self._room = Room(min(buffer.capacity, buffer.background_capacity))  # its queries are live, for larger steps
        self.provenance = partial(provenance, settings, checkpoint, runner, self.service)
        self.close = Tenure(self.service.engine, runner.ranks).end

    def answers(
        self, requests: Iterable[Request], seed: int, name: str | None = None
    ) -> Generator[list[tuple[Request, Json]], None, None]:
        service = replace(self.service, name=name or self.service.name)
        try:
            yield from answers(service, requests, seed, self._room)
        except EngineStoppedError:
            service.engine.raise_if_failed()
            raise
