"""The Triton kernels behind the common interface. No call waits for the GPU, so a graph can capture a step."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.kernels.cuda import pointwise, sampling
from nemo_inference.kernels.cuda.attention import Attention
from nemo_inference.kernels.cuda.gpu import Gpu
from nemo_inference.kernels.cuda.matmul import Matrix, multiply
from nemo_inference.kernels.cuda.work import Work, cut
from nemo_inference.kernels.interface import Batch, Branch, Kernels, Weights
from nemo_inference.step import BLOCK_TOKENS


class TritonKernels(Kernels[Work, Tensor]):
    name = "triton"
    supports_graphs = True

    def __init__(self, architecture: Architecture, dtype: torch.dtype, device: torch.device, gpu: Gpu) -> None:
        super().__init__(architecture, dtype, device)
        self.gpu = gpu
        self._attend = Attention(gpu, architecture, dtype)
        self._tile_tokens = self._attend.tile_tokens

    @property
    def block_bytes(self) -> int:
        return math.prod(self._cache_shape(1)) * self.dtype.itemsize

    def allocate_cache(self, blocks: int) -> None:
        shape = self.architecture
        self._cache = torch.empty(self._cache_shape(blocks), dtype=self.dtype, device=self.device)
        positions = torch.arange(min(shape.context_length, blocks * BLOCK_TOKENS), device=self.device)
        angles = positions[:, None] * torch.tensor(shape.rotary_frequencies, device=self.device)
        self._turns = torch.stack([angles.cos(), angles.sin()], dim=1)

    def plan(self, batch: Batch) -> Work:
        return cut(self.gpu, batch, self.architecture.window, self._tile_tokens)

    def attention(self, branch: Branch, layer: int) -> Callable[[Work, Tensor], None]:
        shape, norm, head_norms = self.architecture, self._float_norm(branch.norm), self._head_norms(branch)
        first, second = self._matrix(branch.first), self._matrix(branch.second, adds=branch.adds_residual)

        def apply(work: Work, hidden: Tensor) -> None:
            qkv, cache = self._enter(norm, first, hidden, torch.float32), self._cache[layer]
            queries = qkv.new_empty(len(qkv), shape.heads * shape.head_size, dtype=self.dtype)
            pointwise.rotate_and_cache(
                self.gpu, shape, head_norms, self._turns, qkv, work.positions, work.slots, queries, cache
            )
            self._multiply(second, self._attend(work, queries, cache), hidden)

        return apply

    def mlp(self, branch: Branch) -> Callable[[Tensor], None]:
        shape, norm = self.architecture, self._float_norm(branch.norm)
        first = self._matrix(branch.first, shape.activation, shape.gated)
        second = self._matrix(branch.second, adds=branch.adds_residual)
        return lambda hidden: self._multiply(second, self._enter(norm, first, hidden, self.dtype), hidden)

    def table(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def lookup(self, table: Tensor, ids: Tensor) -> Tensor:
        return table.index_select(0, ids).float()

    def head(self, norm: Weights, table: Tensor) -> Callable[[Tensor], Tensor]:
        held = self._float_norm(norm)
        return lambda hidden: self._enter(held, Matrix(table), hidden, torch.float32)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return sampling.log_softmax(self.gpu, logits)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return sampling.sample(self.gpu, logits, draws)

    def _cache_shape(self, blocks: int) -> tuple[int, ...]:
        shape = self.architecture
        return shape.layers, blocks * BLOCK_TOKENS, shape.groups, 2, shape.head_size

    def _enter(self, norm: Weights, matrix: Matrix, hidden: Tensor, dtype: torch.dtype) -> Tensor:
        """A norm and a product: the way from the residual stream into a branch, or to the logits."""
        normed = torch.empty_like(hidden, dtype=self.dtype)
        pointwise.normalize(self.gpu, self.architecture, norm, hidden, normed)
        out = hidden.new_empty(len(hidden), len(matrix.weight) // (1 + matrix.gated), dtype=dtype)
        self._multiply(matrix, normed, out)
        return out

    def _multiply(self, matrix: Matrix, x: Tensor, out: Tensor) -> None:
        multiply(self.gpu, matrix, x, out)

    def _matrix(self, weights: Weights, activation: str = "none", gated: bool = False, adds: bool = False) -> Matrix:
        weight, bias = self.table(weights.weight), self._float_bias(weights)
        if gated:
            weight, bias = _interleaved(weight), None if bias is None else _interleaved(bias)
        return Matrix(weight, bias, activation, gated, adds)

    def _head_norms(self, branch: Branch) -> tuple[Tensor | None, Tensor | None]:
        """The scale and the bias for each of a group's queries, and for its key."""
        if branch.query_norm is None or branch.key_norm is None:
            return None, None
        shape = self.architecture
        norms = [self._float_norm(branch.query_norm)] * (shape.heads // shape.groups)
        norms.append(self._float_norm(branch.key_norm))
        biases = [norm.bias for norm in norms if norm.bias is not None]
        return torch.stack([norm.weight for norm in norms]), torch.stack(biases) if biases else None


def _interleaved(halves: Tensor) -> Tensor:
    """Each gate beside its up, where one thread has both."""
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)
