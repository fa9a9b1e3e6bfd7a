"""Norms over a whole row, and the sum of the tensor-parallel ranks' terms, which a norm does on its way.

The terms are in the model's dtype. They are added in rank order in float32, and the sum is rounded to that dtype
again, so it has the same bits whether every rank adds all of them or each adds a share and passes it on.
"""

import triton
import triton.language as tl
from torch import Tensor

from nemo_inference.architecture import NormSpec
from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.weights import Weight

_MOST_CHANNELS = 8192  # that a program holds in its registers; it reads a wider row several times


def add_terms(gpu: Gpu, terms: Tensor, out: Tensor, accumulate: bool = False) -> Tensor:
    """`terms` is [terms, *out.shape]."""
    if size := out.numel():
        gpu.launch(_add_terms, triton.cdiv(size, 1024), terms, out, size, TERMS=len(terms), ADDS=accumulate)
    return out


def normalize(gpu: Gpu, spec: NormSpec, norm: Weight, terms: Tensor, ranks: int, hidden: Tensor, out: Tensor) -> None:
    """First add the sum of `terms`, of which there are up to `ranks`, to `hidden`.

    One binary serves any number of terms, even none: the compiler chooses the order of a norm's sums, and a norm
    that follows an all-reduce in one layout is the first op of a pipeline stage in another.
    """
    tile = min(triton.next_power_of_2(width := len(norm.data)), _MOST_CHANNELS)
    if len(hidden):
        gpu.launch(
            _normalize,
            len(hidden),
            terms,
            len(terms),
            hidden,
            norm.data,
            norm.bias,
            out,
            TERMS=ranks if ranks > 1 else 0,
            WIDTH=width,
            TILE=tile,
            CENTRED=spec.kind == "layer",
            EPSILON=spec.epsilon,
            num_warps=max(1, tile // 512),
            maxnreg=128,  # all that 16 warps can have; left to itself, ptxas takes fewer and spills
        )


@triton.jit
def _sum(terms: tl.tensor, step: tl.tensor, inside: tl.tensor, count: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    total = tl.zeros(inside.shape, tl.float32)
    for rank in tl.static_range(TERMS):  # so that their loads overlap
        total += tl.load(terms + rank * step, inside & (rank < count), 0.0).to(tl.float32)
    return total.to(terms.dtype.element_ty).to(tl.float32)


@triton.jit
def _add_terms(
    terms: tl.tensor, out: tl.tensor, size: tl.tensor, TERMS: tl.constexpr, ADDS: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    take_turn(CHAINED)
    total = _sum(terms + at, tl.cast(size, tl.int64), at < size, TERMS, TERMS)
    if ADDS:
        total += tl.load(out + at, at < size)
    tl.store(out + at, total, at < size)


@triton.jit
def _updated(
    terms: tl.tensor,
    count: tl.tensor,
    hidden: tl.tensor,
    channel: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    inside = channel < WIDTH
    x = tl.load(hidden + channel, inside, 0.0)
    if TERMS:
        x += _sum(terms + channel, tl.num_programs(0).to(tl.int64) * WIDTH, inside, count, TERMS)
        tl.store(hidden + channel, x, inside & (count > 0))
    return x


@triton.jit
def _finish(x: tl.tensor, bias: tl.tensor, out: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr) -> None:
    if bias is not None:
        x += tl.load(bias + channel, channel < WIDTH)
    tl.store(out + channel, x, channel < WIDTH)


@triton.jit
def moments(
    x: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, CENTRED: tl.constexpr, EPSILON: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What to take from the last axis, and what to multiply it by."""
    mean = tl.sum(x, -1, keep_dims=True) / WIDTH if CENTRED else 0.0
    x = tl.where(inside, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + EPSILON)


@triton.jit(do_not_specialize=["count"])
def _normalize(
    terms: tl.tensor,
    count: tl.tensor,
    hidden: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CENTRED: tl.constexpr,
    EPSILON: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, TILE)
    terms, hidden, out = terms + row, hidden + row, out + row
    if WIDTH <= TILE:
        scales = tl.load(scale + lane, lane < WIDTH)  # no kernel writes these
        take_turn(CHAINED)
        x = _updated(terms, count, hidden, lane, TERMS, WIDTH)
        mean, factor = moments(x, lane < WIDTH, WIDTH, CENTRED, EPSILON)
        _finish((x - mean) * factor * scales, bias, out, lane, WIDTH)
    else:
        take_turn(CHAINED)
        sums, squares = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
        for start in range(0, WIDTH, TILE):
            sums += _updated(terms, count, hidden, start + lane, TERMS, WIDTH)
        tl.debug_barrier()  # a thread may read what another has stored
        mean = tl.sum(sums) / WIDTH if CENTRED else 0.0
        for start in range(0, WIDTH, TILE):
            x = tl.where(start + lane < WIDTH, tl.load(hidden + start + lane, start + lane < WIDTH) - mean, 0.0)
            squares += x * x
        factor = tl.rsqrt(tl.sum(squares) / WIDTH + EPSILON)
        for start in range(0, WIDTH, TILE):
            channel = start + lane
            x, scales = tl.load(hidden + channel, channel < WIDTH), tl.load(scale + channel, channel < WIDTH)
            _finish((x - mean) * factor * scales, bias, out, channel, WIDTH)
