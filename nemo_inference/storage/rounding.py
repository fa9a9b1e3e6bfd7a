"""The quantisers behind `--quantize`. A row's result depends on that row alone."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn import functional

from nemo_inference.storage.quantized import Kind, Quantized

INT4_GROUP = 32

_CPU_CHUNK, _GPU_CHUNK = 1 << 16, 1 << 23  # weights that are rounded at once; on a CPU, they stay in its cache
_UNIT = 1 << 12  # what a group's largest weight is in the search
_LARGEST_CODES = 7, 7.4, 7.8, 8.1, 8.4, 8.8  # what the search tries it as, before codes are rounded and clamped
_LARGEST_SCALE = 65280  # that both bfloat16 and float16 hold


def round_matrix(weight: Tensor, kind: Kind, threads: int = 1) -> Quantized:
    """`threads` are beside any that torch uses for each operation."""
    rows, inputs = weight.shape
    size = INT4_GROUP if kind == "int4" else inputs
    codes = weight.new_empty(rows, inputs, dtype=torch.int8)
    scales = weight.new_empty(rows, -(-inputs // size), dtype=torch.float32)
    step = max(1, (_GPU_CHUNK if weight.is_cuda else _CPU_CHUNK) // inputs)

    @torch.inference_mode()  # which is set for each thread, and `codes` may have been made under
    def fill(starts: range) -> None:
        for part in (slice(start, start + step) for start in starts):
            codes[part], scales[part] = _ROUNDERS[kind](weight[part].float())

    shares = [range(first, rows, threads * step) for first in range(0, rows, step)[:threads]]
    with ThreadPoolExecutor(threads) as pool:
        list((pool.map if len(shares) > 1 else map)(fill, shares))
    return Quantized(kind, codes, scales, size)


def _row_scales(rows: Tensor, largest: int) -> Tensor:
    """The divisor is a tensor, because a GPU would multiply by a number's reciprocal."""
    return (rows.abs().amax(1, keepdim=True) / rows.new_tensor(largest)).clamp(min=1e-30)


def _int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = _row_scales(rows, 127)
    return (rows / scales).round_(), scales


def _fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = _row_scales(rows, 448)
    return (rows / scales).to(torch.float8_e4m3fn).view(torch.int8), scales


def _int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of several scales for each group, takes the one with the least squared error, in which a weight counts 1 to 15
    times, by its square: a model misses its large weights the most. The scale is then corrected so that the error is
    orthogonal to the weights, since least squares alone would shrink every layer's output a little.

    Only whole numbers below 2 ** 24 are summed, so no order of a sum, and no thread count, changes a bit."""
    inputs = rows.shape[1]
    groups = functional.pad(rows, [0, -inputs % INT4_GROUP]).view(-1, INT4_GROUP).t().contiguous()  # [32, groups]
    low, high = groups.amin(0), groups.amax(0)
    step = torch.where(high > -low, high, low) * (-1 / _UNIT)  # signed, so that the largest weight has the code -8
    values = (groups / step).nan_to_num_(0, 0, 0).round_()
    importance = values.square().mul_(14 / _UNIT**2).round_().add_(1)
    weighted, codes, products = values * importance, torch.empty_like(values), torch.empty_like(values)

    def correlation(factor: Tensor | float) -> Tensor:
        torch.mul(values, factor, out=codes).round_().clamp_(-8, 7)
        return torch.mul(weighted, codes, out=products).sum(0)

    best, factors = torch.zeros_like(step), torch.zeros_like(step)
    for largest in _LARGEST_CODES:
        along = correlation(largest / _UNIT)
        factor = codes.square_().mul_(importance).sum(0) / along
        merit = along / factor
        best, factors = torch.maximum(best, merit), torch.where(merit > best, factor, factors)
    along = correlation(factors).clamp_(min=1)
    energy = weighted.mul_(values).mul_(2**-9).round_().sum(0) * 2**9
    scales = (step * energy / along).clamp_(-_LARGEST_SCALE, _LARGEST_SCALE).bfloat16().half().float()
    return codes.to(torch.int8).t().reshape(len(rows), -1)[:, :inputs], scales.view(len(rows), -1)


_ROUNDERS: dict[Kind, Callable[[Tensor], tuple[Tensor, Tensor]]] = {"int8": _int8, "fp8": _fp8, "int4": _int4}
