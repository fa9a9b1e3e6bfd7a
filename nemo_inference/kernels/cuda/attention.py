"""Paged attention, with the same bits for a token in prefill as in decode.

Keys are taken in spans counted from position 0. `_span` gives each its own softmax, and `_merge` joins
them in order, whether one program walked through all the spans or each had a program of its own.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_inference.architecture import AttentionSpec
from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.cuda.pointwise import capped
from nemo_inference.kernels.cuda.tiles import SPAN_KEYS, TILE_KEYS
from nemo_inference.kernels.cuda.work import Work
from nemo_inference.step import BLOCK_TOKENS

LOG2_E = 1.4426950408889634
_SPAN_RESULT_BYTES, _LEAST_SPANS = 1 << 28, 4096  # room for the spans of a step's decoding rows
_LARGE_ROWS = tl.constexpr(128)  # a tile of so many queries masks only keys at the diagonal or a window's edge
_NOTHING = tl.constexpr(-1e30)  # the peak of no scores; finite, so that two of them differ by 0


@dataclass(frozen=True)
class _Heads:
    """What the kernels are compiled for. Latent attention's query heads are cut into groups, which pass for
    key-value heads that all read the same cache entry."""

    kv_heads: int
    heads: int  # query heads for each key-value head
    size: int  # of a value
    padded: int
    extra: int  # the channels that a latent key and its queries have before those `size`
    extra_padded: int
    entry: int  # from one token's values in the cache to the next's
    entry_step: int  # from one key-value head's to the next
    scale: float  # for powers of 2
    soft_cap: float  # likewise
    window: int
    keys: int
    span: int = SPAN_KEYS
    block: int = BLOCK_TOKENS


class _QueryTile(NamedTuple):
    rows: int
    warps: int


class AttentionKernel:
    def __init__(
        self, gpu: Gpu, spec: AttentionSpec, dtype: torch.dtype, sinks: Tensor | None = None, latent_size: int = 0
    ) -> None:
        size = latent_size or spec.head_size
        heads = math.gcd(spec.num_heads, 16) if latent_size else spec.queries_per_kv
        kv_heads, extra = spec.num_heads // heads, spec.head_size - size
        padded, extra_padded = (max(16, triton.next_power_of_2(channels)) for channels in (size, extra))
        head_bytes = padded * dtype.itemsize
        narrow = dtype == torch.float32 or padded > 128  # or a tile would not fit in the registers
        keys = TILE_KEYS // (4 if padded > 256 else 2 if narrow else 1)
        scale = LOG2_E / spec.head_size**0.5 if spec.scale is None else LOG2_E * spec.scale
        entry = 0, 0 if latent_size else 2 * size
        sizes = kv_heads, heads, size, padded, extra, extra_padded, *entry
        self._gpu = gpu
        self._heads = _Heads(*sizes, scale, LOG2_E * spec.soft_cap, spec.window, keys)
        self._sinks = sinks  # for powers of 2: times LOG2_E
        spans, tiles = _tile_shapes(gpu, heads, padded, narrow)
        stages = gpu.stages(3, 2 * keys * head_bytes, 2 * tiles.rows * head_bytes)
        self._span_options = {"ROWS": spans.rows, "num_warps": spans.warps, "num_stages": stages}
        # Left to itself, the assembler may spill a few registers to fit one more program on a processor.
        self._tile_options = {"ROWS": tiles.rows, "num_warps": tiles.warps, "num_stages": stages, "maxnreg": 255}
        self.tile_tokens = tiles.rows // heads
        self.most_spans = max(_LEAST_SPANS, _SPAN_RESULT_BYTES // (4 * spec.num_heads * size))

    def __call__(self, work: Work, queries: Tensor, cache: Tensor) -> Tensor:
        gpu, heads, sinks = self._gpu, replace(self._heads, entry=cache.stride(0)), self._sinks
        out = queries.new_empty(len(queries), heads.kv_heads * heads.heads * heads.size)
        shared = queries, cache, work.blocks, work.blocks.stride(0), work.counts
        if len(work.tiles):
            programs = min(len(work.tiles) * heads.kv_heads, 4 * gpu.processors)
            gpu.launch(_attend_tiles, programs, *shared, work.tiles, sinks, out, H=heads, **self._tile_options)
        pieces = len(work.spans) * heads.kv_heads
        mixes = queries.new_empty(pieces, heads.heads, heads.size, dtype=torch.float32)
        scales = mixes.new_empty(pieces, heads.heads, 2)
        programs = min(pieces, 8 * gpu.processors)
        gpu.launch(_attend_spans, programs, *shared, work.spans, mixes, scales, H=heads, **self._span_options)
        programs, rows = len(work.spreads) * heads.kv_heads, triton.next_power_of_2(heads.heads)
        gpu.launch(_join_spans, programs, work.spreads, mixes, scales, sinks, out, H=heads, ROWS=rows)
        return out


def _tile_shapes(gpu: Gpu, heads: int, padded: int, narrow: bool) -> tuple[_QueryTile, _QueryTile]:
    """For a decoding row's spans, and for prefill: the largest whose registers do not spill."""
    spans = _QueryTile(max(16, triton.next_power_of_2(heads)), 8 if padded > 128 else 4)
    tiles = _QueryTile(max(16 if padded > 256 else 32 if narrow else 64, spans.rows), 8 if padded > 64 else 4)
    if gpu.one_tile_shape:
        return tiles, tiles
    return spans, _QueryTile(max(_LARGE_ROWS.value, spans.rows), 8) if gpu.capability == 90 and not narrow else tiles


