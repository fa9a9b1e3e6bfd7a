"""Steps padded to a few sizes, in fixed buffers, so that a CUDA graph can replay each size."""

import atexit
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nemo_inference.kernels.interface import Batch


def padded_sizes(step_tokens: int) -> list[int]:
    """Padding within a matrix tile costs next to nothing, so the sizes follow the tiles' heights."""
    sizes = [1, 4, 16, 32, 64, 128, 192, *range(256, step_tokens, 128)]
    return [size for size in sizes if size < step_tokens] + [step_tokens]


class Replay:
    """A step's logits last until the next step. One that wants more than a row's worth for each row is not padded."""

    def __init__(
        self, forward: Callable[[Batch], Tensor], device: torch.device, step_tokens: int, rows: int, blocks: int
    ) -> None:
        self.sizes = padded_sizes(step_tokens)
        self._forward = forward
        self._rows = min(rows, step_tokens)
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self._buffers = Batch(
            zeros(step_tokens), zeros(step_tokens), zeros(self._rows + 1), zeros(self._rows, blocks), zeros(self._rows)
        )
        self._logits = torch.empty_like(forward(self._padded(step_tokens)))
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def capture(self) -> None:
        atexit.register(self.release)
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self.sizes):  # the others then fit in the memory of the largest
            self._run(size)  # compiles what it needs
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # NCCL's watchdog polls the GPU
                self._run(size)
            self._graphs[size] = graph

    def release(self) -> None:
        """NCCL cannot shut down while a graph holds its kernels."""
        self._graphs.clear()
        atexit.unregister(self.release)

    def __call__(self, batch: Batch, size: int | None = None) -> Tensor:
        tokens, (rows, width), wanted = len(batch.tokens), batch.blocks.shape, len(batch.wanted)
        if wanted > self._rows:
            return self._forward(batch)
        size = size or next(size for size in self.sizes if size >= tokens)
        buffers = self._buffers  # what earlier steps left in the padding is in range, and harmless
        buffers.tokens[:tokens] = batch.tokens
        buffers.positions[:tokens] = batch.positions
        buffers.starts.fill_(tokens)[:rows] = batch.starts[:rows]
        buffers.blocks[:rows, :width] = batch.blocks
        buffers.wanted.zero_()[:wanted] = batch.wanted
        if graph := self._graphs.get(size):
            graph.replay()
        else:
            self._run(size)
        return self._logits[:wanted]

    def _padded(self, size: int) -> Batch:
        tokens, positions, starts, blocks, wanted = self._buffers
        rows = min(size, self._rows)
        return Batch(tokens[:size], positions[:size], starts[: rows + 1], blocks[:rows], wanted[:rows])

    def _run(self, size: int) -> None:
        logits = self._forward(self._padded(size))
        self._logits[: len(logits)] = logits
