"""Steps padded to a few sizes, in fixed buffers, so that a CUDA graph can replay each size."""

import atexit
import weakref
from functools import partial

import torch
from torch import Tensor

from nemo_inference.kernels.interface import NO_ADAPTER, Batch
from nemo_inference.model.gpt import Model
from nemo_inference.step import StateSlots

_capturing: "weakref.WeakSet[CudaGraphRunner]" = weakref.WeakSet()  # weak, so that it keeps no model in memory


def padded_sizes(step_tokens: int) -> list[int]:
    """Padding within a matrix tile costs next to nothing, so the sizes follow the tiles' heights."""
    sizes = [1, 4, 16, 32, 64, 128, 192, *range(256, step_tokens, 128)]
    return [size for size in sizes if size < step_tokens] + [step_tokens]


class CudaGraphRunner:
    """A result is valid until the next step. A step that needs more than `rows` rows of logits runs without a graph.
    Steps with LoRA adapters have graphs of their own."""

    def __init__(self, model: Model, step_tokens: int, rows: int, blocks: int) -> None:
        self.sizes = padded_sizes(step_tokens)
        self._model = model
        self._rows = min(rows, step_tokens)
        zeros = partial(torch.zeros, dtype=torch.int32, device=model.kernels.device)
        self._buffers = Batch(
            zeros(step_tokens), zeros(step_tokens), zeros(self._rows + 1), zeros(self._rows, blocks), zeros(self._rows)
        )
        if model.shard.whole.is_recurrent:
            self._buffers = self._buffers._replace(states=zeros(self._rows, len(StateSlots._fields)))
        self._adapters = zeros(step_tokens)
        self._hidden = zeros(0 if model.is_first else step_tokens, model.shard.whole.hidden_size, dtype=torch.float32)
        self._out = torch.empty_like(self._forward(step_tokens))
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._adapted_graphs: dict[int, torch.cuda.CUDAGraph] = {}

    @property
    def is_captured(self) -> bool:
        return bool(self._graphs)

    def capture(self) -> None:
        _capturing.add(self)
        atexit.unregister(_release_all)
        atexit.register(_release_all)  # last, so that it runs before the process groups are destroyed
        self._pool = torch.cuda.graph_pool_handle()
        self._capture(self._graphs, adapted=False)
        self.capture_adapted()

    def capture_adapted(self) -> None:
        """For the adapters that the model has now. It may come between two steps."""
        self._adapted_graphs.clear()
        if self._graphs and self._model.adapters.numbers:
            self._capture(self._adapted_graphs, adapted=True)

    def release(self) -> None:
        """NCCL cannot shut down while a graph holds its kernels."""
        self._graphs.clear()
        self._adapted_graphs.clear()

    def __call__(self, batch: Batch, hidden: Tensor | None = None, size: int | None = None) -> Tensor:
        tokens, (rows, width), wanted = len(batch.tokens), batch.blocks.shape, len(batch.wanted)
        if wanted > self._rows:
            return self._model(batch, hidden)
        size = size or next(size for size in self.sizes if size >= tokens)
        buffers = self._buffers  # what earlier steps left in the padding is in range, and harmless
        buffers.tokens[:tokens] = batch.tokens
        buffers.positions[:tokens] = batch.positions
        buffers.starts.fill_(tokens)[:rows] = batch.starts[:rows]
        buffers.blocks[:rows, :width] = batch.blocks
        buffers.wanted.zero_()[:wanted] = batch.wanted
        if buffers.states is not None and batch.states is not None:
            buffers.states[:rows] = batch.states
        if hidden is not None:
            self._hidden[:tokens] = hidden
        if batch.adapters is not None:
            self._adapters.fill_(NO_ADAPTER)[:tokens] = batch.adapters
        if graph := (self._graphs if batch.adapters is None else self._adapted_graphs).get(size):
            graph.replay()
        else:
            self._run(size, batch.adapters is not None)
        return self._out[: wanted if self._model.is_last else tokens]

    def _capture(self, graphs: dict[int, torch.cuda.CUDAGraph], adapted: bool) -> None:
        """It may follow a step, whose rows would reach beyond a smaller size's tokens."""
        self._buffers.starts.zero_()  # with no rows, the trial runs write nothing to the cache
        self._buffers.wanted.zero_()
        self._adapters.fill_(NO_ADAPTER)
        for size in reversed(self.sizes):  # the others then fit in the memory of the largest
            self._run(size, adapted)  # compiles the kernels for this size
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):  # NCCL's watchdog polls
                self._run(size, adapted)
            graphs[size] = graph

    def _forward(self, size: int, adapted: bool = False) -> Tensor:
        tokens, positions, starts, blocks, wanted, states, _ = self._buffers
        rows = min(size, self._rows)
        batch = Batch(tokens[:size], positions[:size], starts[: rows + 1], blocks[:rows], wanted[:rows], states)
        return self._model(batch._replace(adapters=self._adapters[:size]) if adapted else batch, self._hidden[:size])

    def _run(self, size: int, adapted: bool) -> None:
        out = self._forward(size, adapted)
        self._out[: len(out)] = out


def _release_all() -> None:
    for runner in _capturing:
        runner.release()
