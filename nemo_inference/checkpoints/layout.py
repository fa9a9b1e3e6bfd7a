"""The tensors that an architecture has, with their shapes in Megatron's layout."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from nemo_inference.architecture import Architecture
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
    for layer in range(shape.layers):
        yield from _slots(layer, _layer_modules(shape))


def parameters(shape: Architecture) -> int:
    return sum(math.prod(slot.shape) for slot in slots(shape))


def rank_parameters(whole: Architecture, tensor: int, pipeline: int = 1) -> int:
    """The most that any rank of a layout holds."""
    shard = whole.shard(tensor)
    if pipeline == 1:
        return parameters(shard)
    layer = sum(math.prod(slot.shape) for slot in _slots(0, _layer_modules(shard)))
    return len(whole.stages(pipeline)[0]) * layer + parameters(replace(shard, layers=0, tied_embeddings=True))


def _slots(layer: int | None, modules: list[_Module]) -> Iterator[Slot]:
    for name, parts, inputs, bias, groups in modules:
        yield Slot(layer, name, ".weight", parts, (inputs,) if inputs else (), groups)
        if bias:
            yield Slot(layer, name, ".bias", parts, (), groups)


def _outer_modules(shape: Architecture) -> list[_Module]:
    modules = [
        _Module(names.WORDS, (shape.vocab_size,), shape.width, False),
        _norm(names.FINAL_NORM, shape, shape.width),
    ]
    if shape.learned_positions:
        modules.append(_Module(names.POSITIONS, (shape.context_length,), shape.width, False))
    if not shape.tied_embeddings:
        modules.append(_Module(names.OUTPUT, (shape.vocab_size,), shape.width, False))
    return modules


def _layer_modules(shape: Architecture) -> list[_Module]:
    queries, keys = shape.heads * shape.head_size, shape.groups * shape.head_size
    head_norms = (names.QUERY_NORM, names.KEY_NORM) if shape.query_key_norms else ()
    return [
        *(_norm(name, shape, shape.head_size) for name in head_norms),
        _norm(names.ATTENTION_NORM, shape, shape.width),
        _Module(names.QKV, (queries, keys, keys), shape.width, shape.qkv_bias, shape.groups),
        _Module(names.PROJECTION, (shape.width,), queries, shape.projection_bias),
        _norm(names.MLP_NORM, shape, shape.width),
        _Module(names.FC1, (shape.mlp_width,) * (1 + shape.gated), shape.width, shape.mlp_bias),
        _Module(names.FC2, (shape.width,), shape.mlp_width, shape.mlp_bias),
    ]


def _norm(name: str, shape: Architecture, width: int) -> _Module:
    return _Module(name, (width,), None, shape.norm == "layer")
