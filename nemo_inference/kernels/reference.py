"""The torch back end: the readable reference, on any device. It runs each op as it stands, and fuses none.

Torch orders its sums by the shape of the whole batch, so this back end is not batch-invariant.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nemo_inference.architecture import Activation, NormSpec, RotarySpec
from nemo_inference.kernels.eager import EagerKernels, ForwardContext, Launch, for_group
from nemo_inference.kernels.interface import NO_TOKEN, Batch, Draw
from nemo_inference.kernels.ops import (
    Attention,
    CacheGroup,
    Combine,
    Gate,
    GroupedLinear,
    Linear,
    Norm,
    Recurrence,
    Route,
    Scale,
)
from nemo_inference.kernels.recurrent_weights import RecurrentWeights
from nemo_inference.kernels.reference_recurrence import recur
from nemo_inference.kernels.reference_weights import hold, rows_of
from nemo_inference.kernels.weights import Weight, WeightStore
from nemo_inference.step import BLOCK_TOKENS
from nemo_inference.storage.low_rank import LowRank

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu_sigmoid": lambda x: x * (1.702 * x).sigmoid(),
    "relu": functional.relu,
    "squared_relu": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
    "swigluoai": lambda x: _ACTIVATIONS["gelu_sigmoid"](x.clamp(max=7)),
}
_WIDENED_AT_ONCE = 1 << 20  # elements of a narrower matrix than float32; few enough to stay in a processor's cache


class _Span(NamedTuple):
    """One sequence's part of a step."""

    tokens: slice
    slots: Tensor  # [keys]: where the keys that it sees lie in the cache
    visible: Tensor  # [tokens, keys]


