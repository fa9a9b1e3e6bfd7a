"""Work on one token at a time: scaling, gating, and rotary embedding with the cache write."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nemo_inference.architecture import AttentionSpec, NormSpec
from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.cuda.norms import moments
from nemo_inference.kernels.cuda.work import Work

_MOST_VALUES = 4096  # in a tile of heads, so that it fits in the registers


class StackedNorms(NamedTuple):
    """For the queries of one key-value head and its key, and perhaps its value: [heads, head size]."""

    spec: NormSpec
    scales: Tensor
    biases: Tensor | None


def scale(gpu: Gpu, x: Tensor, factor: float, weight: Tensor | None, soft_cap: float) -> None:
    if count := x.numel():
        gpu.launch(_scale, triton.cdiv(count, 1024), x, weight, count, FACTOR=factor, SOFT_CAP=soft_cap)


def gate(gpu: Gpu, gates: Tensor, x: Tensor) -> None:
    if count := x.numel():
        gpu.launch(_gate, triton.cdiv(count, 1024), gates, x, count)


def rotate_and_cache(
    gpu: Gpu,
    spec: AttentionSpec,
    norms: StackedNorms | None,
    cos_sin: Tensor,
    qkv: Tensor,
    work: Work,
    queries: Tensor,
    cache: Tensor,
) -> None:
    """`cos_sin` is [positions, 2, pairs]. A token whose slot is negative is padding."""
    cached, padded, scaling = cache.shape[2], triton.next_power_of_2(spec.head_size), spec.query_scaling
    heads = spec.queries_per_kv + cached
    tile_heads = min(triton.next_power_of_2(heads), max(1, _MOST_VALUES // padded))
    gpu.launch(
        _rotate_and_cache,
        len(qkv) * spec.num_kv_heads * triton.cdiv(heads, tile_heads),
        qkv,
        norms and norms.scales,
        norms and norms.biases,
        cos_sin,
        work.positions,
        work.slots,
        queries,
        cache,
        KV_HEADS=spec.num_kv_heads,
        HEADS=spec.queries_per_kv,
        SIZE=spec.head_size,
        CACHED=cached,
        ENTRY=cache.stride(0),
        NORMED=len(norms.scales) if norms else 0,
        TILE_HEADS=tile_heads,
        PADDED_SIZE=padded,
        BETA=scaling.beta if scaling else 0.0,
        PERIOD=scaling.period if scaling else 0,
        PAIRS=len(spec.rotary.frequencies),
        INTERLEAVED=spec.rotary.interleaved,
        CENTRED=norms is not None and norms.spec.kind == "layer",
        EPSILON=norms.spec.epsilon if norms else 0.0,
        num_warps=4,
    )


@triton.jit
def capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(x / CAP)."""
    return CAP - 2 * CAP / (tl.exp(x * (2 / CAP)) + 1)


@triton.jit(do_not_specialize=["count"])
def _scale(
    values: tl.tensor,
    weight: tl.tensor,
    count: tl.tensor,
    FACTOR: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    take_turn(CHAINED)
    x = tl.load(values + at, at < count, 0.0) * FACTOR
    if weight is not None:
        x *= tl.load(weight)
    if SOFT_CAP > 0:
        x = capped(x, SOFT_CAP)
    tl.store(values + at, x, at < count)


@triton.jit(do_not_specialize=["count"])
def _gate(gates: tl.tensor, values: tl.tensor, count: tl.tensor, CHAINED: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    take_turn(CHAINED)
    divisor = 1 + tl.exp(-tl.load(gates + at, at < count, 0.0))
    tl.store(values + at, tl.load(values + at, at < count, 0.0).to(tl.float32) / divisor, at < count)


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    CACHED: tl.constexpr,
    ENTRY: tl.constexpr,
    NORMED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BETA: tl.constexpr,
    PERIOD: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CENTRED: tl.constexpr,
    EPSILON: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Some of one token's heads that go with one key-value head: its queries, its key, and its value if it has one."""
    PARTS: tl.constexpr = (HEADS + CACHED + TILE_HEADS - 1) // TILE_HEADS
    program, first_head = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS * TILE_HEADS
    token, kv_head = program // KV_HEADS, program % KV_HEADS
    head, channel = first_head + tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    if INTERLEAVED:
        pair, is_first, partner = channel // 2, channel % 2 == 0, channel ^ 1
    else:
        is_first = channel < PAIRS
        pair, partner = (
            tl.where(is_first, channel, channel - PAIRS),
            tl.where(is_first, channel + PAIRS, channel - PAIRS),
        )
    inside = (head < HEADS + CACHED) & (channel < SIZE)
    normed, rotated = (head < NORMED) & (channel < SIZE), (head <= HEADS) & (channel < 2 * PAIRS)
    qkv += program * (HEADS + CACHED) * SIZE + head * SIZE
    take_turn(CHAINED)

    slot, position = tl.load(slots + token), tl.load(positions + token)
    x, y = tl.load(qkv + channel, inside, 0.0), tl.load(qkv + partner, rotated, 0.0)
    if scale is not None:
        mean, factor = moments(x, inside, SIZE, CENTRED, EPSILON)
        x = tl.where(normed, (x - mean) * factor * tl.load(scale + head * SIZE + channel, normed), x)
        y = (y - mean) * factor * tl.load(scale + head * SIZE + partner, rotated)
        if bias is not None:
            x += tl.load(bias + head * SIZE + channel, normed, 0.0)
            y += tl.load(bias + head * SIZE + partner, rotated)
    if PAIRS:
        angle = cos_sin + position.to(tl.int64) * 2 * PAIRS + pair
        cos, sin = tl.load(angle, channel < 2 * PAIRS), tl.load(angle + PAIRS, channel < 2 * PAIRS)
        x = tl.where(rotated, x * cos + tl.where(is_first, -y, y) * sin, x)
    if PERIOD:
        x = tl.where(head < HEADS, x * (1 + BETA * tl.log((1 + position // PERIOD).to(tl.float32))), x)
    tl.store(queries + (program * HEADS + head) * SIZE + channel, x, inside & (head < HEADS))
    entry = cache + slot.to(tl.int64) * ENTRY + (kv_head * CACHED + head - HEADS) * SIZE + channel
    tl.store(entry, x, inside & (head >= HEADS) & (slot >= 0))
