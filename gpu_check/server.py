"""What can be asked of a server over HTTP, and a server of several ranks in processes of its own."""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpu_check import load
from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.random_weights import SHAPES
from nemo_inference.parallel import Layout

_START_SECONDS, _STOP_SECONDS = 900, 60


@dataclass(frozen=True)
class CheckSize:
    shape: str
    callers: int
    shrink: int  # divides the lengths of prompts and answers
    rounds: int

    @property
    def vocab_size(self) -> int:
        return SHAPES[self.shape].vocab_size

    @property
    def prompt(self) -> list[int]:
        """The one whose log-probabilities are compared."""
        return random.Random(0).choices(range(self.vocab_size), k=400 // self.shrink)


@dataclass(frozen=True)
class Server:
    scale: CheckSize
    url: str

    def http_rate(self, callers: int) -> float:
        sizes = callers, self.scale.vocab_size, self.scale.shrink
        return float(subprocess.check_output([sys.executable, load.__file__, self.url, *map(str, sizes)]))

    def prompt_logprobs(self) -> Tensor:
        """Of each token of the scale's prompt, after the first."""
        prompt = self.scale.prompt
        reply = self._generate({"sentences": [prompt], "tokens_to_generate": 1, "compute_logprob": True})
        return torch.tensor(json.loads(reply)["logprob"][0][: len(prompt) - 1])

    def replies(self) -> tuple[list[bytes], list[bytes]]:
        """To the same varied requests: alone, and in a crowd."""
        rng, scale = random.Random(1), self.scale
        lengths = [1 + rng.choice([8, 100, 700, 3000]) // scale.shrink for _ in range(min(24, scale.callers))]
        bodies = [
            {
                "sentences": [rng.choices(range(scale.vocab_size), k=length)],
                "tokens_to_generate": 1 + rng.randrange(48) // scale.shrink,
                "greedy": n % 4 == 0,
                "top_k": rng.choice([0, 40]),
                "repetition_penalty": rng.choice([1, 1.3]),
                "compute_logprob": True,
                "random_seed": n,
            }
            for n, length in enumerate(lengths)
        ]
        crowd = [
            {"sentences": [it.prompt], "tokens_to_generate": it.tokens}
            for it in load.workload(scale.callers, scale.vocab_size, scale.shrink)[: scale.callers // 2]
        ]
        alone = list(map(self._generate, bodies))
        with ThreadPoolExecutor(len(crowd) + len(bodies)) as pool:
            return alone, list(pool.map(self._generate, crowd + bodies))[len(crowd) :]

    def _generate(self, body: dict[str, Any]) -> bytes:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + "/generate", json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
            return bytes(response.read())


def layouts(shape: Architecture, ranks: int) -> list[Layout]:
    """Ways to use all the ranks: the widest tensor parallelism, and half of it with stages or with replicas."""
    widest = max(size for size in shape.tensor_parallel_sizes() if ranks % size == 0)
    half = widest // 2 if widest % 2 == 0 else 1
    stages = widest // half if widest > 1 else ranks
    sizes = (widest, 1), (half, stages), (half, 1), (1, 1)
    found = (Layout(tensor, pipeline, ranks // (tensor * pipeline)) for tensor, pipeline in sizes)
    return [it for it in dict.fromkeys(found) if ranks > 1 and it.pipeline <= shape.num_layers]


@contextmanager
def launched(scale: CheckSize, layout: Layout) -> Iterator[Server]:
    """`nemo-inference serve`, which starts its own ranks. It must also stop cleanly."""
    sizes = {"tensor-parallel": layout.tensor, "pipeline-parallel": layout.pipeline, "data-parallel": layout.data}
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        options = sizes | {"max-batch-size": scale.callers, "port": 0, "state-dir": Path(folder, "state")}
        command = [sys.executable, "-m", "nemo_inference", "serve", scale.shape, "--random-weights"]
        process = subprocess.Popen([*command, *(f"--{name}={value}" for name, value in options.items())], stderr=file)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (ready := re.search(r"ready at (\S+)\n", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start: {log.read_text()[-400:]}")
                time.sleep(0.2)
            yield Server(scale, ready[1])
            process.terminate()
            if code := process.wait(_STOP_SECONDS):
                raise RuntimeError(f"the server ended with code {code}: {log.read_text()[-400:]}")
        finally:
            process.kill()
            process.wait()
            print(log.read_text(), file=sys.stderr)
