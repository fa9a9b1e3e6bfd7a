"""The tensors that an architecture has, with their shapes in Megatron's layout."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from nemo_inference.architecture import Architecture, AttentionSpec, LayerSpec, MlpSpec
from nemo_inference.checkpoints import names


class Slot(NamedTuple):
    """One tensor. Its rows are `parts` laid end to end, each dealt out among `groups`."""

    layer: int | None
    module: str
    ending: str  # ".weight" or ".bias"
    parts: tuple[int, ...]
    columns: tuple[int, ...]  # empty for a vector
    groups: int

    @property
    def name(self) -> str:
        return ("" if self.layer is None else names.layer_prefix(self.layer)) + self.module + self.ending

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
    inputs: int | None  # None for a norm
    bias: bool
    groups: int = 1


def slots(shape: Architecture) -> Iterator[Slot]:
    yield from _slots(None, _outer_modules(shape))
    for index, layer in enumerate(shape.layers):
        yield from _slots(index, _layer_modules(shape, layer))


def parameters(shape: Architecture) -> int:
    return sum(math.prod(slot.shape) for slot in slots(shape))


def rank_parameters(whole: Architecture, tensor: int, pipeline: int = 1) -> int:
    """The most that any rank of a layout holds."""
    shard = whole.shard(tensor)
    if pipeline == 1:
        return parameters(shard)
    stages = [tuple(shard.layers[index] for index in stage) for stage in whole.stages(pipeline)]
    return max(parameters(replace(shard, layers=layers, tied_embeddings=True)) for layers in set(stages))


def lost_options(shape: Architecture, written: Architecture) -> list[str]:
    """The options of `shape` that a file which reads back as `written` lacks. It may add biases of zero."""
    options = shape.options()
    return [name for name in shape.differences(written) if not (name.endswith("bias") and options.get(name) is False)]


def _slots(layer: int | None, modules: list[_Module]) -> Iterator[Slot]:
    for name, parts, inputs, bias, groups in modules:
        yield Slot(layer, name, ".weight", parts, (inputs,) if inputs else (), groups)
        if bias:
            yield Slot(layer, name, ".bias", parts, (), groups)


def _outer_modules(shape: Architecture) -> list[_Module]:
    modules = [
        _Module(names.WORDS, (shape.vocab_size,), shape.hidden_size, False),
        _norm(names.FINAL_NORM, shape, shape.hidden_size),
    ]
    if shape.learned_positions:
        modules.append(_Module(names.POSITIONS, (shape.context_length,), shape.hidden_size, False))
    if not shape.tied_embeddings:
        modules.append(_Module(names.OUTPUT, (shape.vocab_size,), shape.hidden_size, False))
    return modules


def _layer_modules(shape: Architecture, layer: LayerSpec) -> list[_Module]:
    return [*_attention_modules(shape, layer.attention), *_mlp_modules(shape, layer.mlp)]


def _attention_modules(shape: Architecture, spec: AttentionSpec) -> list[_Module]:
    queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    head_norms = (names.QUERY_NORM, names.KEY_NORM) if spec.query_key_norms else ()
    return [
        *(_norm(name, shape, spec.head_size) for name in head_norms),
        _norm(names.ATTENTION_NORM, shape, shape.hidden_size),
        _Module(names.QKV, (queries, keys, keys), shape.hidden_size, spec.qkv_bias, spec.num_kv_heads),
        _Module(names.PROJECTION, (shape.hidden_size,), queries, spec.projection_bias),
    ]


def _mlp_modules(shape: Architecture, spec: MlpSpec) -> list[_Module]:
    return [
        _norm(names.MLP_NORM, shape, shape.hidden_size),
        _Module(names.FC1, (spec.intermediate_size,) * (1 + spec.gated), shape.hidden_size, spec.bias),
        _Module(names.FC2, (shape.hidden_size,), spec.intermediate_size, spec.bias),
    ]


def _norm(name: str, shape: Architecture, size: int) -> _Module:
    return _Module(name, (size,), None, shape.norm.kind == "layer")
