"""What the torch and Triton back ends share: Python runs a program op by op, and its buffers are tensors."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor

from nemo_inference.kernels.interface import Batch, Collectives, Kernels
from nemo_inference.kernels.ops import (
    Add,
    AllReduce,
    AllReduceAdd,
    Attention,
    CacheGroup,
    Combine,
    Concat,
    Gate,
    GroupedLinear,
    Linear,
    Norm,
    Op,
    Program,
    Recurrence,
    Route,
    Scale,
    Select,
    TreeSum,
)
from nemo_inference.kernels.weights import WeightStore
from nemo_inference.step import BLOCK_TOKENS

_T = TypeVar("_T")


class ForwardContext:
    """One run of a program."""

    def __init__(self, buffers: dict[str, Tensor], batch: Batch | None) -> None:
        self.buffers = buffers
        self.derived: dict[str, Any] = {}  # what a back end has worked out from a buffer, for several ops
        self.adapters = batch and batch.adapters  # of the buffers' rows, which a select op changes
        self._batch = batch
        self._results: dict[Hashable, Any] = {}

    @property
    def batch(self) -> Batch:
        assert self._batch is not None
        return self._batch

    def once(self, function: Callable[..., _T], *arguments: Hashable) -> _T:
        """`function(batch, *arguments)`, computed once for all the layers that ask for the same."""
        if (key := (function, *arguments)) not in self._results:
            self._results[key] = function(self.batch, *arguments)
        return cast(_T, self._results[key])


Launch = Callable[[ForwardContext], Tensor]
"""Runs one op, and returns its output buffer."""

Observer = Callable[[Op, dict[str, Tensor]], object]
"""Sees the buffers after each op."""


class EagerProgram(Protocol):
    def __call__(self, input: Tensor, batch: Batch | None, observer: Observer | None = None) -> Tensor: ...


class EagerKernels(Kernels):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self._attentions: list[Attention] = []  # one for each layer of the cache
        self._state_sizes: list[int] = []  # of each recurrent layer

    def compile(self, program: Program, weights: WeightStore, tp_group: Collectives) -> EagerProgram:
        steps = []
        for index, op in enumerate(program.ops):
            if isinstance(op, Linear | GroupedLinear):
                self.matrices |= dict.fromkeys(op.weights, op)
            readers = program.readers(index, op.output)
            is_rounded = all(_rounds(reader, op.output) for reader in readers)
            launch = self._launch(op, weights, tp_group, self.dtype if is_rounded else torch.float32)
            spent = [buffer for buffer in op.reads if buffer != op.output and not program.readers(index, buffer)]
            steps.append((op, launch, spent))

        def run(input: Tensor, batch: Batch | None, observer: Observer | None = None) -> Tensor:
            context = ForwardContext(buffers := {program.input: input}, batch)
            for op, launch, spent in steps:
                buffers[op.output] = launch(context)
                if observer:
                    observer(op, buffers)
                for buffer in spent:
                    del buffers[buffer]
            return buffers[program.output]

        return run

    def use_one_tile_shape(self) -> None:
        """Give up speed for batch invariance, on a device where tiles round differently. Call it before `compile`."""
        raise NotImplementedError

    def embedding(self, name: str, weights: WeightStore) -> Callable[[Tensor], Tensor]:
        table = weights.table(name, self.device, self.dtype).data
        return lambda ids: table.index_select(0, ids).float()

    @property
    def block_bytes(self) -> int:
        return BLOCK_TOKENS * sum(_cache_columns(self._attentions)[0]) * self.dtype.itemsize

    @property
    def state_bytes(self) -> int:
        return 4 * sum(self._state_sizes)

    def allocate_cache(self, blocks: int, states: int = 0) -> None:
        (widths, places), slots = _cache_columns(self._attentions), blocks * BLOCK_TOKENS
        self._cache = torch.empty(slots * sum(widths), dtype=self.dtype, device=self.device)
        columns = [
            self._cache[slots * start : slots * stop].view(slots, stop - start)
            for start, stop in pairwise(accumulate(widths, initial=0))
        ]
        self._cache_layers = [
            columns[column][:, start : start + math.prod(shape)].unflatten(1, shape)
            for (column, start), shape in zip(places, map(_token_shape, self._attentions), strict=True)
        ]
        self._states = [torch.empty(states, size, device=self.device) for size in self._state_sizes]

    @abstractmethod
    def _norm(self, op: Norm, weights: WeightStore, dtype: torch.dtype) -> Launch:
        """`dtype` is the narrowest that the output may have: the model's, if all that read it would round to that."""

    @abstractmethod
    def _linear(self, op: Linear, weights: WeightStore, dtype: torch.dtype) -> Launch:
        """`dtype` is as for `_norm`."""

    @abstractmethod
    def _attention(self, op: Attention, weights: WeightStore, layer: int) -> Launch:
        """Its cache will be `_cache_layers[layer]`: [slots, key-value heads, 2, head size], or with 1 if latent."""

    @abstractmethod
    def _recurrence(self, op: Recurrence, weights: WeightStore, layer: int, dtype: torch.dtype) -> Launch:
        """Its states will be `_states[layer]`: [slots, the convolution's last inputs and then the heads' states]."""

    @abstractmethod
    def _gate(self, op: Gate) -> Launch: ...

    @abstractmethod
    def _route(self, op: Route, weights: WeightStore) -> Launch: ...

    @abstractmethod
    def _grouped_linear(self, op: GroupedLinear, weights: WeightStore, dtype: torch.dtype) -> Launch:
        """`dtype` is as for `_norm`."""

    @abstractmethod
    def _combine(self, op: Combine) -> Launch: ...

    @abstractmethod
    def _scale(self, op: Scale, weights: WeightStore) -> Launch: ...

    def _concat(self, op: Concat) -> Launch:
        """The buffers that it reads are joined, with a last column of zeros, and the columns picked from that."""
        widths = {name: max(run.start + run.size for run in op.runs if run.buffer == name) for name in op.reads}
        starts = dict(zip([*widths, None], accumulate(widths.values(), initial=0), strict=True))
        columns = [starts[name] + (start + n if name else 0) for name, start, size in op.runs for n in range(size)]
        index, is_in_order = torch.tensor(columns, device=self.device), columns == [*range(starts[None])]

        def launch(context: ForwardContext) -> Tensor:
            parts = [context.buffers[name][:, :width] for name, width in widths.items()]
            if is_in_order:
                return torch.cat(parts, dim=1)
            return torch.cat([*parts, parts[0].new_zeros(len(parts[0]), 1)], dim=1).index_select(1, index)

        return launch

    def _launch(self, op: Op, weights: WeightStore, tp_group: Collectives, dtype: torch.dtype) -> Launch:
        def reduce(context: ForwardContext) -> Tensor:
            tp_group.all_reduce(partial_sums := context.buffers[op.input])
            return partial_sums

        def tree_sum(context: ForwardContext, terms: int) -> Tensor:
            total = add_in_tree(context.buffers[op.input].unflatten(1, (terms, -1)).transpose(0, 1)).contiguous()
            tp_group.all_reduce_in_tree(total)
            return total

        match op:
            case Norm():
                return self._norm(op, weights, dtype)
            case Linear():
                return self._linear(op, weights, dtype)
            case Attention():
                self._attentions.append(op)
                return self._attention(op, weights, len(self._attentions) - 1)
            case Recurrence():
                self._state_sizes.append(op.spec.state_values)
                return self._recurrence(op, weights, len(self._state_sizes) - 1, dtype)
            case Gate():
                return self._gate(op)
            case Route():
                return self._route(op, weights)
            case GroupedLinear():
                return self._grouped_linear(op, weights, dtype)
            case Combine():
                return self._combine(op)
            case Scale():
                return self._scale(op, weights)
            case Concat():
                return self._concat(op)
            case AllReduce():
                return reduce
            case TreeSum():
                return partial(tree_sum, terms=op.terms)
            case Add():
                return lambda context: context.buffers[op.output].add_(context.buffers[op.input])
            case Select():
                return partial(_select, op)
        raise NotImplementedError(f"the {self.name} back end has no {type(op).__name__} op")


