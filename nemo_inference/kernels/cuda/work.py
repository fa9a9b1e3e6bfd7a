"""Cuts a step's attention into pieces of work, on the GPU, so that a graph can replay it for any rows.

A row of one token is *spread*: each span of its keys is a piece. Any other row is cut into *tiles* of
tokens, each of which walks through its spans. Both ways give the same bits, so a row that finds the
list of spans full is tiled instead.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.cuda.tiles import SPAN_KEYS
from nemo_inference.kernels.interface import Batch
from nemo_inference.step import BLOCK_TOKENS


class Work(NamedTuple):
    positions: Tensor
    blocks: Tensor
    slots: Tensor  # [tokens]: where each goes in the cache, or -1 for padding
    counts: Tensor  # of spans and of tiles
    spans: Tensor  # [pieces, 4]: row, token, position, first key
    tiles: Tensor  # [pieces, 4]: row, first token, first position, tokens
    spreads: Tensor  # [rows, 4]: token, first piece, pieces


def cut(gpu: Gpu, batch: Batch, window: int, tile_tokens: int, most_spans: int) -> Work:
    """Rows that end `batch` may be empty, and tokens that end it may belong to no row."""
    tokens, (rows, width) = len(batch.tokens), batch.blocks.shape
    spans = rows * triton.cdiv(width * BLOCK_TOKENS, SPAN_KEYS)
    tiles = 0 if tokens == 1 and spans <= most_spans else tokens // tile_tokens + rows
    sizes = (tokens,), (2,), (min(spans, most_spans), 4), (tiles, 4), (rows, 4)
    lists = (torch.empty(size, dtype=torch.int32, device=batch.tokens.device) for size in sizes)
    work = Work(batch.positions, batch.blocks, *lists)
    gpu.launch(
        _cut,
        rows + 1,
        batch.starts,
        *work,
        tokens,
        rows,
        batch.blocks.stride(0),
        len(work.spans),
        WINDOW=window,
        TILE=tile_tokens,
        SPAN=SPAN_KEYS,
        BLOCK=BLOCK_TOKENS,
    )
    return work


@triton.jit
def _pieces(
    starts: tl.tensor, positions: tl.tensor, row: tl.tensor, real: tl.tensor, WINDOW: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A row's first token, its tokens, its first position, and if it has one token, its first span and its spans."""
    token = tl.load(starts + row, real, 0)
    count = tl.load(starts + row + 1, real, 0) - token
    position = tl.load(positions + token, count > 0, 0)
    first = tl.maximum(0, position + 1 - WINDOW) // SPAN if WINDOW else 0
    return token, count, position, first, tl.where(count == 1, position // SPAN + 1 - first, 0)


@triton.jit
def _write(at: tl.tensor, real: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> None:
    tl.store(at, a, real)
    tl.store(at + 1, b, real)
    tl.store(at + 2, c, real)
    tl.store(at + 3, d, real)


@triton.jit(
    do_not_specialize=["tokens", "rows", "width", "room"],
    do_not_specialize_on_alignment=["starts", "positions", "blocks"],
)
def _cut(
    starts: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    spans: tl.tensor,
    tiles: tl.tensor,
    spreads: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    room: tl.tensor,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each row, and a last one for the totals and the padding."""
    row, lane = tl.program_id(0), tl.arange(0, 256)
    take_turn(CHAINED)
    asked, spans_before, tiles_before = 0, 0, 0
    for base in range(0, row, 256):
        _token, lengths, _position, _first, wishes = _pieces(
            starts, positions, base + lane, base + lane < row, WINDOW, SPAN
        )
        granted = tl.where(asked + tl.cumsum(wishes, 0) <= room, wishes, 0)
        asked += tl.sum(wishes)
        spans_before += tl.sum(granted)
        tiles_before += tl.sum(tl.where(granted > 0, 0, tl.cdiv(lengths, TILE)))

    if row == rows:
        tl.store(counts, spans_before)
        tl.store(counts + 1, tiles_before)
        for base in range(tl.load(starts + rows), tokens, 256):
            tl.store(slots + base + lane, -1, base + lane < tokens)
    else:
        token, count, position, first, wish = _pieces(starts, positions, row, row < rows, WINDOW, SPAN)
        spread = tl.where(asked + wish <= room, wish, 0)
        _write(spreads + 4 * row, row < rows, token, spans_before, spread, 0)
        for base in range(0, spread, 256):
            n = base + lane
            _write(spans + 4 * (spans_before + n), n < spread, row, token, position, (first + n) * SPAN)
        for base in range(0, count, 256):
            n = base + lane
            block = tl.load(blocks + row.to(tl.int64) * width + (position + n) // BLOCK, n < count)
            tl.store(slots + token + n, block * BLOCK + (position + n) % BLOCK, n < count)
            leads = (n < count) & (n % TILE == 0) & (spread == 0)
            _write(
                tiles + 4 * (tiles_before + n // TILE), leads, row, token + n, position + n, tl.minimum(TILE, count - n)
            )
