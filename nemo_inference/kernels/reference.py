"""The torch back end: the readable reference, on any device. It runs each op as it stands, and fuses none.

Torch orders its sums by the shape of the whole batch, so this back end is not batch-invariant.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nemo_inference.architecture import Activation, NormSpec, RotarySpec
from nemo_inference.kernels.eager import EagerKernels, ForwardContext, Launch
from nemo_inference.kernels.interface import NO_TOKEN, Batch, Draw
from nemo_inference.kernels.ops import Attention, Linear, Norm
from nemo_inference.kernels.weights import WeightStore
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
    """One sequence's part of a step."""

    tokens: slice
    slots: Tensor  # [keys]: where the whole sequence lies in the cache
    visible: Tensor  # [tokens, keys]


class TorchKernels(EagerKernels):
    name = "torch"

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        tokens = [_sample(row, Draw(*draw)) for row, draw in zip(logits, draws.tolist(), strict=True)]
        return torch.tensor(tokens, dtype=torch.int32, device=self.device)

    def _norm(self, op: Norm, weights: WeightStore, dtype: torch.dtype) -> Launch:
        normalize = self._normalizer(op.weight, op.spec, weights)
        return lambda context: normalize(context.buffers[op.input])

    def _linear(self, op: Linear, weights: WeightStore, dtype: torch.dtype) -> Launch:
        matrix = weights.table(op.weight, self.device, self.dtype)
        activate = _ACTIVATIONS[op.activation] if op.activation else lambda x: x

        def launch(context: ForwardContext) -> Tensor:
            out = _product(context.buffers[op.input], matrix.data)
            if matrix.bias is not None:
                out += matrix.bias
            if not op.gated:
                return activate(out)
            gate, up = out.chunk(2, dim=-1)
            return activate(gate) * up

        return launch

    def _attention(self, op: Attention, weights: WeightStore, layer: int) -> Launch:
        spec, norms = op.spec, op.head_norms
        head_norms = norms and [self._normalizer(name, norms.spec, weights) for name in (norms.query, norms.key)]

        def launch(context: ForwardContext) -> Tensor:
            qkv = context.buffers[op.input].unflatten(1, (spec.num_kv_heads, -1, spec.head_size))
            queries, keys, values = qkv.split([spec.queries_per_kv, 1, 1], dim=2)
            if head_norms:
                queries, keys = head_norms[0](queries), head_norms[1](keys)
            angles = context.once(_angles, spec.rotary)
            queries, keys = (_rotate(heads, *angles, spec.rotary.interleaved) for heads in (queries, keys))
            (spans, slots), cache = context.once(_spans, spec.window), self._cache_layers[layer]
            cache[slots] = torch.cat([keys, values], dim=2).to(self.dtype)
            queries = queries.flatten(1, 2)
            return torch.cat(
                [_attend(queries[it.tokens], cache[it.slots].float(), it.visible, spec.scale) for it in spans]
            )

        return launch

    def _normalizer(self, name: str, spec: NormSpec, weights: WeightStore) -> Callable[[Tensor], Tensor]:
        norm = weights.norm(name, spec, self.device)
        if spec.kind == "layer":
            return lambda x: functional.layer_norm(x, norm.shape, norm.data, norm.bias, spec.epsilon)
        return lambda x: functional.rms_norm(x, norm.shape, norm.data, spec.epsilon)


def _spans(batch: Batch, window: int) -> tuple[list[_Span], Tensor]:
    """Each sequence's part of the step, and where in the cache each of the step's tokens goes."""
    spans, written = [], []
    for blocks, (begin, end) in zip(batch.blocks, pairwise(batch.starts.tolist()), strict=True):
        positions = batch.positions[begin:end].long()
        keys = torch.arange(int(positions[-1]) + 1, device=positions.device)
        slots = blocks[keys // BLOCK_TOKENS].long() * BLOCK_TOKENS + keys % BLOCK_TOKENS
        age = positions[:, None] - keys
        spans.append(_Span(slice(begin, end), slots, (age >= 0) & (age < (window or len(keys)))))
        written.append(slots[positions])
    return spans, torch.cat(written)


def _angles(batch: Batch, rotary: RotarySpec) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [tokens, 1, 1, pairs]."""
    angles = batch.positions.view(-1, 1, 1, 1) * torch.tensor(rotary.frequencies, device=batch.positions.device)
    return angles.cos(), angles.sin()


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    x, y, rotated = heads[..., first], heads[..., second], heads.clone()
    rotated[..., first] = x * cos - y * sin
    rotated[..., second] = y * cos + x * sin
    return rotated


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """x times the transposed weight, summed and returned in float32."""
    if weight.dtype == torch.float32:
        return functional.linear(x, weight)
    if weight.is_cuda:  # only there can torch give a float32 product of 16-bit matrices
        return torch.mm(x.to(weight.dtype), weight.T, out_dtype=torch.float32)
    parts = weight.split(max(1, _WIDENED_AT_ONCE // weight.shape[1]))
    return torch.cat([functional.linear(x, part.float()) for part in parts], dim=-1)


def _attend(queries: Tensor, cached: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    """[tokens, heads, head size] and [keys, key-value heads, 2, head size] give [tokens, heads * head size]."""
    keys, values = cached.permute(2, 1, 0, 3)
    mixed = functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys[None], values[None], visible, scale=scale, enable_gqa=True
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
