"""The C++ kernels behind the common interface. A program is one native call."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_inference.architecture import NormSpec
from nemo_inference.kernels.cpu.packing import Packer, lazy_words
from nemo_inference.kernels.fusion import fuse_norms, fuse_residuals
from nemo_inference.kernels.interface import Batch, Compiled, Kernels, Reducer
from nemo_inference.kernels.ops import Add, AllReduce, Attention, Linear, Norm, Program, Select
from nemo_inference.kernels.weights import WeightStore


class CpuKernels(Kernels):
    draft_budget = 12

    def __init__(self, dtype: torch.dtype, native: ModuleType, path: str, threads: int, int8: bool = False) -> None:
        super().__init__(dtype, torch.device("cpu"))
        self.name = path
        self._native = native
        self._machine = native.Machine(path, threads)
        self._packer = Packer(native, path, torch.int8 if int8 else dtype)
        self._block_words = 0

    def compile(self, program: Program, weights: WeightStore, all_reduce: Reducer) -> Compiled:
        program = fuse_norms(fuse_residuals(program))
        numbers = {program.input: 0}  # the native code numbers the buffers
        native = self._native.Program(self._machine)
        for op in program.ops:
            ends = numbers[op.input], numbers.setdefault(op.output, len(numbers))
            match op:
                case Norm():
                    native.norm(*ends, self._norm(op.weight, op.spec, weights))
                case Linear():
                    norm = op.norm and self._norm(op.norm.weight, op.norm.spec, weights)
                    weight = weights.load(op.weight, partial(self._packer.pack, gated=op.gated))
                    native.linear(*ends, self._packer.matrix(weight, op.gated, op.activation), norm, op.accumulate)
                case Attention():
                    self._attention(native, ends, op, weights)
                case AllReduce():
                    native.all_reduce(ends[0], lambda sums: all_reduce(torch.from_numpy(sums)))
                case Add():
                    native.add(*ends)
                case Select():
                    native.select(*ends)
                case _:
                    raise NotImplementedError(f"the CPU back end has no {type(op).__name__} op")
        output = numbers[program.output]

        def run(input: Tensor, batch: Batch | None) -> Tensor:
            step = batch and (self._cache, *(it.numpy() for it in batch[1:]))  # all but the token ids
            return torch.from_numpy(native.run(input.numpy(), output, step))

        return run

    def embedding(self, name: str, weights: WeightStore) -> Callable[[Tensor], Tensor]:
        table = self._packer.matrix(weights.load(name, self._packer.pack))
        return lambda ids: torch.from_numpy(self._machine.lookup(table, ids.numpy()))

    @property
    def block_bytes(self) -> int:
        return 4 * self._block_words

    def allocate_cache(self, blocks: int) -> None:
        # A block's layers lie together, so the memory in use is one run from the first block.
        self._cache = lazy_words(blocks * self._block_words).view(blocks, -1).numpy()

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty(logits.shape)
        self._machine.log_softmax(logits.numpy(), out.numpy())
        return out

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return torch.from_numpy(np.array(self._machine.sample(logits.numpy(), draws.tolist()), np.int32))

    def _attention(self, native: Any, ends: tuple[int, int], op: Attention, weights: WeightStore) -> None:
        spec, norms = op.spec, op.head_norms
        self._block_words += native.attention(
            *ends,
            kv_heads=spec.num_kv_heads,
            queries_per_kv=spec.queries_per_kv,
            head_size=spec.head_size,
            window=spec.window,
            scale=spec.scale,
            frequencies=spec.rotary.frequencies,
            interleaved=spec.rotary.interleaved,
            query_norm=norms and self._norm(norms.query, norms.spec, weights),
            key_norm=norms and self._norm(norms.key, norms.spec, weights),
            bfloat16=self.dtype == torch.bfloat16,
            cache_offset=self._block_words,
        )

    def _norm(self, name: str, spec: NormSpec, weights: WeightStore) -> Any:
        norm = weights.norm(name, spec, self.device)
        bias = None if norm.bias is None else norm.bias.numpy()
        return self._native.Norm(norm.data.numpy(), bias, spec.epsilon, spec.kind == "layer")
