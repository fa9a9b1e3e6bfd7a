"""Quantised matrices on a GPU: how their codes are packed, how a kernel widens a tile of them, and the embedding.

A row of codes is padded to a multiple of `ALIGNMENT` inputs, so that no load of it needs a mask. Integers are stored
with half their range added. Four bits go two to a byte, the first in the low half. A row of six bits has the low four
of all its codes in that way, and then their high two, four to a byte.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.weights import Weight
from nemo_inference.storage.quantized import BITS, Quantized, pack_nibbles

ALIGNMENT = tl.constexpr(128)  # the most inputs that a tile may have
_PACKED_AT_ONCE = 1 << 24  # codes; packing needs a few bytes for each


def pack(matrix: Quantized, bias: Tensor | None, device: torch.device) -> Weight:
    (outputs, inputs), bits = matrix.shape, BITS[matrix.kind]
    padding = -inputs % ALIGNMENT.value
    data = torch.empty(outputs, (inputs + padding) * bits // 8, dtype=torch.uint8, device=device)
    step = max(1, _PACKED_AT_ONCE // inputs)
    for start in range(0, outputs, step):
        codes = functional.pad(matrix.codes[start : start + step].to(device), [0, padding]).view(torch.uint8)
        data[start : start + step] = _packed(codes + 2 ** (bits - 1) if matrix.kind.startswith("int") else codes, bits)

    def held(part: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor | None:
        return None if part is None else part.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    offsets, order = held(matrix.offsets), held(matrix.order, torch.int32)
    return Weight(
        matrix.kind, (outputs, inputs), data, held(matrix.scales), held(bias), matrix.group_size, offsets, order
    )


def _packed(codes: Tensor, bits: int) -> Tensor:
    if bits != 6:
        return codes if bits == 8 else pack_nibbles(codes)
    high = codes >> 4
    return torch.cat([pack_nibbles(codes), pack_nibbles(high[:, ::2] | high[:, 1::2] << 2)], dim=1)


def arguments(weight: Weight | None) -> dict[str, Any]:
    """What a kernel passes on to `widen`. KIND is empty for a plain matrix, and GROUP is 0 if a row is one group."""
    if weight is None or weight.scales is None:
        return {"scales": None, "offsets": None, "KIND": "", "GROUP": 0}
    group = weight.group_size if weight.scales.shape[-1] > 1 else 0
    return {"scales": weight.scales, "offsets": weight.offsets, "KIND": weight.format, "GROUP": group}


def embed(gpu: Gpu, table: Weight, ids: Tensor) -> Tensor:
    out = torch.empty(len(ids), inputs := table.shape[1], device=ids.device)
    if len(ids):
        programs = len(ids) * triton.cdiv(inputs, ALIGNMENT.value)
        gpu.launch(
            _embed, programs, ids.contiguous(), table.data, table.order, out, inputs, **arguments(table), num_warps=1
        )
    return out


@triton.jit(do_not_specialize_on_alignment=["ids"])
def _embed(
    ids: tl.tensor,
    codes: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = (tl.program_id(0) // tl.cdiv(inputs, ALIGNMENT)).to(tl.int64)
    start = tl.program_id(0) % tl.cdiv(inputs, ALIGNMENT) * ALIGNMENT
    take_turn(CHAINED)
    row = tl.load(ids + token + tl.arange(0, 1)).to(tl.int64)
    values = widen(codes, scales, offsets, row, start, inputs, KIND, GROUP, ALIGNMENT)
    column = start + tl.arange(0, ALIGNMENT)[None, :]
    place = column if order is None else tl.load(order + column, column < inputs, 0)
    tl.store(out + token * inputs + place, values, column < inputs)


@triton.jit
def widen(
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Float32, [rows, INPUTS] from column `start`, with the bits of `Quantized.dequantize`. `row` is int64.
    The padding gets finite values."""
    tl.static_assert(ALIGNMENT % INPUTS == 0)
    values = _values(codes, row[:, None], start, tl.cdiv(inputs, ALIGNMENT) * ALIGNMENT, KIND, INPUTS)
    RUN: tl.constexpr = min(GROUP & -GROUP, INPUTS) if GROUP else INPUTS  # so many neighbours always share a group
    if GROUP:
        groups = tl.cdiv(inputs, GROUP)
        group = tl.minimum((start + RUN * tl.arange(0, INPUTS // RUN)) // GROUP, groups - 1)
        at = row[:, None, None] * groups + group[None, :, None]
    else:
        at = row[:, None, None]
    values = tl.reshape(values, (row.shape[0], INPUTS // RUN, RUN)) * tl.load(scales + at)
    if offsets is not None:
        values += tl.load(offsets + at)
    return tl.reshape(values, (row.shape[0], INPUTS))


@triton.jit
def _values(
    codes: tl.tensor, row: tl.tensor, start: tl.tensor, padded: tl.tensor, KIND: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    BITS: tl.constexpr = 8 if KIND == "int8" or KIND == "fp8" else 6 if KIND == "int6" else 4
    codes += row * (padded // ALIGNMENT * (ALIGNMENT * BITS // 8))
    if BITS == 8:
        bits = _bytes(codes, start, INPUTS)
    else:
        bits = _halves(_bytes(codes, start // 2, INPUTS // 2), 4)
        if BITS == 6:
            bits |= _halves(_halves(_bytes(codes, padded // 2 + start // 4, INPUTS // 4), 4), 2) << 4
    # A small float's bits are moved into a float16, which then lacks only the difference of the exponents' biases.
    if KIND == "fp8":
        values = _float16((bits & 128) << 8 | (bits & 127) << 7) * 256.0
    elif KIND == "fp4":
        values = _float16((bits & 8) << 12 | (bits & 7) << 9) * 16384.0
    else:  # 2**23 + the code, which is quicker to make than a conversion
        values = (bits | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + (1 << BITS - 1))
    return values


@triton.jit
def _bytes(rows: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.load(rows + tl.multiple_of(first, COUNT) + tl.arange(0, COUNT)[None, :]).to(tl.int32)


@triton.jit
def _halves(bits: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.interleave(bits & (1 << HALF) - 1, bits >> HALF)


@triton.jit
def _float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
