"""The quantisers behind `--quantize`. A row's result depends on that row alone."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from nemo_inference.storage.quantized import Kind, Quantized

INT4_GROUP = 32

_CPU_CHUNK, _GPU_CHUNK = 1 << 17, 1 << 23  # weights that are rounded at once; on a CPU, they stay in its cache
_LARGEST_SCALE = 65280  # that both bfloat16 and float16 hold


def round_matrix(weight: Tensor, kind: Kind) -> Quantized:
    rows, inputs = weight.shape
    size = INT4_GROUP if kind == "int4" else inputs
    codes = weight.new_empty(rows, inputs, dtype=torch.int8)
    scales = weight.new_empty(rows, -(-inputs // size), dtype=torch.float32)
    step = max(1, (_GPU_CHUNK if weight.is_cuda else _CPU_CHUNK) // inputs)
    for part in (slice(start, start + step) for start in range(0, rows, step)):
        codes[part], scales[part] = _ROUNDERS[kind](weight[part].float())
    return Quantized(kind, codes, scales, size)


def _int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = (rows.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    return (rows / scales).round_(), scales


def _fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = (rows.abs().amax(1, keepdim=True) / 448).clamp(min=1e-30)
    return (rows / scales).to(torch.float8_e4m3fn).view(torch.int8), scales


def _int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    inputs = rows.shape[1]
    groups = functional.pad(rows, [0, -inputs % INT4_GROUP]).unflatten(1, (-1, INT4_GROUP))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = (torch.where(high > -low, high, low) / -8).clamp(-_LARGEST_SCALE, _LARGEST_SCALE).bfloat16().half().float()
    codes = (groups / scales).nan_to_num_(0).round_().clamp_(-8, 7)
    return codes.flatten(1)[:, :inputs], scales[..., 0]


_ROUNDERS: dict[Kind, Callable[[Tensor], tuple[Tensor, Tensor]]] = {"int8": _int8, "fp8": _fp8, "int4": _int4}
