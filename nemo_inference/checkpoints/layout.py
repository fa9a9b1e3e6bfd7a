"""The tensors that an architecture has, with their shapes in Megatron's layout."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nemo_inference.architecture import (
    Architecture,
    AttentionSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    MlpSpec,
    RecurrenceSpec,
)
from nemo_inference.checkpoints import names


class Slot(NamedTuple):
    """One tensor. Its rows are `parts` laid end to end, each dealt out among `groups`."""

    layer: int | None
    module: str
    ending: str  # ".weight" or ".bias"
    parts: tuple[int, ...]
    columns: tuple[int, ...]  # empty for a vector
    groups: int
    expert: int | None = None  # fills the braces in `module`

    @property
    def name(self) -> str:
        prefix = "" if self.layer is None else names.layer_prefix(self.layer)
        return prefix + self.module.format(self.expert) + self.ending

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.parts), *self.columns)

    def rows_of(self, part: int) -> list[slice]:
        """Where one part lies, group by group."""
        before, size, step = (rows // self.groups for rows in (sum(self.parts[:part]), self.parts[part], self.shape[0]))
        return [slice(start, start + size) for start in range(before, self.shape[0], step)]


class _Module(NamedTuple):
    name: str
    parts: tuple[int, ...]
    inputs: int | tuple[int, ...] | None  # None for a vector
    bias: bool = False
    groups: int = 1
    expert: int | None = None


def slots(shape: Architecture, local: bool = False) -> Iterator[Slot]:
    """With `local`, only the experts that the first of the expert-parallel ranks holds."""
    yield from _slots(None, _outer_modules(shape))
    for index, layer in enumerate(shape.layers):
        yield from _slots(index, _layer_modules(shape, layer, local))


def parameters(shape: Architecture) -> int:
    """Of a whole model, or of one rank's shard."""
    return sum(math.prod(slot.shape) for slot in slots(shape, local=True))


def rank_parameters(whole: Architecture, tensor: int, pipeline: int = 1) -> int:
    """The most that any rank of a layout holds."""
    shard = whole.shard(tensor)
    if pipeline == 1:
        return parameters(shard)
    stages = [tuple(shard.layers[index] for index in stage) for stage in whole.stages(pipeline)]
    return max(parameters(replace(shard, layers=layers, tied_embeddings=True)) for layers in set(stages))


def lost_options(shape: Architecture, written: Architecture) -> list[str]:
    """The options of `shape` that a file which reads back as `written` lacks. It may add biases of zero, and round
    the context length up. A part that only one of the two has, such as "experts", is named without its options."""
    options = shape.options()
    written = replace(written, context_length=min(shape.context_length, written.context_length))
    lost = [name for name in shape.differences(written) if not (name.endswith("bias") and options.get(name) is False)]
    absent = [name for name, value in [*options.items(), *written.options().items()] if value is None]
    return list(dict.fromkeys(next((part for part in absent if name.startswith(part + ".")), name) for name in lost))


def _slots(layer: int | None, modules: Iterable[_Module]) -> Iterator[Slot]:
    for name, parts, inputs, bias, groups, expert in modules:
        yield Slot(
            layer, name, ".weight", parts, (inputs,) if isinstance(inputs, int) else inputs or (), groups, expert
        )
        if bias:
            yield Slot(layer, name, ".bias", parts, (), groups, expert)


def _outer_modules(shape: Architecture) -> list[_Module]:
    modules = [
        _Module(names.WORDS, (shape.vocab_size,), shape.hidden_size),
        _norm(names.FINAL_NORM, shape, shape.hidden_size),
    ]
    if shape.learned_positions:
        modules.append(_Module(names.POSITIONS, (shape.context_length,), shape.hidden_size))
    if not shape.tied_embeddings:
        modules.append(_Module(names.OUTPUT, (shape.vocab_size,), shape.hidden_size))
    return modules


def _layer_modules(shape: Architecture, layer: LayerSpec, local: bool) -> Iterator[_Module]:
    """Jobs store a checksum that follows this order, so it is fixed for the layers that a release could run."""
    attention, size = layer.attention, shape.hidden_size
    if attention and attention.query_key_norms:
        heads = (attention.num_heads, attention.num_kv_heads) if attention.norms_span_heads else (1, 1)
        for name, count in zip((names.QUERY_NORM, names.KEY_NORM), heads, strict=True):
            yield _norm(name, shape, count * attention.head_size)
    if layer.pre_norms and (attention or layer.recurrence):
        yield _norm(names.ATTENTION_NORM, shape, size)
    if attention:
        yield from _latent(size, attention, attention.latent) if attention.latent else _attention(size, attention)
    elif layer.recurrence:
        yield from _recurrence(size, layer.recurrence)
    if layer.pre_norms and layer.mlp:
        yield _norm(names.MLP_NORM, shape, size)
    if layer.mlp and layer.experts:
        yield from _experts(shape, layer.experts, layer.mlp, local)
    elif layer.mlp:
        yield from _mlp(size, layer.mlp, names.FC1, names.FC2)
    if layer.post_norms:
        yield from (_norm(name, shape, size) for name in (names.POST_ATTENTION_NORM, names.POST_MLP_NORM))
    if layer.output_scale:
        yield _Module(names.OUTPUT_SCALE, (1,), None)


