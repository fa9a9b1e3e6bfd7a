"""The C++ kernels behind the common interface. A layer is two native calls."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.kernels.cpu.packing import Packer, lazy_words
from nemo_inference.kernels.interface import Batch, Branch, Kernels, Weights


class CpuKernels(Kernels[object, Tensor]):
    def __init__(
        self, architecture: Architecture, dtype: torch.dtype, native: ModuleType, path: str, threads: int
    ) -> None:
        super().__init__(architecture, dtype, torch.device("cpu"))
        self.name = path
        self._native = native
        self._bfloat16 = dtype == torch.bfloat16
        self._machine = native.Machine(path, threads)
        self._packer = Packer(self._machine.lanes, self._machine.panel_columns, dtype)
        self._heads = native.Heads(
            architecture.groups,
            architecture.heads // architecture.groups,
            architecture.head_size,
            architecture.window,
            architecture.rotary_frequencies,
            architecture.rotary_interleaved,
            self._bfloat16,
        )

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
        packed, run = self._branch(branch, self._matrix(branch.first)), self._machine.attention
        return lambda plan, hidden: run(packed, layer, plan, hidden.numpy())

    def mlp(self, branch: Branch) -> Callable[[Tensor], None]:
        first = self._matrix(branch.first, self.architecture.gated, self.architecture.activation)
        packed, run = self._branch(branch, first), self._machine.mlp
        return lambda hidden: run(packed, hidden.numpy())

    def table(self, weight: Tensor) -> Tensor:
        return self._packer.matrix(weight)

    def lookup(self, table: Tensor, ids: Tensor) -> Tensor:
        return self._packer.rows(table, ids)[:, : self.architecture.width].float().contiguous()

    def head(self, norm: Weights, table: Tensor) -> Callable[[Tensor], Tensor]:
        width, vocab_size = self.architecture.width, self.architecture.vocab_size
        packed_norm, none = self._norm(norm), self._native.Activation.none
        matrix = self._native.Matrix(table.numpy(), None, width, vocab_size, self._bfloat16, False, none)

        def apply(hidden: Tensor) -> Tensor:
            logits = torch.empty(len(hidden), vocab_size)
            self._machine.linear(packed_norm, matrix, hidden.numpy(), logits.numpy())
            return logits

        return apply

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty(logits.shape)
        self._machine.log_softmax(logits.numpy(), out.numpy())
        return out

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return torch.tensor(self._machine.sample(logits.numpy(), draws.tolist()), dtype=torch.int32)

    def _branch(self, branch: Branch, first: object) -> Any:
        norms = self._norm(branch.query_norm), self._norm(branch.key_norm)
        second = self._matrix(branch.second)
        return self._native.Branch(self._norm(branch.norm), first, second, branch.adds_residual, *norms)

    def _matrix(self, weights: Weights, gated: bool = False, activation: str = "none") -> Any:
        (rows, inputs), bias = weights.weight.shape, self._float_bias(weights)
        return self._native.Matrix(
            self._packer.matrix(weights.weight, gated).numpy(),
            None if bias is None else self._packer.columns(bias, gated).numpy(),
            inputs,
            rows // 2 if gated else rows,
            self._bfloat16,
            gated,
            getattr(self._native.Activation, activation),
        )

    def _norm(self, weights: Weights | None) -> Any:
        if weights is None:
            return None
        (scale, bias), shape = self._float_norm(weights), self.architecture
        return self._native.Norm(
            scale.numpy(), None if bias is None else bias.numpy(), shape.norm_epsilon, shape.norm == "layer"
        )
