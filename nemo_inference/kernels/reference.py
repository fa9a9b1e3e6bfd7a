"""The torch back end: the readable reference, on any device.

Torch orders its sums by the shape of the whole batch, so this back end does not keep the promise.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nemo_inference.architecture import Activation
from nemo_inference.kernels.interface import NO_TOKEN, Batch, Branch, Draw, Kernels, Weights
from nemo_inference.step import BLOCK_TOKENS

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu_sigmoid": lambda x: x * (1.702 * x).sigmoid(),
    "relu": functional.relu,
    "squared_relu": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
}
_WIDENED_AT_ONCE = 1 << 20  # elements of a 16-bit matrix; few enough to stay in a processor's cache


class _Span(NamedTuple):
    tokens: slice
    slots: Tensor  # [keys]: where the sequence lies in the cache
    visible: Tensor  # [tokens, keys]


class _Plan(NamedTuple):
    spans: list[_Span]
    slots: Tensor  # [tokens]: where the step's own tokens go
    cos: Tensor  # [tokens, 1, 1, pairs]
    sin: Tensor


class TorchKernels(Kernels[_Plan, Tensor]):
    name = "torch"

    @property
    def block_bytes(self) -> int:
        return math.prod(self._cache_shape(1)) * self.dtype.itemsize

    def allocate_cache(self, blocks: int) -> None:
        self._cache = torch.empty(self._cache_shape(blocks), dtype=self.dtype, device=self.device)

    def plan(self, batch: Batch) -> _Plan:
        spans, written = [], []
        for blocks, (begin, end) in zip(batch.blocks, pairwise(batch.starts.tolist()), strict=True):
            positions = batch.positions[begin:end].long()
            keys = torch.arange(int(positions[-1]) + 1, device=self.device)
            slots = blocks[keys // BLOCK_TOKENS].long() * BLOCK_TOKENS + keys % BLOCK_TOKENS
            age = positions[:, None] - keys
            spans.append(_Span(slice(begin, end), slots, (age >= 0) & (age < (self.architecture.window or len(keys)))))
            written.append(slots[positions])
        frequencies = torch.tensor(self.architecture.rotary_frequencies, device=self.device)
        angles = batch.positions.view(-1, 1, 1, 1) * frequencies
        return _Plan(spans, torch.cat(written), angles.cos(), angles.sin())

    def attention(self, branch: Branch, layer: int) -> Callable[[_Plan, Tensor], None]:
        shape = self.architecture
        enter, leave = self._ends(branch)
        query_norm, key_norm = self._norm(branch.query_norm), self._norm(branch.key_norm)

        def apply(plan: _Plan, hidden: Tensor) -> None:
            qkv = enter(hidden).view(len(hidden), shape.groups, -1, shape.head_size)
            queries = self._rotate(query_norm(qkv[:, :, :-2]), plan).flatten(1, 2)
            keys = self._rotate(key_norm(qkv[:, :, -2:-1]), plan)
            cache = self._cache[layer]
            cache[plan.slots] = torch.cat([keys, qkv[:, :, -1:]], dim=2).to(self.dtype)
            mixed = [_attend(queries[span.tokens], cache[span.slots].float(), span.visible) for span in plan.spans]
            leave(torch.cat(mixed), hidden)

        return apply

    def mlp(self, branch: Branch) -> Callable[[Tensor], None]:
        enter, leave = self._ends(branch)
        activation, gated = _ACTIVATIONS[self.architecture.activation], self.architecture.gated

        def apply(hidden: Tensor) -> None:
            inner = enter(hidden)
            if gated:
                gate, up = inner.chunk(2, dim=-1)
                leave(activation(gate) * up, hidden)
            else:
                leave(activation(inner), hidden)

        return apply

    def table(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype, copy=True)

    def lookup(self, table: Tensor, ids: Tensor) -> Tensor:
        return table[ids].float()

    def head(self, norm: Weights, table: Tensor) -> Callable[[Tensor], Tensor]:
        normalize = self._norm(norm)
        return lambda hidden: _product(normalize(hidden), table)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        tokens = [_sample(row, Draw(*draw)) for row, draw in zip(logits, draws.tolist(), strict=True)]
        return torch.tensor(tokens, dtype=torch.int32, device=self.device)

    def _cache_shape(self, blocks: int) -> tuple[int, ...]:
        shape = self.architecture
        return shape.layers, blocks * BLOCK_TOKENS, shape.groups, 2, shape.head_size

    def _ends(self, branch: Branch) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], object]]:
        """The way from the residual stream into a branch, and the way back."""
        normalize, first, second = self._norm(branch.norm), self._linear(branch.first), self._linear(branch.second)
        merge = Tensor.add_ if branch.adds_residual else Tensor.copy_
        return lambda hidden: first(normalize(hidden)), lambda inner, hidden: merge(hidden, second(inner))

    def _linear(self, weights: Weights) -> Callable[[Tensor], Tensor]:
        weight, bias = self.table(weights.weight), self._float_bias(weights)
        return lambda x: _product(x, weight) if bias is None else _product(x, weight) + bias

    def _norm(self, weights: Weights | None) -> Callable[[Tensor], Tensor]:
        if weights is None:
            return lambda x: x
        (scale, bias), epsilon = self._float_norm(weights), self.architecture.norm_epsilon
        if self.architecture.norm == "layer":
            return lambda x: functional.layer_norm(x, scale.shape, scale, bias, epsilon)
        return lambda x: functional.rms_norm(x, scale.shape, scale, epsilon)

    def _rotate(self, heads: Tensor, plan: _Plan) -> Tensor:
        pairs = plan.cos.shape[-1]
        if self.architecture.rotary_interleaved:
            first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        else:
            first, second = slice(0, pairs), slice(pairs, 2 * pairs)
        x, y, turned = heads[..., first], heads[..., second], heads.clone()
        turned[..., first] = x * plan.cos - y * plan.sin
        turned[..., second] = y * plan.cos + x * plan.sin
        return turned


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """x times the transposed weight, summed and returned in float32."""
    if weight.dtype == torch.float32:
        return functional.linear(x, weight)
    if weight.is_cuda:  # only there can torch give a float32 product of 16-bit matrices
        return torch.mm(x.to(weight.dtype), weight.T, out_dtype=torch.float32)
    parts = weight.split(max(1, _WIDENED_AT_ONCE // weight.shape[1]))
    return torch.cat([functional.linear(x, part.float()) for part in parts], dim=-1)


def _attend(queries: Tensor, cached: Tensor, visible: Tensor) -> Tensor:
    """[tokens, heads, head size] and [keys, groups, 2, head size] give [tokens, heads * head size]."""
    keys, values = cached.permute(2, 1, 0, 3)
    mixed = functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys[None], values[None], visible, enable_gqa=True
    )
    return mixed[0].transpose(0, 1).flatten(1)


def _sample(logits: Tensor, draw: Draw) -> int:
    peak = logits.max()
    if not peak.isfinite():
        return NO_TOKEN
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - peak) / draw.temperature).exp()
    if 0 < draw.top_k < len(logits):
        weights *= logits >= logits.topk(int(draw.top_k)).values[-1]
    if draw.top_p < 1:
        ranked = logits.sort(descending=True)
        weights *= logits >= ranked.values[_crossing(weights[ranked.indices], draw.top_p)]
    return _crossing(weights * (weights >= draw.min_p), draw.uniform)


def _crossing(weights: Tensor, fraction: float) -> int:
    """The first index at which the running sum exceeds this fraction of the whole."""
    sums = weights.cumsum(0)
    return int((sums > fraction * sums[-1]).byte().argmax())
