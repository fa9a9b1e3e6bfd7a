"""Work on one token at a time: norms, and rotary embedding with the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.interface import Weights


def normalize(gpu: Gpu, shape: Architecture, norm: Weights, hidden: Tensor, out: Tensor) -> None:
    padded = triton.next_power_of_2(shape.width)
    if len(hidden):
        gpu.launch(
            _normalize,
            len(hidden),
            hidden,
            *norm,
            out,
            WIDTH=shape.width,
            PADDED=padded,
            CENTRED=shape.norm == "layer",
            EPSILON=shape.norm_epsilon,
            num_warps=min(max(1, padded // 512), 16),
        )


def rotate_and_cache(
    gpu: Gpu,
    shape: Architecture,
    norms: tuple[Tensor | None, Tensor | None],
    turns: Tensor,
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    queries: Tensor,
    cache: Tensor,
) -> None:
    """`norms` are the scales and biases of a group's queries and key, each [heads + 1, head size].
    `turns` is [positions, 2, pairs]: cosines and sines. A token whose slot is negative is padding."""
    heads = shape.heads // shape.groups
    gpu.launch(
        _rotate_and_cache,
        len(qkv) * shape.groups,
        qkv,
        *norms,
        turns,
        positions,
        slots,
        queries,
        cache,
        GROUPS=shape.groups,
        HEADS=heads,
        SIZE=shape.head_size,
        PADDED_HEADS=triton.next_power_of_2(heads + 2),
        PADDED_SIZE=triton.next_power_of_2(shape.head_size),
        PAIRS=len(shape.rotary_frequencies),
        INTERLEAVED=shape.rotary_interleaved,
        CENTRED=shape.norm == "layer",
        EPSILON=shape.norm_epsilon,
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
    turns: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    GROUPS: tl.constexpr,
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
    """One group of one token: its queries, its key, and its value, which passes unchanged."""
    program = tl.program_id(0).to(tl.int64)
    token, group = program // GROUPS, program % GROUPS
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
    normed, turned = (head <= HEADS) & (channel < SIZE), (head <= HEADS) & (channel < 2 * PAIRS)
    qkv += program * (HEADS + 2) * SIZE + head * SIZE
    take_turn(CHAINED)

    slot, position = tl.load(slots + token), tl.load(positions + token)
    plain, y = tl.load(qkv + channel, inside, 0.0), tl.load(qkv + partner, turned, 0.0)
    x = plain
    if scale is not None:
        mean, factor = _moments(x, inside, SIZE, CENTRED, EPSILON)
        x = (x - mean) * factor * tl.load(scale + head * SIZE + channel, normed)
        y = (y - mean) * factor * tl.load(scale + head * SIZE + partner, turned)
        if bias is not None:
            x += tl.load(bias + head * SIZE + channel, normed)
            y += tl.load(bias + head * SIZE + partner, turned)
    if PAIRS:
        turn = turns + position.to(tl.int64) * 2 * PAIRS + pair
        cos, sin = tl.load(turn, channel < 2 * PAIRS), tl.load(turn + PAIRS, channel < 2 * PAIRS)
        x = tl.where(turned, x * cos + tl.where(is_first, -y, y) * sin, x)
    x = tl.where(normed, x, plain)
    tl.store(queries + (program * HEADS + head) * SIZE + channel, x, inside & (head < HEADS))
    entry = cache + ((slot.to(tl.int64) * GROUPS + group) * 2 + head - HEADS) * SIZE + channel
    tl.store(entry, x, inside & (head >= HEADS) & (slot >= 0))