def add_in_tree(terms: Tensor) -> Tensor:
    """Over the first axis, in the order of a `TreeSum`. It overwrites the terms."""
    while len(terms) > 1:
        terms[:-1:2].add_(terms[1::2])
        terms = terms[::2]
    return terms[0]


def for_group(batch: Batch, group: CacheGroup) -> Batch:
    """With only that cache group's block tables."""
    return batch if group.of == 1 else batch._replace(blocks=batch.blocks[:, group.number :: group.of].contiguous())


def _select(op: Select, context: ForwardContext) -> Tensor:
    if (batch := context.batch).adapters is not None:
        context.adapters = batch.adapters[batch.wanted]
    return context.buffers[op.input][batch.wanted]


def _token_shape(op: Attention) -> tuple[int, ...]:
    return op.spec.num_kv_heads, 1 if op.latent_size else 2, op.spec.head_size


def _cache_columns(layers: list[Attention]) -> tuple[list[int], list[tuple[int, int]]]:
    """The cache is several matrices with a row for each slot. Layers of different groups never use the same slot,
    and so share one. Returns the matrices' widths, and each layer's matrix and first column."""
    widths: list[int] = []
    used, places = Counter[tuple[CacheGroup, int]](), {}
    sizes = {index: math.prod(_token_shape(op)) for index, op in enumerate(layers)}
    for index in sorted(sizes, key=lambda index: -sizes[index]):
        group, size = layers[index].group, sizes[index]
        column = next((n for n, width in enumerate(widths) if used[group, n] + size <= width), len(widths))
        widths += [size] * (column == len(widths))
        places[index] = column, used[group, column]
        used[group, column] += size
    return widths, [places[index] for index in sizes]


def _rounds(op: Op | None, buffer: str) -> bool:
    if isinstance(op, AllReduce | AllReduceAdd):
        return op.input == buffer
    return isinstance(op, Linear | GroupedLinear) and op.input == buffer != op.output