class TorchKernels(EagerKernels):
    name = "torch"
    _adapters: Sequence[Mapping[str, LowRank]] = ()

    def pack_adapter(self, terms: Mapping[str, LowRank]) -> dict[str, LowRank]:
        return {name: LowRank(*(it.to(self.device, self.dtype) for it in term)) for name, term in terms.items()}

    def use_adapters(self, adapters: Sequence[Mapping[str, LowRank]]) -> bool:
        self._adapters = adapters
        return False

    def embedding(self, name: str, weights: WeightStore) -> Callable[[Tensor], Tensor]:
        return partial(rows_of, self._matrix(name, weights))

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        tokens = [_sample(row, Draw(*draw)) for row, draw in zip(logits, draws.tolist(), strict=True)]
        return torch.tensor(tokens, dtype=torch.int32, device=self.device)

    def _norm(self, op: Norm, weights: WeightStore, dtype: torch.dtype) -> Launch:
        normalize = self._normalizer(op.weight, op.spec, weights)
        return lambda context: normalize(context.buffers[op.input])

    def _linear(self, op: Linear, weights: WeightStore, dtype: torch.dtype) -> Launch:
        matrix = self._matrix(op.weight, weights)

        def launch(context: ForwardContext) -> Tensor:
            sums = _sums(x := context.buffers[op.input], matrix)
            if context.adapters is not None:
                self._add_terms(op.weight, x, context.adapters, sums)
            return _activated(sums, op.activation, op.gated)

        return launch

    def _add_terms(self, name: str, x: Tensor, adapters: Tensor, sums: Tensor) -> None:
        for number, adapter in enumerate(self._adapters):
            if term := adapter.get(name):
                sums[adapters == number] += x[adapters == number] @ term.down.float().T @ term.up.float().T

    def _attention(self, op: Attention, weights: WeightStore, layer: int) -> Launch:
        spec, norms = op.spec, op.head_norms
        head_norms = norms and [self._normalizer(name, norms.spec, weights) for name in (norms.query, norms.key)]
        sinks = weights.vector(op.sinks, self.device) if op.sinks else None

        def launch(context: ForwardContext) -> Tensor:
            qkv = context.buffers[op.input].unflatten(1, (spec.num_kv_heads, -1, spec.head_size))
            queries, keys, values = qkv.tensor_split([spec.queries_per_kv, spec.queries_per_kv + 1], dim=2)
            if head_norms:
                queries, keys = head_norms[0](queries), head_norms[1](keys)
            if norms and norms.value:
                values = functional.rms_norm(values, [spec.head_size], eps=norms.spec.epsilon)
            angles = context.once(_angles, spec.rotary)
            queries, keys = (_rotate(heads, *angles, spec.rotary.interleaved) for heads in (queries, keys))
            if scaling := spec.query_scaling:
                queries *= 1 + scaling.beta * (context.batch.positions // scaling.period).log1p().view(-1, 1, 1, 1)
            (spans, slots), cache = context.once(_spans, spec.window, op.group), self._cache_layers[layer]
            cache[slots] = torch.cat([keys, values], dim=2).to(self.dtype)
            return torch.cat(
                [_attend(op, queries[it.tokens], cache[it.slots].float(), it.visible, sinks) for it in spans]
            )

        return launch

    def _recurrence(self, op: Recurrence, weights: WeightStore, layer: int, dtype: torch.dtype) -> Launch:
        small = RecurrentWeights.load(op, weights, self.device)
        return lambda context: recur(op, small, context.buffers[op.input], context.batch, self._states[layer])

    def _gate(self, op: Gate) -> Launch:
        return lambda context: context.buffers[op.output] * context.buffers[op.input].sigmoid()

    def _route(self, op: Route, weights: WeightStore) -> Launch:
        bias, scales = (weights.vector(it, self.device) if it else None for it in (op.selection_bias, op.expert_scales))
        return lambda context: _route(op, context.buffers[op.input], bias, scales)

    def _grouped_linear(self, op: GroupedLinear, weights: WeightStore, dtype: torch.dtype) -> Launch:
        matrices = [self._matrix(name, weights) for name in op.weights]

        def launch(context: ForwardContext) -> Tensor:
            x = context.buffers[op.input]
            x = x[:, None].expand(-1, op.slots, -1) if op.shares_input else x.unflatten(1, (op.slots, -1))
            chosen = context.buffers[op.routes][:, : op.slots] if op.routes else torch.arange(op.slots).to(x)
            out = x.new_zeros(len(x), op.slots, matrices[0].shape[0] // (1 + op.gated))
            for number in map(int, chosen[chosen >= 0].unique()):
                mine = (chosen == number).expand(len(x), -1)
                sums = _sums(x[mine], matrices[number])
                if context.adapters is not None:
                    self._add_terms(op.weights[number], x[mine], context.adapters[:, None].expand_as(mine)[mine], sums)
                out[mine] = _activated(sums, op.activation, op.gated)
            return out.flatten(1)

        return launch

    def _combine(self, op: Combine) -> Launch:
        def launch(context: ForwardContext) -> Tensor:
            numbers, weights = context.buffers[op.routes][..., None].chunk(2, dim=1)
            slots = context.buffers[op.input].unflatten(1, (numbers.shape[1], -1))
            return torch.where(numbers >= 0, slots * weights, 0).sum(1)

        return launch

    def _scale(self, op: Scale, weights: WeightStore) -> Launch:
        factor = op.factor * weights.vector(op.weight, self.device) if op.weight else op.factor

        def launch(context: ForwardContext) -> Tensor:
            return _capped(context.buffers[op.input] * factor, op.soft_cap)

        return launch

    def _matrix(self, name: str, weights: WeightStore) -> Weight:
        return weights.load(name, partial(hold, device=self.device, dtype=self.dtype))

    def _normalizer(self, name: str, spec: NormSpec, weights: WeightStore) -> Callable[[Tensor], Tensor]:
        norm = weights.norm(name, spec, self.device)
        if spec.kind == "layer":
            return lambda x: functional.layer_norm(x, norm.shape, norm.data, norm.bias, spec.epsilon)
        return lambda x: functional.rms_norm(x, norm.shape, norm.data, spec.epsilon)


def _spans(batch: Batch, window: int, group: CacheGroup) -> tuple[list[_Span], Tensor]:
    """Each sequence's part of the step, and where in the cache each of the step's tokens goes."""
    spans, written = [], []
    for blocks, (begin, end) in zip(for_group(batch, group).blocks, pairwise(batch.starts.tolist()), strict=True):
        positions = batch.positions[begin:end].long()
        first = max(0, int(positions[0]) + 1 - window) if window else 0  # earlier blocks may be another's by now
        keys = torch.arange(first, int(positions[-1]) + 1, device=positions.device)
        slots = blocks[keys // BLOCK_TOKENS].long() * BLOCK_TOKENS + keys % BLOCK_TOKENS
        age = positions[:, None] - keys
        spans.append(_Span(slice(begin, end), slots, (age >= 0) & (age < (window or len(keys)))))
        written.append(slots[positions - first])
    return spans, torch.cat(written)


def _angles(batch: Batch, rotary: RotarySpec) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [tokens, 1, 1, pairs]."""
    angles = batch.positions.view(-1, 1, 1, 1) * torch.tensor(rotary.frequencies, device=batch.positions.device)
    return angles.cos() * rotary.magnitude, angles.sin() * rotary.magnitude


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


def _product(x: Tensor, matrix: Weight) -> Tensor:
    """x times the transposed weight, summed and returned in float32."""
    if (weight := matrix.data).dtype == torch.float32:
        return functional.linear(x, weight)
    if weight.is_cuda and weight.is_floating_point():  # only there can torch give a float32 product of 16-bit matrices
        return torch.mm(x.to(weight.dtype), weight.T, out_dtype=torch.float32)
    step = max(1, _WIDENED_AT_ONCE // matrix.shape[1])
    parts = (rows_of(matrix, slice(start, start + step)) for start in range(0, len(weight), step))
    return torch.cat([functional.linear(x, part) for part in parts], dim=-1)


def _sums(x: Tensor, matrix: Weight) -> Tensor:
    return _product(x, matrix) if matrix.bias is None else _product(x, matrix) + matrix.bias


def _activated(out: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    if not activation:
        return out
    if not gated:
        return _ACTIVATIONS[activation](out)
    gate, up = out.chunk(2, dim=-1)
    return _ACTIVATIONS[activation](gate) * (up.clamp(-7, 7) + 1 if activation == "swigluoai" else up)


def _capped(x: Tensor, soft_cap: float) -> Tensor:
    return soft_cap * (x / soft_cap).tanh() if soft_cap else x


def _attend(op: Attention, queries: Tensor, cached: Tensor, visible: Tensor, sinks: Tensor | None) -> Tensor:
    """From [tokens, key-value heads, queries, head size] and [keys, key-value heads, 1 or 2, head size]."""
    spec, queries = op.spec, queries.flatten(1, 2).transpose(0, 1)
    keys, values = cached[:, :, 0].transpose(0, 1), cached[:, :, -1, -op.latent_size :].transpose(0, 1)
    if spec.soft_cap or sinks is not None:
        keys, values = (it.repeat_interleave(spec.queries_per_kv, 0) for it in (keys, values))
        scores = queries @ keys.mT * (spec.head_size**-0.5 if spec.scale is None else spec.scale)
        scores = _capped(scores, spec.soft_cap).masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(visible), 1)], dim=-1)
        mixed = scores.softmax(-1)[..., : len(cached)] @ values
    else:
        heads = queries[None], keys[None], values[None]
        mixed = functional.scaled_dot_product_attention(*heads, visible, scale=spec.scale, enable_gqa=True)[0]
    return mixed.transpose(0, 1).flatten(1)


def _route(op: Route, logits: Tensor, bias: Tensor | None, scales: Tensor | None) -> Tensor:
    def best(merits: Tensor, count: int) -> Tensor:
        return merits.argsort(dim=-1, descending=True, stable=True)[:, :count]

    spec = op.spec
    scores = logits.softmax(-1) if spec.scoring == "softmax" else logits.sigmoid()
    merits = logits if spec.scoring == "softmax" else scores if bias is None else scores + bias
    if spec.groups > 1:
        grouped = merits.unflatten(1, (spec.groups, -1))
        sums = grouped.topk(2).values.sum(-1)
        is_kept = torch.zeros_like(sums, dtype=torch.bool).scatter_(1, best(sums, spec.top_groups), True)
        merits = grouped.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)
    weights = scores.gather(1, chosen := best(merits, spec.top_k))
    if spec.normalize:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    weights *= spec.scale if scales is None else spec.scale * scales[chosen]
    numbers = chosen - op.local.start
    return torch.cat([numbers.where((numbers >= 0) & (numbers < len(op.local)), -1), weights], dim=1)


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
