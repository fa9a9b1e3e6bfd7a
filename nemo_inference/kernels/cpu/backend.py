"""The C++ kernels behind the common interface. All the layers are one native call, unless ranks share them."""

from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.kernels.cpu.packing import Packer, lazy_words
from nemo_inference.kernels.interface import Batch, Branch, Half, Kernels, Weights


class CpuKernels(Kernels[object, object]):
    draft_budget = 12

    def __init__(
        self,
        architecture: Architecture,
        dtype: torch.dtype,
        native: ModuleType,
        path: str,
        threads: int,
        int8: bool = False,
    ) -> None:
        super().__init__(architecture, dtype, torch.device("cpu"))
        self.name = path
        self._native = native
        self._machine = native.Machine(path, threads)
        self._packer = Packer(native, path, torch.int8 if int8 else dtype)
        self._heads = native.Heads(
            architecture.groups,
            architecture.heads // architecture.groups,
            architecture.head_size,
            architecture.window,
            architecture.rotary_frequencies,
            architecture.rotary_interleaved,
            dtype == torch.bfloat16,
        )

    @property
    def weight_size(self) -> int:
        return self._packer.weight_size

    @property
    def block_bytes(self) -> int:
        return 4 * self.architecture.layers * int(self._machine.layer_words(self._heads))

    def allocate_cache(self, blocks: int) -> None:
        # A block's layers lie together, so the memory in use is one run from the first block.
        self._cache = lazy_words(blocks * self.block_bytes // 4).view(blocks, self.architecture.layers, -1).numpy()

    def plan(self, batch: Batch) -> object:
        return self._machine.plan(
            self._heads, self._cache, batch.positions.numpy(), batch.starts.numpy(), batch.blocks.numpy()
        )

    def attention(self, branch: Branch, layer: int) -> Callable[[object, Tensor], None]:
        return self.chain([Half(branch, layer)])

    def mlp(self, branch: Branch) -> Callable[[Tensor], None]:
        return partial(self.chain([Half(branch)]), None)

    def chain(self, halves: Iterable[Half]) -> Callable[[object, Tensor], None]:
        packed, run = list(map(self._half, halves)), self._machine.apply
        return lambda plan, hidden: run(packed, plan, hidden.numpy())

    def table(self, weight: Tensor) -> object:
        return self._packer.matrix(weight)

    def lookup(self, table: object, ids: Tensor) -> Tensor:
        return torch.from_numpy(self._machine.lookup(table, ids.numpy()))

    def head(self, norm: Weights, table: object) -> Callable[[Tensor], Tensor]:
        packed_norm, vocab_size = self._norm(norm), self.architecture.vocab_size

        def apply(hidden: Tensor) -> Tensor:
            logits = torch.empty(len(hidden), vocab_size)  # aligned to a cache line, as NumPy's are not
            self._machine.linear(packed_norm, table, hidden.numpy(), logits.numpy())
            return logits

        return apply

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty(logits.shape)
        self._machine.log_softmax(logits.numpy(), out.numpy())
        return out

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return torch.from_numpy(np.array(self._machine.sample(logits.numpy(), draws.tolist()), np.int32))

    def _half(self, half: Half) -> Any:
        branch, shape = half.branch, self.architecture
        is_mlp = half.layer is None
        first = self._packer.matrix(*branch.first, is_mlp and shape.gated, shape.activation if is_mlp else "none")
        norms = self._norm(branch.query_norm), self._norm(branch.key_norm)
        second = self._packer.matrix(*branch.second)
        held = self._native.Branch(self._norm(branch.norm), first, second, branch.adds_residual, *norms)
        return self._native.Half(held, half.layer)

    def _norm(self, weights: Weights | None) -> Any:
        if weights is None:
            return None
        (scale, bias), shape = self._float_norm(weights), self.architecture
        return self._native.Norm(
            scale.numpy(), None if bias is None else bias.numpy(), shape.norm_epsilon, shape.norm == "layer"
        )
