"""Presents a GGUF model's tensors in Megatron's layout, without reading them yet."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.gguf.blocks import PLAIN, QUANTIZED, Array, block_size, decode
from nemo_inference.checkpoints.gguf.files import GgufTensor
from nemo_inference.checkpoints.layout import Slot, slots
from nemo_inference.errors import StartupError
from nemo_inference.storage.quantized import Quantized, concatenate, plain
from nemo_inference.storage.tensor import ALL

# Each of our modules, and the ways in which a file may hold it: in one tensor for each of its parts, or in one for all.
_MODULES = {
    names.WORDS: ["token_embd"],
    names.POSITIONS: ["position_embd"],
    names.FINAL_NORM: ["output_norm"],
    names.OUTPUT: ["output"],
    names.ATTENTION_NORM: ["attn_norm"],
    names.QKV: ["attn_q attn_k attn_v", "attn_qkv"],
    names.QUERY_NORM: ["attn_q_norm"],
    names.KEY_NORM: ["attn_k_norm"],
    names.PROJECTION: ["attn_output"],
    names.SINKS: ["attn_sinks"],
    names.POST_ATTENTION_NORM: ["post_attention_norm"],
    names.MLP_NORM: ["ffn_norm"],
    names.FC1: ["ffn_gate ffn_up", "ffn_up"],
    names.FC2: ["ffn_down"],
    names.POST_MLP_NORM: ["post_ffw_norm"],
    names.ROUTER: ["ffn_gate_inp"],
    names.EXPERT_FC1: ["ffn_gate_exps ffn_up_exps", "ffn_gate_up_exps"],
    names.EXPERT_FC2: ["ffn_down_exps"],
    names.SHARED_FC1: ["ffn_gate_shexp ffn_up_shexp"],
    names.SHARED_FC2: ["ffn_down_shexp"],
    names.SHARED_GATE: ["ffn_gate_inp_shexp"],
}


class _Part(NamedTuple):
    """Some rows of a stored tensor. A vector's values count as rows."""

    tensor: GgufTensor
    first: int
    width: int
    head_size: int = 0  # if not 0, the file alternates the rows of each head's two halves

    def read(self, rows: Array, columns: slice) -> Tensor | Quantized:
        if self.head_size:
            half, channel = np.divmod(rows % self.head_size, self.head_size // 2)
            rows = rows - rows % self.head_size + 2 * channel + half
        (values, size), (start, stop, _) = block_size(self.tensor.type), columns.indices(self.width)
        first_block, stop_block = start // values, -(-stop // values)
        data = self._bytes(rows, self.width // values * size)[:, first_block * size : stop_block * size]
        matrix = decode(self.tensor.type, np.ascontiguousarray(data))
        if not isinstance(matrix, Quantized):
            return matrix
        if not all(np.isfinite(it.numpy()).all() for it in (matrix.scales, matrix.offsets) if it is not None):
            raise StartupError(f"{self.tensor.span.name} is damaged: a scale of {self.tensor.name} is not finite")
        return matrix.columns(slice(start - first_block * values, stop - first_block * values))

    def _bytes(self, rows: Array, row_bytes: int) -> Array:
        low, high = (int(rows.min()), int(rows.max()) + 1) if len(rows) else (0, 0)
        data = np.empty((high - low, row_bytes), np.uint8)
        if data.size:
            self.tensor.span.part((self.first + low) * row_bytes, data.size).fill(data)
        return data[rows - low] if self.head_size else data


@dataclass(frozen=True)
class SlotTensor:
    """Every read has one form, which holds the values of all the parts, whatever their types."""

    slot: Slot
    parts: list[_Part]
    minus_one: bool = False  # llama.cpp adds the 1 of a norm that multiplies by 1 + its weight

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor | Quantized:
        slot, sizes = self.slot, np.array(self.slot.parts) // self.slot.groups
        group, place = np.divmod(np.arange(*rows.indices(slot.shape[0])), sizes.sum())
        owner = np.searchsorted(sizes.cumsum(), place, side="right")
        within = group * sizes[owner] + place - (sizes.cumsum() - sizes)[owner]
        tensor = concatenate([part.read(within[owner == n], columns) for n, part in enumerate(self.parts)])
        if (np.diff(owner) < 0).any():
            tensor = tensor[torch.from_numpy(owner.argsort(kind="stable").argsort())]
        if slot.columns:
            return tensor
        return plain(tensor)[:, 0].float() - 1 if self.minus_one else plain(tensor)[:, 0]


def find_tensors(stored: Mapping[str, GgufTensor], shape: Architecture, interleaved: bool) -> dict[str, SlotTensor]:
    """Every tensor of the model. One that is missing, misshapen or left over is an error.

    `interleaved` says that the file has each rotated pair of a query's or key's channels side by side.
    """
    if odd := next((it for it in stored.values() if it.type not in PLAIN and it.type not in QUANTIZED), None):
        raise StartupError(
            f"{odd.name} has the type {odd.type}, which is not supported; those that are: "
            + ", ".join([*PLAIN, *QUANTIZED])
        )
    tensors = {}
    for slot in slots(shape):
        parts = _parts(stored, slot, shape)
        if interleaved and slot.module == names.QKV:
            parts[:2] = [part._replace(head_size=shape.first_attention.head_size) for part in parts[:2]]
        is_norm = slot.name.endswith("layernorm.weight")
        tensors[slot.name] = SlotTensor(slot, parts, is_norm and shape.norm.plus_one)
    if unused := stored.keys() - {part.tensor.name for tensor in tensors.values() for part in tensor.parts}:
        raise StartupError(f"the weights hold {min(unused)}, for which the metadata has no place")
    return tensors


def _parts(stored: Mapping[str, GgufTensor], slot: Slot, shape: Architecture) -> list[_Part]:
    layer, prefix = shape.layers[slot.layer or 0], "" if slot.layer is None else f"blk.{slot.layer}."
    # gpt-oss has its own name for the norm before its MLP.
    spare = ["post_attention_norm"] * (slot.module == names.MLP_NORM and not layer.post_norms)
    ways = [[prefix + name + slot.ending for name in way.split()] for way in _MODULES[slot.module] + spare]
    ways = [way for way in ways if len(way) in (1, len(slot.parts))]
    way = next((way for way in ways if way[0] in stored), ways[0])
    stack = (layer.experts.num_experts,) if layer.experts and slot.expert is not None else ()
    parts = []
    for index in range(len(slot.parts)):
        is_joined = len(way) == 1
        name, rows = (way[0], slot.shape[0]) if is_joined else (way[index], slot.parts[index])
        first = (slot.expert or 0) * rows + is_joined * sum(slot.parts[:index])
        parts.append(_Part(_checked(stored, name, (*stack, rows, *slot.columns), slot), first, math.prod(slot.columns)))
    return parts


def _checked(stored: Mapping[str, GgufTensor], name: str, expected: tuple[int, ...], slot: Slot) -> GgufTensor:
    if (tensor := stored.get(name)) is None:
        raise StartupError(f"the weights lack {name}")
    if (1,) * (len(expected) - len(tensor.shape)) + tensor.shape != expected:  # llama.cpp drops leading axes of 1
        raise StartupError(f"{name} has the shape {list(tensor.shape)}; the metadata implies {list(expected)}")
    if not slot.columns and tensor.type not in PLAIN:
        raise StartupError(f"{name} has the type {tensor.type}, which is supported only for matrices")
    return tensor