@triton.jit
def _span(
    q: tl.tensor,
    q_extra: tl.tensor,
    position: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    begin: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    H: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Queries at positions from `first` to `last`, against the span from key `begin`.
    Returns each query's peak score, the sum of its weights, and its weighted sum of values."""
    ROWS: tl.constexpr = q.shape[0]
    KEYS: tl.constexpr = H.keys
    CAP: tl.constexpr = H.soft_cap
    end = tl.minimum(begin + H.span, last + 1)
    if H.window:
        begin = tl.maximum(begin, tl.maximum(0, first + 1 - H.window) // H.keys * H.keys)
    channel = tl.arange(0, H.padded)[None, :]
    peak, mix = tl.full((ROWS,), _NOTHING, tl.float32), tl.zeros(q.shape, tl.float32)
    # `tl.sum` adds in an order that follows the tile's layout. A product with ones does not.
    total, ones = tl.zeros((ROWS, 16), tl.float32), tl.full((KEYS, 16), 1, q.dtype)
    for start in range(begin, end, H.keys):
        key = start + tl.arange(0, H.keys)
        slot = tl.load(blocks + key // H.block, key < end, 0).to(tl.int64) * H.block + key % H.block
        entry, written = cache + slot[:, None] * H.entry, (key < end)[:, None] & (channel < H.size)
        if H.window:  # an earlier block may be another sequence's by now
            written &= (key > first - H.window)[:, None]
        keys = tl.load(entry + H.extra + channel, written, 0.0)
        values = tl.load(entry + H.size + channel, written, 0.0) if H.entry_step else keys
        scores = tl.dot(q, keys.T, input_precision="ieee")
        if H.extra:
            extra = tl.arange(0, H.extra_padded)[None, :]
            extra_keys = tl.load(entry + extra, (key < end)[:, None] & (extra < H.extra), 0.0)
            scores = tl.dot(q_extra, extra_keys.T, scores, "ieee")
        scores *= H.scale
        if CAP > 0:
            scores = capped(scores, CAP)
        # With a smaller tile's tensor-core instructions, the branch would send the scores through shared memory.
        if ROWS < _LARGE_ROWS or (start + KEYS > first + 1) | ((H.window > 0) & (start <= last - H.window)):
            visible = key[None, :] <= position[:, None]
            if H.window:
                visible &= key[None, :] > position[:, None] - H.window
            scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]).to(q.dtype), tl.exp2(peak - higher)[:, None]
        total = tl.dot(weights, ones, total * fade, "ieee")
        mix = tl.dot(weights, values, mix * fade, "ieee")
        peak = higher
    return peak, tl.max(total, 1), mix


@triton.jit
def _before_spans(sinks: tl.tensor, kv_head: tl.tensor, ROWS: tl.constexpr, H: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A head's sink, or else what merges with any span to give that span, exactly."""
    PADDED: tl.constexpr = H.padded
    peak, total = tl.full((ROWS,), _NOTHING, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + kv_head * H.heads + tl.arange(0, ROWS) % H.heads), total + 1
    return peak, total, tl.zeros((ROWS, PADDED), tl.float32)


@triton.jit
def _merge(
    peak: tl.tensor, total: tl.tensor, mix: tl.tensor, new_peak: tl.tensor, new_total: tl.tensor, new_mix: tl.tensor
) -> tuple[tl.tensor, ...]:
    higher = tl.maximum(peak, new_peak)
    old, new = tl.exp2(peak - higher), tl.exp2(new_peak - higher)
    return higher, total * old + new_total * new, mix * old[:, None] + new_mix * new[:, None]


@triton.jit
def _read(pieces: tl.tensor, piece: tl.tensor) -> tuple[tl.tensor, ...]:
    pieces += 4 * piece
    return tl.load(pieces), tl.load(pieces + 1), tl.load(pieces + 2), tl.load(pieces + 3)


@triton.jit
def _places(
    token: tl.tensor, tokens: tl.tensor, kv_head: tl.tensor, ROWS: tl.constexpr, H: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """One key-value head's queries, of one token after another, in a tensor of [tokens, heads, head size]."""
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, H.padded)[None, :]
    head = ((token + row // H.heads).to(tl.int64) * H.kv_heads + kv_head) * H.heads + row % H.heads
    return head * H.size + channel, (row < tokens * H.heads) & (channel < H.size)


@triton.jit
def _queries(
    queries: tl.tensor, token: tl.tensor, tokens: tl.tensor, kv_head: tl.tensor, ROWS: tl.constexpr, H: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Those that `_places` counts: their last `size` channels, and their extra ones."""
    row, channel, extra = (
        tl.arange(0, ROWS)[:, None],
        tl.arange(0, H.padded)[None, :],
        tl.arange(0, H.extra_padded)[None, :],
    )
    head = ((token + row // H.heads).to(tl.int64) * H.kv_heads + kv_head) * H.heads + row % H.heads
    queries += head * (H.extra + H.size)
    q = tl.load(queries + H.extra + channel, (row < tokens * H.heads) & (channel < H.size), 0.0)
    return q, tl.load(queries + extra, (row < tokens * H.heads) & (extra < H.extra), 0.0) if H.extra else q


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["blocks"])
def _attend_tiles(
    queries: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
    tiles: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    count = tl.load(counts + 1)
    for job in range(tl.program_id(0), count * H.kv_heads, tl.num_programs(0)):
        kv_head = job % H.kv_heads
        row, token, first, tokens = _read(tiles, count - 1 - job // H.kv_heads)  # later tokens take longer
        q, q_extra = _queries(queries, token, tokens, kv_head, ROWS, H)
        position, entries = first + tl.arange(0, ROWS) // H.heads, cache + kv_head * H.entry_step
        peak, total, mix = _before_spans(sinks, kv_head, ROWS, H)
        earliest = tl.maximum(0, first + 1 - H.window) // H.span * H.span if H.window else 0
        for begin in range(earliest, first + tokens, H.span):
            new_peak, new_total, new_mix = _span(
                q, q_extra, position, entries, blocks + row * width, begin, first, first + tokens - 1, H
            )
            peak, total, mix = _merge(peak, total, mix, new_peak, new_total, new_mix)
        at, real = _places(token, tokens, kv_head, ROWS, H)
        tl.store(out + at, mix / total[:, None], real)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["blocks"])
def _attend_spans(
    queries: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
    spans: tl.tensor,
    mixes: tl.tensor,
    scales: tl.tensor,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    head = tl.arange(0, ROWS)
    take_turn(CHAINED)
    for job in range(tl.program_id(0), tl.load(counts) * H.kv_heads, tl.num_programs(0)):
        piece, kv_head = job // H.kv_heads, job % H.kv_heads
        row, token, position, begin = _read(spans, piece)
        q, q_extra = _queries(queries, token, 1, kv_head, ROWS, H)
        positions, entries = tl.full((ROWS,), 0, tl.int32) + position, cache + kv_head * H.entry_step
        peak, total, mix = _span(q, q_extra, positions, entries, blocks + row * width, begin, position, position, H)
        at, real = _places(piece, 1, kv_head, ROWS, H)
        tl.store(mixes + at, mix, real)
        tl.store(scales + 2 * (job * H.heads + head), peak, head < H.heads)
        tl.store(scales + 2 * (job * H.heads + head) + 1, total, head < H.heads)


@triton.jit
def _join_spans(
    spreads: tl.tensor,
    mixes: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    kv_head, head = tl.program_id(0) % H.kv_heads, tl.arange(0, ROWS)
    take_turn(CHAINED)
    token, first, pieces, _ = _read(spreads, tl.program_id(0) // H.kv_heads)
    peak, total, mix = _before_spans(sinks, kv_head, ROWS, H)
    for base in range(0, pieces, 4):
        for n in tl.static_range(4):  # so that their loads overlap
            piece, exists = first + base + n, base + n < pieces
            at, real = _places(piece, 1, kv_head, ROWS, H)
            scale, has = scales + 2 * ((piece * H.kv_heads + kv_head) * H.heads + head), exists & (head < H.heads)
            new_peak, new_total = tl.load(scale, has, _NOTHING), tl.load(scale + 1, has, 0.0)
            peak, total, mix = _merge(peak, total, mix, new_peak, new_total, tl.load(mixes + at, real & exists, 0.0))
    at, real = _places(token, 1, kv_head, ROWS, H)
    tl.store(out + at, mix / total[:, None], real & (pieces > 0))
