"""The C++ kernels behind the common interface. A program is one native call."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_inference.architecture import NormSpec
from nemo_inference.kernels.cpu.adapters import PackedAdapter, Panel, pack_terms
from nemo_inference.kernels.cpu.packing import Packer, lazy_words
from nemo_inference.kernels.fusion import fuse_norms, fuse_residuals, fuse_tree_sums
from nemo_inference.kernels.interface import Batch, Collectives, Compiled, Kernels
from nemo_inference.kernels.ops import (
    Add,
    AllReduce,
    Attention,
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
from nemo_inference.kernels.recurrent_weights import RecurrentWeights
from nemo_inference.kernels.weights import WeightStore
from nemo_inference.storage.low_rank import LowRank


class CpuKernels(Kernels):
    draft_budget = 12

    def __init__(self, dtype: torch.dtype, native: ModuleType, path: str, threads: int) -> None:
        super().__init__(dtype, torch.device("cpu"))
        self.name = path
        self._native = native
        self._machine = native.Machine(path, threads)
        self._packer = Packer(native, path, dtype, self._machine)
        self._precise_packer = Packer(native, path, torch.float32, self._machine)
        self._group_words, self._groups, self._state_floats = Counter[int](), 1, 0
        self._products: list[tuple[Any, int, Linear | GroupedLinear]] = []  # each with its program and place there

    def compile(self, program: Program, weights: WeightStore, tp_group: Collectives) -> Compiled:
        program = fuse_tree_sums(fuse_norms(fuse_residuals(program)))
        numbers = {program.input: 0}  # the native code numbers the buffers
        native = self._native.Program(self._machine)
        for op in program.ops:
            if isinstance(op, Linear | GroupedLinear):
                self.matrices |= dict.fromkeys(op.weights, op)
                self._products.append((native, len(native), op))
            numbers.setdefault(op.output, len(numbers))
            self._append(native, op, numbers, weights, tp_group)
        output = numbers[program.output]

        def run(input: Tensor, batch: Batch | None) -> Tensor:
            step = batch and (self._cache, self._groups, self._states, *(_array(it) for it in batch[1:]))
            return torch.from_numpy(native.run(input.numpy(), output, step))

        return run

    def pack_adapter(self, terms: Mapping[str, LowRank]) -> PackedAdapter:
        with_gating = {name: (term, self.matrices[name].gated) for name, term in terms.items()}
        return pack_terms(with_gating, Panel(*self._machine.panel), self.dtype)

    def use_adapters(self, adapters: Sequence[PackedAdapter]) -> bool:
        for native, index, op in self._products:
            terms = [
                (adapter, weight, *packed[name])
                for adapter, packed in enumerate(adapters)
                for weight, name in enumerate(op.weights)
                if name in packed
            ]
            native.adapt(index, terms)
        return False

    def embedding(self, name: str, weights: WeightStore) -> Callable[[Tensor], Tensor]:
        table = self._packer.matrix(weights.load(name, self._packer.pack, self._packer.repack))
        return lambda ids: torch.from_numpy(self._machine.lookup(table, ids.numpy()))

    @property
    def block_bytes(self) -> int:
        return 4 * max(self._group_words.values(), default=0)

    @property
    def state_bytes(self) -> int:
        return 4 * self._state_floats

    def allocate_cache(self, blocks: int, states: int = 0) -> None:
        # A block's layers lie together, so the memory in use is one run from the first block.
        self._cache = _lazy_matrix(blocks, self.block_bytes // 4).numpy()
        self._states = _lazy_matrix(states, self._state_floats).view(torch.float32).numpy()

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty(logits.shape)
        self._machine.log_softmax(logits.numpy(), out.numpy())
        return out

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return torch.from_numpy(np.array(self._machine.sample(logits.numpy(), draws.tolist()), np.int32))

    def _append(
        self, native: Any, op: Op, numbers: dict[str, int], weights: WeightStore, tp_group: Collectives
    ) -> None:
        ends = numbers[op.input], numbers[op.output]
        match op:
            case Norm():
                native.norm(*ends, self._norm(op.weight, op.spec, weights))
            case Linear():
                norm = op.norm and self._norm(op.norm.weight, op.norm.spec, weights)
                packer = self._precise_packer if op.precise else self._packer
                native.linear(*ends, _matrix(packer, op.weight, op, weights), norm, op.accumulate)
            case Attention():
                self._attention(native, ends, op, weights)
            case Recurrence():
                arrays = tuple(map(_array, RecurrentWeights.load(op, weights, self.device)))
                self._state_floats += native.recurrence(*ends, op.spec, arrays, op.epsilon, self._state_floats)
            case Gate():
                native.gate(*ends)
            case Route():
                vectors = (self._vector(name, weights) for name in (op.selection_bias, op.expert_scales))
                native.route(*ends, op.spec, op.local.start, len(op.local), *vectors)
            case GroupedLinear():
                matrices = tuple(_matrix(self._packer, name, op, weights) for name in op.weights)
                routes = numbers[op.routes] if op.routes else -1
                native.grouped_linear(*ends, matrices, op.slots, routes, op.shares_input, op.summed)
            case Combine():
                native.combine(*ends, numbers[op.routes])
            case Scale():
                native.scale(ends[0], op.factor, op.soft_cap, self._vector(op.weight, weights))
            case Concat():
                native.concat(*ends, [(numbers[name] if name else -1, start, size) for name, start, size in op.runs])
            case AllReduce():
                native.all_reduce(ends[0], lambda sums: tp_group.all_reduce(torch.from_numpy(sums)))
            case TreeSum():
                if op.input != op.output:
                    native.tree_sum(*ends, op.terms)
                if tp_group.size > 1:
                    native.all_reduce(ends[1], lambda sums: tp_group.all_reduce_in_tree(torch.from_numpy(sums)))
            case Add():
                native.add(*ends)
            case Select():
                native.select(*ends)
            case _:
                raise NotImplementedError(f"the CPU back end has no {type(op).__name__} op")

    def _attention(self, native: Any, ends: tuple[int, int], op: Attention, weights: WeightStore) -> None:
        query = key = value = None
        if norms := op.head_norms:
            query, key = (self._norm(name, norms.spec, weights) for name in (norms.query, norms.key))
            if norms.value:
                value = self._native.Norm(np.ones(op.spec.head_size, np.float32), None, norms.spec.epsilon, False)
        sinks, bfloat16 = self._vector(op.sinks, weights), self.dtype == torch.bfloat16
        (group, self._groups), used = op.group, self._group_words
        used[group] += native.attention(
            *ends, op.spec, op.latent_size, (query, key, value), sinks, bfloat16, op.group, used[group]
        )

    def _vector(self, name: str | None, weights: WeightStore) -> Any:
        return weights.vector(name, self.device).numpy() if name else None

    def _norm(self, name: str, spec: NormSpec, weights: WeightStore) -> Any:
        norm = weights.norm(name, spec, self.device)
        bias = None if norm.bias is None else norm.bias.numpy()
        return self._native.Norm(norm.data.numpy(), bias, spec.epsilon, spec.kind == "layer")


def _array(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.numpy()


def _lazy_matrix(rows: int, words: int) -> Tensor:
    return lazy_words(max(1, rows * words))[: rows * words].view(rows, words)


def _matrix(packer: Packer, name: str, op: Linear | GroupedLinear, weights: WeightStore) -> Any:
    return packer.matrix(weights.load(name, partial(packer.pack, gated=op.gated), packer.repack), op.activation)
