"""Work on one token at a time: norms, and rotary embedding with the cache write."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nemo_inference.architecture import AttentionSpec, NormSpec
from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.cuda.work import Work
from nemo_inference.kernels.weights import Weight


class StackedNorms(NamedTuple):
    """For the queries of one key-value head and then its key: [queries + 1, head size]."""

    spec: NormSpec
    scales: Tensor
    biases: Tensor | None


def normalize(gpu: Gpu, spec: NormSpec, norm: Weight, hidden: Tensor, out: Tensor) -> None:
    padded = triton.next_power_of_2(width := len(norm.data))
    if len(hidden):
        gpu.launch(
            _normalize,
            len(hidden),
            hidden,
            norm.data,
            norm.bias,
            out,
            WIDTH=width,
            PADDED=padded,
            CENTRED=spec.kind == "layer",
            EPSILON=spec.epsilon,
            num_warps=min(max(1, padded // 512), 16),
        )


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
    gpu.launch(
        _rotate_and_cache,
        len(qkv) * spec.num_kv_heads,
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
        PADDED_HEADS=triton.next_power_of_2(spec.queries_per_kv + 2),
        PADDED_SIZE=triton.next_power_of_2(spec.head_size),
        PAIRS=len(spec.rotary.frequencies),
        INTERLEAVED=spec.rotary.interleaved,
        CENTRED=norms is not None and norms.spec.kind == "layer",
        EPSILON=norms.spec.epsilon if norms else 0.0,
        num_warps=4,
    )


@triton.jit
def _moments(
    x: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, CENTRED: tl.constexpr, EPSILON: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What to take from the last axis, and what to multiply it by."""
    mean = tl.sum(x, -1, keep_dims=True) / WIDTH if CENTRED else 0.0
    x = tl.where(inside, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + EPSILON)


@triton.jit
def _normalize(
    hidden: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CENTRED: tl.constexpr,
    EPSILON: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    channel = tl.arange(0, PADDED)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + channel, channel < WIDTH
    scales = tl.load(scale + channel, inside)  # no kernel writes these
    take_turn(CHAINED)
    x = tl.load(hidden + at, inside, 0.0)
    mean, factor = _moments(x, inside, WIDTH, CENTRED, EPSILON)
    x = (x - mean) * factor * scales
    if bias is not None:
        x += tl.load(bias + channel, inside)
    tl.store(out + at, x, inside)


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
    PADDED_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CENTRED: tl.constexpr,
    EPSILON: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One key-value head of one token: its queries, its key, and its value, which passes unchanged."""
    program = tl.program_id(0).to(tl.int64)
    token, kv_head = program // KV_HEADS, program % KV_HEADS
    head, channel = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    if INTERLEAVED:
        pair, is_first, partner = channel // 2, channel % 2 == 0, channel ^ 1
    else:
        is_first = channel < PAIRS
        pair, partner = (
            tl.where(is_first, channel, channel - PAIRS),
            tl.where(is_first, channel + PAIRS, channel - PAIRS),
        )
    inside = (head < HEADS + 2) & (channel < SIZE)
    normed, rotated = (head <= HEADS) & (channel < SIZE), (head <= HEADS) & (channel < 2 * PAIRS)
    qkv += program * (HEADS + 2) * SIZE + head * SIZE
    take_turn(CHAINED)

    slot, position = tl.load(slots + token), tl.load(positions + token)
    plain, y = tl.load(qkv + channel, inside, 0.0), tl.load(qkv + partner, rotated, 0.0)
    x = plain
    if scale is not None:
        mean, factor = _moments(x, inside, SIZE, CENTRED, EPSILON)
        x = (x - mean) * factor * tl.load(scale + head * SIZE + channel, normed)
        y = (y - mean) * factor * tl.load(scale + head * SIZE + partner, rotated)
        if bias is not None:
            x += tl.load(bias + head * SIZE + channel, normed)
            y += tl.load(bias + head * SIZE + partner, rotated)
    if PAIRS:
        angle = cos_sin + position.to(tl.int64) * 2 * PAIRS + pair
        cos, sin = tl.load(angle, channel < 2 * PAIRS), tl.load(angle + PAIRS, channel < 2 * PAIRS)
        x = tl.where(rotated, x * cos + tl.where(is_first, -y, y) * sin, x)
    x = tl.where(normed, x, plain)
    tl.store(queries + (program * HEADS + head) * SIZE + channel, x, inside & (head < HEADS))
    entry = cache + ((slot.to(tl.int64) * KV_HEADS + kv_head) * 2 + head - HEADS) * SIZE + channel
    tl.store(entry, x, inside & (head >= HEADS) & (slot >= 0))
