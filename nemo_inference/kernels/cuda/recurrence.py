"""The recurrence op. It takes a row's tokens one by one, in prefill as in decode, so chunking changes no bit."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.interface import Batch
from nemo_inference.kernels.ops import Recurrence
from nemo_inference.kernels.recurrent_weights import RecurrentWeights

_CHANNELS, _COLUMNS = 128, 32  # in a program of the convolution, and of a head's state


@dataclass(frozen=True)
class _Sizes:
    """What the kernels are compiled for. A name that ends in "at" is a first column."""

    is_delta: bool
    heads: int
    sharing: int  # heads in a group
    key_size: int
    head_size: int
    taps: int
    channels: int
    width: int  # of the input
    state: int
    conv_at: int
    gate_at: int
    dt_at: int
    beta_at: int
    query_at: int  # these three are among the convolution's channels
    key_at: int
    value_at: int


class RecurrenceKernel:
    def __init__(self, gpu: Gpu, op: Recurrence, weights: RecurrentWeights) -> None:
        spec, is_delta = op.spec, op.spec.kind == "gated_delta"
        conv_at = min(map(spec.start_of, spec.convolved))
        heads = spec.num_heads, spec.num_heads // spec.num_groups, spec.key_size, spec.head_size
        sizes = spec.conv_size, sum(spec.convolved.values()), sum(spec.columns.values()), spec.state_values
        starts = conv_at, spec.start_of("gate"), spec.start_of("dt"), spec.start_of("beta" if is_delta else "dt")
        query_at, key_at, value_at = (spec.start_of(name) - conv_at for name in ("query", "key", "value"))
        self._gpu, self._weights, self._epsilon = gpu, weights, op.epsilon
        self._sizes = _Sizes(is_delta, *heads, *sizes, *starts, query_at, key_at, value_at)

    def __call__(self, x: Tensor, batch: Batch, states: Tensor, dtype: torch.dtype) -> Tensor:
        gpu, weights, sizes, rows = self._gpu, self._weights, self._sizes, len(batch.blocks)
        shared = x, batch.starts, batch.positions, batch.states, states
        convolved, results = x.new_empty(len(x), sizes.channels), x.new_zeros(len(x), sizes.heads * sizes.head_size)
        programs = rows * triton.cdiv(sizes.channels, _CHANNELS)
        gpu.launch(_convolve, programs, *shared, weights.taps, weights.conv_bias, convolved, S=sizes, TILE=_CHANNELS)
        programs, vectors = (
            rows * sizes.heads * triton.cdiv(sizes.head_size, _COLUMNS),
            (weights.dt_bias, weights.a_log, weights.skip),
        )
        gpu.launch(
            _scan,
            programs,
            *shared,
            convolved,
            *vectors,
            results,
            S=sizes,
            TILE=_COLUMNS,
            num_warps=8 if sizes.key_size > 128 else 4,
        )
        out, span = torch.empty_like(results, dtype=dtype), sizes.head_size * (1 if sizes.is_delta else sizes.sharing)
        gpu.launch(
            _gated_norm, out.numel() // span, x, results, weights.norm, out, S=sizes, SPAN=span, EPSILON=self._epsilon
        )
        return out


@triton.jit
def _row(starts: tl.tensor, positions: tl.tensor, slots: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its first token, its tokens, its three slots, and how many of its tokens the snapshot follows, or -1."""
    first = tl.load(starts + row)
    count = tl.load(starts + row + 1) - first
    source, target, snapshot = tl.load(slots + 4 * row), tl.load(slots + 4 * row + 1), tl.load(slots + 4 * row + 2)
    cut = tl.where(snapshot >= 0, tl.load(slots + 4 * row + 3) - tl.load(positions + first, count > 0, 0), -1)
    return first.to(tl.int64), count, source.to(tl.int64), target.to(tl.int64), snapshot.to(tl.int64), cut


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def _inputs(
    x: tl.tensor,
    history: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    inside: tl.tensor,
    has_history: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The convolution's inputs at these tokens of a row. Those before its first are in its state."""
    new = tl.load(x + token.to(tl.int64) * S.width, inside & (token >= 0) & (token < count), 0.0)
    old = tl.load(
        history + (token + (S.taps - 1)) * S.channels, inside & (token < 0) & (token > -S.taps) & has_history, 0.0
    )
    return tl.where(token >= 0, new, old)


@triton.jit(do_not_specialize_on_alignment=["starts", "positions", "slots"])
def _convolve(
    x: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    states: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Some channels of one row."""
    PARTS: tl.constexpr = (S.channels + TILE - 1) // TILE
    TAPS: tl.constexpr = S.taps
    KEPT: tl.constexpr = triton.next_power_of_2(TAPS - 1)
    channel = tl.program_id(0) % PARTS * TILE + tl.arange(0, TILE)[None, :]
    inside = channel < S.channels
    take_turn(CHAINED)
    first, count, source, target, snapshot, cut = _row(starts, positions, slots, tl.program_id(0) // PARTS)
    if count > 0:
        mine, history = x + first * S.width + S.conv_at + channel, states + source * S.state + channel
        for start in range(0, count, 16):
            token = start + tl.arange(0, 16)[:, None]
            sums = tl.zeros((16, TILE), tl.float32)
            for tap in tl.static_range(TAPS):
                weight = tl.load(taps + tap * S.channels + channel, inside, 0.0)
                sums += weight * _inputs(mine, history, token + (tap + 1 - TAPS), count, inside, source >= 0, S)
            if bias is not None:
                sums += tl.load(bias + channel, inside, 0.0)
            tl.store(out + (first + token) * S.channels + channel, _silu(sums), inside & (token < count))
        age = tl.arange(0, KEPT)[:, None]
        at_cut = _inputs(mine, history, cut + 1 - TAPS + age, count, inside, source >= 0, S)
        at_end = _inputs(mine, history, count + 1 - TAPS + age, count, inside, source >= 0, S)
        tl.debug_barrier()  # the target may be the source, which other threads read
        kept, place = inside & (age < TAPS - 1), states + age * S.channels + channel
        tl.store(place + snapshot * S.state, at_cut, kept & (snapshot >= 0))
        tl.store(place + target * S.state, at_end, kept)


@triton.jit(do_not_specialize_on_alignment=["starts", "positions", "slots"])
def _scan(
    x: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    states: tl.tensor,
    convolved: tl.tensor,
    dt_bias: tl.tensor,
    a_log: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Some columns of one head's state for one row, which stay in registers while its tokens pass."""
    PARTS: tl.constexpr = (S.head_size + TILE - 1) // TILE
    KEY_SIZE: tl.constexpr = S.key_size
    PADDED: tl.constexpr = triton.next_power_of_2(KEY_SIZE)
    head, column = tl.program_id(0) // PARTS % S.heads, tl.program_id(0) % PARTS * TILE + tl.arange(0, TILE)[None, :]
    channel = tl.arange(0, PADDED)[:, None]
    is_column, is_channel = column < S.head_size, channel < KEY_SIZE
    take_turn(CHAINED)
    first, count, source, target, snapshot, cut = _row(starts, positions, slots, tl.program_id(0) // (PARTS * S.heads))
    if count > 0:
        place = states + (S.taps - 1) * S.channels + (head * KEY_SIZE + channel) * S.head_size + column
        memory = tl.load(place + source * S.state, is_column & is_channel & (source >= 0), 0.0)
        bias, rate, shared = (
            tl.load(dt_bias + head),
            -tl.exp(tl.load(a_log + head)),
            head // S.sharing * KEY_SIZE + channel,
        )
        for n in range(count):
            scalars, vectors = x + (first + n) * S.width + head, convolved + (first + n) * S.channels
            key, query = (
                tl.load(vectors + S.key_at + shared, is_channel, 0.0),
                tl.load(vectors + S.query_at + shared, is_channel, 0.0),
            )
            value = tl.load(vectors + S.value_at + head * S.head_size + column, is_column, 0.0)
            dt = tl.load(scalars + S.dt_at) + bias
            small = tl.exp(-tl.abs(dt))  # 1 + small would lose a small one's digits
            dt = tl.maximum(dt, 0.0) + tl.where(
                small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
            )
            memory *= tl.exp(rate * dt)
            if S.is_delta:
                key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
                query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
                update = (value - tl.sum(key * memory, 0, keep_dims=True)) / (1 + tl.exp(-tl.load(scalars + S.beta_at)))
            else:
                update = dt * value
            memory += key * update
            result = tl.sum(query * memory, 0, keep_dims=True)
            if skip is not None:
                result += tl.load(skip + head) * value
            tl.store(out + ((first + n) * S.heads + head) * S.head_size + column, result, is_column)
            if n + 1 == cut:
                tl.store(place + snapshot * S.state, memory, is_column & is_channel)
        tl.store(place + target * S.state, memory, is_column & is_channel)


@triton.jit
def _gated_norm(
    x: tl.tensor,
    results: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    SPAN: tl.constexpr,
    EPSILON: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The `SPAN` channels of one token that one norm is over."""
    NORMS: tl.constexpr = S.heads * S.head_size // SPAN
    PADDED: tl.constexpr = triton.next_power_of_2(SPAN)
    program, channel = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside, column = channel < SPAN, program % NORMS * SPAN + channel
    take_turn(CHAINED)
    gate = _silu(tl.load(x + program // NORMS * S.width + S.gate_at + column, inside, 0.0))
    values = tl.load(results + program * SPAN + channel, inside, 0.0)
    if S.is_delta:
        factors = tl.load(weight + channel, inside, 0.0) * gate
    else:
        values, factors = values * gate, tl.load(weight + column, inside, 0.0)
    tl.store(
        out + program * SPAN + channel, values * tl.rsqrt(tl.sum(values * values) / SPAN + EPSILON) * factors, inside
    )
