"""GGUF's tensor types: from a run of blocks to plain values, or to the codes, scales and offsets of `Quantized`.

Every function takes bytes as [blocks, bytes of a block].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray
from torch import Tensor

from nemo_inference.storage.quantized import Kind, Quantized

Array = NDArray[Any]
_Decoded = tuple[Array, Array, Array | None]  # codes, scales and offsets, with a row for each block

PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CODES_AT_ONCE = 1 << 18  # so that the steps of decoding stay in a processor's cache


def _half(blocks: Array, start: int) -> Array:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _fields(data: Array, bits: int, run: int) -> Array:
    """In each run of bytes, the lowest bits of all its bytes come first, then the next bits of all, and so on."""
    runs, shifts = np.ascontiguousarray(data).reshape(-1, 1, run), np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = (runs >> shifts & np.uint8(2**bits - 1)).view(np.int8).reshape(len(data), -1)
    return fields


def _five_bits(data: Array) -> Array:
    return _fields(data[:, 4:], 4, 16) + np.unpackbits(data[:, :4], axis=1, bitorder="little").view(np.int8) * 16


def _signed(codes: Array, scales: Array, offsets: Array) -> _Decoded:
    """Four bits count from 0 in the file, and from -8 in `Quantized`."""
    return codes - 8, scales, offsets + 8 * scales


def _k_scales(blocks: Array) -> tuple[Array, Array]:
    """Eight scales and eight minimums of six bits each, which multiply the block's two float16s."""
    scales, minimums, mixed = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([scales & 63, mixed & 15 | scales >> 6 << 4])
    minimums = np.hstack([minimums & 63, mixed >> 4 | minimums >> 6 << 4])
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minimums


def _q6_k(blocks: Array) -> _Decoded:
    codes = _fields(blocks[:, :128], 4, 64) + _fields(blocks[:, 128:192], 2, 32) * 16 - 32
    return codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _mxfp4(blocks: Array) -> _Decoded:
    return _fields(blocks[:, 1:], 4, 16), np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 127), None


class _BlockType(NamedTuple):
    kind: Kind
    group_size: int
    decode: Callable[[Array], _Decoded]
    has_offsets: bool = False


QUANTIZED = {
    "Q8_0": _BlockType("int8", 32, lambda it: (it[:, 2:].view(np.int8), _half(it, 0), None)),
    "Q4_0": _BlockType("int4", 32, lambda it: (_fields(it[:, 2:], 4, 16) - 8, _half(it, 0), None)),
    "Q4_1": _BlockType("int4", 32, lambda it: _signed(_fields(it[:, 4:], 4, 16), _half(it, 0), _half(it, 2)), True),
    "Q5_0": _BlockType("int6", 32, lambda it: (_five_bits(it[:, 2:]) - 16, _half(it, 0), None)),
    "Q5_1": _BlockType("int6", 32, lambda it: (_five_bits(it[:, 4:]), _half(it, 0), _half(it, 2)), True),
    "Q4_K": _BlockType("int4", 32, lambda it: _signed(_fields(it[:, 16:], 4, 32), *_k_scales(it)), True),
    "Q5_K": _BlockType(
        "int6", 32, lambda it: (_fields(it[:, 48:], 4, 32) + _fields(it[:, 16:48], 1, 32) * 16, *_k_scales(it)), True
    ),
    "Q6_K": _BlockType("int6", 16, _q6_k),
    "MXFP4": _BlockType("fp4", 32, _mxfp4),
}


def block_size(type: str) -> tuple[int, int]:
    """Its values, and its bytes. A plain value is a block of its own."""
    return GGML_QUANT_SIZES[GGMLQuantizationType[type]]


def decode(type: str, rows: Array) -> Tensor | Quantized:
    """`rows` is contiguous bytes, with whole blocks in each row."""
    values, size = block_size(type)
    height, width = len(rows), rows.shape[1] // size * values
    if type in PLAIN:
        return torch.from_numpy(rows).view(PLAIN[type]) if height else torch.empty(0, width, dtype=PLAIN[type])
    kind, group_size, decode_blocks, has_offsets = QUANTIZED[type]
    codes, scales = torch.empty(height, width, dtype=torch.int8), torch.empty(height, width // group_size)
    offsets = torch.empty_like(scales) if has_offsets else None
    step = max(1, _CODES_AT_ONCE // width)
    for start in range(0, height, step):
        with np.errstate(all="ignore"):  # the caller refuses scales that are not finite
            decoded = decode_blocks(rows[start : start + step].reshape(-1, size))
        for target, part in zip((codes, scales, offsets), decoded, strict=True):
            if target is not None and part is not None:
                target.numpy()[start : start + step].reshape(part.shape)[...] = part
    return Quantized(kind, codes, scales, group_size, offsets)
