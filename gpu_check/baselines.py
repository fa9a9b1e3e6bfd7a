"""The same engine on cuBLAS and on torch's fused attention, which are not batch-invariant."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_inference.kernels.cuda.backend import TritonKernels
from nemo_inference.kernels.cuda.matmul import Matrix
from nemo_inference.kernels.interface import Batch
from nemo_inference.step import BLOCK_TOKENS


class Cublas(TritonKernels):
    """For the built-in shapes, whose matrices have no biases, and a gated SiLU or a squared ReLU."""

    name = "cuBLAS"
    needs_check = False  # which it would fail

    def _multiply(self, matrix: Matrix, x: Tensor, out: Tensor) -> None:
        if matrix.gated:
            _gate[(triton.cdiv(out.numel(), 1024),)](x @ matrix.weight.T, out, out.numel())
        elif matrix.activation == "squared_relu":
            torch.square((x @ matrix.weight.T).relu_(), out=out)
        elif matrix.adds:
            torch.addmm(out, x, matrix.weight.T, out_dtype=torch.float32, out=out)
        else:
            torch.mm(x, matrix.weight.T, out_dtype=torch.float32, out=out)


class _Sequences(NamedTuple):
    positions: Tensor
    slots: Tensor
    starts: Tensor
    first_keys: Tensor
    lengths: Tensor


class CublasAndFlash(Cublas):
    """Torch's attention has no pages, so each sequence's blocks must lie together. It then needs no copy."""

    name = "cuBLAS and FlashAttention"
    longest = 512

    def _cut(self, batch: Batch, window: int, tile_tokens: int, most_spans: int) -> Any:
        work, starts = super()._cut(batch, window, tile_tokens, most_spans), batch.starts
        lengths = (batch.positions[(starts[1:] - 1).clamp(min=0)] + 1) * (starts[1:] > starts[:-1])
        first_keys = torch.nn.functional.pad(batch.blocks[:, 0] * BLOCK_TOKENS, [0, 1])
        return _Sequences(work.positions, work.slots, starts, first_keys, lengths)

    def _attend(self, kernel: object, plan: Any, queries: Tensor, cache: Tensor) -> Tensor:
        heads = queries.unflatten(1, (-1, cache.shape[-1]))
        sizes = plan.starts, plan.first_keys, min(len(queries), self.longest), self.longest
        mixed: Tensor = torch.ops.aten._flash_attention_forward(
            heads, *cache.unbind(2), *sizes, 0.0, True, False, seqused_k=plan.lengths
        )[0]
        return mixed.flatten(1)


@triton.jit
def _gate(pairs: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    gate, up = tl.split(tl.load(pairs + 2 * at[:, None] + tl.arange(0, 2), (at < count)[:, None]).to(tl.float32))
    tl.store(out + at, gate * tl.sigmoid(gate) * up, at < count)