def _attention(size: int, spec: AttentionSpec) -> Iterator[_Module]:
    queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    yield _Module(names.QKV, (queries, keys, keys), size, spec.qkv_bias, spec.num_kv_heads)
    yield _Module(names.PROJECTION, (size,), queries, spec.projection_bias)
    if spec.output_gate:
        yield _Module(names.ATTENTION_GATE, (queries,), size, spec.qkv_bias)
    if spec.sinks:
        yield _Module(names.SINKS, (spec.num_heads,), None)


def _recurrence(size: int, spec: RecurrenceSpec) -> Iterator[_Module]:
    values, is_mamba = spec.columns["value"], spec.kind == "mamba2"
    parts = tuple(spec.columns.values())
    yield _Module(names.RECURRENT_IN, parts if is_mamba else parts[:-2], size, spec.bias)
    if not is_mamba:
        yield _Module(names.RECURRENT_RATES, parts[-2:], size, spec.bias)
    yield _Module(names.CONVOLUTION, tuple(spec.convolved.values()), (1, spec.conv_size), spec.conv_bias)
    yield from (
        _Module(name, (spec.num_heads,), None) for name in (names.DT_BIAS, names.A_LOG, *[names.SKIP] * is_mamba)
    )
    yield _Module(names.RECURRENT_NORM, (values if is_mamba else spec.head_size,), None)
    yield _Module(names.RECURRENT_OUT, (size,), values, spec.bias)


def _latent(size: int, spec: AttentionSpec, latent: LatentSpec) -> Iterator[_Module]:
    heads, queries = spec.num_heads, spec.num_heads * spec.head_size
    if latent.query_rank:
        yield _Module(names.QUERY_DOWN, (latent.query_rank,), size, spec.qkv_bias)
        yield _Module(names.QUERY_NORM, (latent.query_rank,), None)
        yield _Module(names.QUERY_UP, (queries,), latent.query_rank)
    else:
        yield _Module(names.QUERY, (queries,), size)
    yield _Module(names.KV_DOWN, (spec.cached_values,), size, spec.qkv_bias)
    yield _Module(names.KV_NORM, (latent.kv_rank,), None)
    yield _Module(
        names.KV_UP, (queries - heads * spec.rotary_size, heads * latent.value_size), latent.kv_rank, False, heads
    )
    yield _Module(names.PROJECTION, (size,), heads * latent.value_size, spec.projection_bias)


def _mlp(size: int, spec: MlpSpec, fc1: str, fc2: str, expert: int | None = None) -> Iterator[_Module]:
    yield _Module(fc1, (spec.intermediate_size,) * (1 + spec.gated), size, spec.bias, expert=expert)
    yield _Module(fc2, (size,), spec.intermediate_size, spec.bias, expert=expert)


def _experts(shape: Architecture, spec: ExpertsSpec, mlp: MlpSpec, local: bool) -> Iterator[_Module]:
    size, router = shape.hidden_size, spec.router
    yield _Module(names.ROUTER, (spec.num_experts,), size, router.bias)
    if router.selection_bias:
        yield _Module(names.SELECTION_BIAS, (spec.num_experts,), None)
    if router.expert_scales:
        yield _Module(names.EXPERT_SCALES, (spec.num_experts,), None)
    for expert in range(spec.num_local if local else spec.num_experts):
        yield from _mlp(spec.latent_size or size, mlp, names.EXPERT_FC1, names.EXPERT_FC2, expert)
    if spec.latent_size:
        yield _Module(names.LATENT_DOWN, (spec.latent_size,), size)
        yield _Module(names.LATENT_UP, (size,), spec.latent_size)
    if spec.shared:
        yield from _mlp(size, spec.shared, names.SHARED_FC1, names.SHARED_FC2)
    if spec.shared_gate:
        yield _Module(names.SHARED_GATE, (1,), size)
    if spec.branch_norms:
        for name in names.ROUTER_NORM, names.EXPERTS_NORM, names.POST_EXPERTS_NORM, names.POST_SHARED_NORM:
            yield _norm(name, shape, size)


def _norm(name: str, shape: Architecture, size: int) -> _Module:
    return _Module(name, (size,), None, shape.norm.kind == "layer")
