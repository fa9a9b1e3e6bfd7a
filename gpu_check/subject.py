"""A server with random weights in this process, and what can be measured on it."""

import gc
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpu_check import load
from gpu_check.server import CheckSize, Server
from nemo_inference.bench.workloads import Request
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.model import LoadedModel
from nemo_inference.kernels.choice import Backend
from nemo_inference.kernels.interface import Kernels
from nemo_inference.query import Output, Query, Sampling, Scoring
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.server.app import create_app
from nemo_inference.server.listener import Listener
from nemo_inference.server.policy import Policy
from nemo_inference.settings import Settings
from nemo_inference.step import Runner, Step, blocks_for


@dataclass(frozen=True)
class Subject(Server):
    runner: ModelRunner
    frontend: Frontend

    def logprobs(self) -> Tensor:
        """Of the whole vocabulary, after each token of the scale's prompt."""
        query = Query(self.scale.prompt, 1, scoring=Scoring(True, 0, True))
        [outputs] = self.frontend.engine.buffer.put([query]).results()
        return torch.cat([torch.tensor(output.vocabulary_logprobs) for output in outputs])

    def engine_rate(self, callers: int) -> float:
        """Callers put their queries straight into the buffer."""
        return statistics.median(self._engine_rate(callers) for _ in range(self.scale.rounds))

    def _engine_rate(self, callers: int) -> float:
        sampling, buffer = Sampling(temperature=load.TEMPERATURE, top_p=load.TOP_P), self.frontend.engine.buffer

        def ask(request: Request, *_: object) -> int:
            assert isinstance(request.prompt, list)
            return len(buffer.put([Query(request.prompt, request.tokens, sampling)]).results()[0])

        return load.rate(ask, load.workload(callers, self.scale.vocab_size, self.scale.shrink), callers)


class _OtherKernels(Backend):
    def __init__(self, settings: Settings, kind: Any) -> None:
        super().__init__(settings, torch.bfloat16)
        self._kind = kind

    def kernels(self, device: torch.device, threads: int) -> Kernels:
        from nemo_inference.kernels.cuda.gpu import Gpu

        made: Kernels = self._kind(self.dtype, device, Gpu.of(device))
        return made


class _Unpaged:
    """Gives each query id a run of blocks of its own. Ids stay below the number of callers."""

    def __init__(self, runner: Runner) -> None:
        self.depth, self.stages = runner.depth, runner.stages
        self.step_tokens, self.draft_budget, self.cache_blocks = runner.step_tokens, 0, runner.cache_blocks
        self.cache_states, self.draft_model = runner.cache_states, runner.draft_model
        self._runner, self.command, self.adapters = runner, runner.command, runner.adapters

    def collect(self) -> list[Output]:
        return self._runner.collect()

    def submit(self, step: Step) -> None:
        run = blocks_for(load.LONGEST)
        self._runner.submit(
            [replace(row, blocks=range(row.ticket.id * run, (row.ticket.id + 1) * run)) for row in step]
        )


@contextmanager
def serving(scale: CheckSize, kind: Any = None, unpaged: bool = False, **options: Any) -> Iterator[Subject]:
    settings = Settings(model=scale.shape, random_weights=True, max_batch_size=scale.callers, **options)
    settings = replace(settings, prefix_cache=not unpaged)
    model = LoadedModel(settings, backend=kind and _OtherKernels(settings, kind))
    runner, listener = model.runner, Listener("127.0.0.1", 0)
    frontend = model.start([_Unpaged(runner.replicas[0])] if unpaged else ())
    listener.start(create_app(frontend, Policy()), frontend.engine.buffer.capacity)
    gc.freeze()  # as `serve` does
    try:
        yield Subject(scale, listener.url, runner, frontend)
    finally:
        model.stop(patience=30)
        listener.stop()
        gc.unfreeze()
        runner.close()
