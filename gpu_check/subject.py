"""A server with random weights in this process, and what can be measured on it."""

import gc
import json
import random
import statistics
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpu_check import load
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
class Scale:
    shape: str
    callers: int
    shrink: int  # divides the lengths of prompts and answers
    rounds: int


@dataclass(frozen=True)
class Subject:
    scale: Scale
    runner: ModelRunner
    frontend: Frontend
    url: str

    def logprobs(self) -> Tensor:
        """Of the whole vocabulary, after each token of one prompt."""
        prompt = random.Random(0).choices(range(self.frontend.architecture.vocab_size), k=400 // self.scale.shrink)
        [outputs] = self.frontend.engine.buffer.put([Query(prompt, 1, scoring=Scoring(True, 0, True))]).results()
        return torch.cat([torch.tensor(output.vocabulary_logprobs) for output in outputs])

    def changed_replies(self) -> tuple[int, int]:
        """How many replies over HTTP differ in a crowd from what they are alone, and of how many."""
        rng, vocab_size = random.Random(1), self.frontend.architecture.vocab_size
        bodies = [
            {
                "sentences": [
                    rng.choices(range(vocab_size), k=1 + rng.choice([8, 100, 700, 3000]) // self.scale.shrink)
                ],
                "tokens_to_generate": 1 + rng.randrange(48) // self.scale.shrink,
                "greedy": n % 4 == 0,
                "top_k": rng.choice([0, 40]),
                "repetition_penalty": rng.choice([1, 1.3]),
                "compute_logprob": True,
                "random_seed": n,
            }
            for n in range(min(24, self.scale.callers))
        ]

        def ask(body: dict[str, Any]) -> bytes:
            return _post(self.url + "/generate", body)

        alone = list(map(ask, bodies))
        with ThreadPoolExecutor(len(bodies) + 1) as pool:
            crowd = pool.submit(self._engine_rate, self.scale.callers // 2)
            together = list(pool.map(ask, bodies))
            crowd.result()
        return sum(a != b for a, b in zip(alone, together, strict=True)), len(bodies)

    def engine_rate(self, callers: int) -> float:
        """Callers put their queries straight into the buffer."""
        return statistics.median(self._engine_rate(callers) for _ in range(self.scale.rounds))

    def http_rate(self, callers: int) -> float:
        sizes = callers, self.frontend.architecture.vocab_size, self.scale.shrink
        command = [sys.executable, load.__file__, self.url, *map(str, sizes)]
        return statistics.median(float(subprocess.check_output(command)) for _ in range(self.scale.rounds))

    def _engine_rate(self, callers: int) -> float:
        sampling, buffer = Sampling(temperature=load.TEMPERATURE, top_p=load.TOP_P), self.frontend.engine.buffer

        def ask(request: Request, *_: object) -> int:
            assert isinstance(request.prompt, list)
            return len(buffer.put([Query(request.prompt, request.tokens, sampling)]).results()[0])

        return load.rate(ask, load.workload(callers, self.frontend.architecture.vocab_size, self.scale.shrink), callers)


def _post(url: str, body: dict[str, Any]) -> bytes:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        return bytes(response.read())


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
        self._runner = runner

    def collect(self) -> list[Output]:
        return self._runner.collect()

    def submit(self, step: Step) -> None:
        run = blocks_for(load.LONGEST)
        self._runner.submit(
            [replace(row, blocks=range(row.ticket.id * run, (row.ticket.id + 1) * run)) for row in step]
        )


@contextmanager
def serving(scale: Scale, kind: Any = None, unpaged: bool = False, **options: Any) -> Iterator[Subject]:
    settings = Settings(model=scale.shape, random_weights=True, max_batch_size=scale.callers, **options)
    settings = replace(settings, prefix_cache=not unpaged)
    model = LoadedModel(settings, backend=kind and _OtherKernels(settings, kind))
    runner, listener = model.runner, Listener("127.0.0.1", 0)
    frontend = model.start([_Unpaged(runner.replicas[0])] if unpaged else ())
    listener.start(create_app(frontend, Policy()), frontend.engine.buffer.capacity)
    gc.freeze()  # as `serve` does
    try:
        yield Subject(scale, runner, frontend, listener.url)
    finally:
        model.stop(patience=30)
        listener.stop()
        gc.unfreeze()
        runner.close()
