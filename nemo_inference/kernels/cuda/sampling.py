"""Log-softmax and sampling. One program has one row, and reads it in tiles of a fixed size, in order."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.cuda.tiles import VOCABULARY_TILE
from nemo_inference.kernels.interface import NO_TOKEN

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))


def log_softmax(gpu: Gpu, logits: Tensor) -> Tensor:
    out = torch.empty_like(logits)
    _launch(gpu, _log_softmax, logits, out)
    return out


def sample(gpu: Gpu, logits: Tensor, draws: Tensor) -> Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    _launch(gpu, _sample, logits, draws, tokens)
    return tokens


def top(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Ties for the last place go to the lowest ids. CUDA's `topk` promises no order among equal values, and
    chooses its algorithm by the number of rows, so it is asked again about priorities that do not tie there."""
    size, last = logprobs.shape[1], logprobs.topk(count).values[:, -1:]
    priorities = torch.arange(size, 0, -1, dtype=torch.int32, device=logprobs.device) * (logprobs == last)
    ids = priorities.masked_fill_(logprobs > last, size + 1).topk(count).indices
    return logprobs.gather(1, ids), ids


def _launch(gpu: Gpu, kernel: Any, logits: Tensor, *arguments: Tensor) -> None:
    rows, size = logits.shape
    tile = min(VOCABULARY_TILE, triton.next_power_of_2(size))
    if rows:
        gpu.launch(kernel, rows, logits, *arguments, SIZE=size, TILE=tile, num_warps=max(1, tile // 256))


@triton.jit
def _tile(logits: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    id = start + tl.arange(0, TILE)
    return tl.load(logits + id, id < SIZE, -_INFINITY)


@triton.jit
def _extremes(logits: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The least finite logit, the greatest (with NaN counted as infinity), and the first id that has it."""
    least, most = tl.full((TILE,), _INFINITY, tl.float32), tl.full((TILE,), -_INFINITY, tl.float32)
    starts = tl.zeros((TILE,), tl.int32)
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        x = _tile(logits, start, SIZE, TILE)
        x = tl.where(x == x, x, _INFINITY)
        starts = tl.where(x > most, start, starts)
        least, most = tl.minimum(least, tl.where(x > -_INFINITY, x, _INFINITY)), tl.maximum(most, x)
    peak = tl.max(most)
    return tl.min(least), peak, tl.min(tl.where(most == peak, starts + tl.arange(0, TILE), SIZE))


@triton.jit
def _log_softmax(
    logits: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * SIZE
    take_turn(CHAINED)
    _least, peak, _best = _extremes(logits + row, SIZE, TILE)
    sums = tl.zeros((TILE,), tl.float32)
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        sums += tl.exp(_tile(logits + row, start, SIZE, TILE) - peak)
    log_total = tl.log(tl.sum(sums))
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        id = start + tl.arange(0, TILE)
        tl.store(out + row + id, _tile(logits + row, start, SIZE, TILE) - peak - log_total, id < SIZE)


@triton.jit
def _weights(x: tl.tensor, floor: tl.tensor, peak: tl.tensor, coldness: tl.tensor) -> tl.tensor:
    return tl.where(x >= floor, tl.exp((x - peak) * coldness), 0.0)


@triton.jit
def _above(
    logits: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    COUNTS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The count or the weight of the logits from `floor` up, the least of them, and the greatest of the rest."""
    sums = tl.zeros((TILE,), tl.float32)
    over, under = tl.full((TILE,), _INFINITY, tl.float32), tl.full((TILE,), -_INFINITY, tl.float32)
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        x = _tile(logits, start, SIZE, TILE)
        sums += tl.where(x >= floor, 1.0, 0.0) if COUNTS else _weights(x, floor, peak, coldness)
        over, under = tl.where(x >= floor, tl.minimum(over, x), over), tl.where(x >= floor, under, tl.maximum(under, x))
    return tl.sum(sums), tl.min(over), tl.max(under)


@triton.jit
def _log_odds(amount: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.log((amount + 0.5) / (total - amount + 5e-7 * total)).to(tl.float32)


@triton.jit
def _cut_off(
    logits: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    goal: tl.tensor,
    total: tl.tensor,
    COUNTS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The greatest logit from which up there is more than `goal` of the `total`, or else `low`, with no sort.

    The log-odds of the amount are nearly linear in the cut-off, so regula falsi (the Illinois kind) takes
    half the passes of bisection. The amount never rises with the cut-off, so the way there changes no result.
    """
    aim = _log_odds(goal.to(tl.float32), total)
    high, excess, shortfall = peak, _log_odds(total, total) - aim, aim - _log_odds(0 * total, total)
    passes, last_side = 0, 0
    while low < high:
        share = excess / tl.maximum(excess + shortfall, 1e-30)
        share = tl.where((share > 0) & (share < 1) & ((passes < 10) | (passes % 2 == 1)), share, 0.5)
        middle = low * (1 - share) + high * share
        middle = tl.where((low < middle) & (middle < high), middle, high)
        amount, over, under = _above(logits, middle, peak, coldness, COUNTS, SIZE, TILE)
        enough, miss = amount > goal, _log_odds(amount, total) - aim
        side = tl.where(enough, 1, -1)
        fade = tl.where(side == last_side, 0.5, 1.0)
        low, excess = tl.where(enough, over, low), tl.where(enough, miss, excess * fade)
        high, shortfall = tl.where(enough, high, under), tl.where(enough, shortfall * fade, -miss)
        passes, last_side = passes + 1, side
    return low


@triton.jit
def _draw(
    logits: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    min_p: tl.tensor,
    uniform: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The token at `uniform` of the way through the weights: first its tile, then its place in that."""
    TILES: tl.constexpr = triton.next_power_of_2((SIZE + TILE - 1) // TILE)
    tile, sums = tl.arange(0, TILES), tl.zeros((TILES,), tl.float64)
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        weights = _weights(_tile(logits, start, SIZE, TILE), floor, peak, coldness)
        sums = tl.where(tile == start // TILE, tl.sum(tl.where(weights >= min_p, weights, 0.0)).to(tl.float64), sums)
    goal = uniform * tl.sum(sums)
    chosen = _crossing(sums, goal)
    weights = _weights(_tile(logits, chosen * TILE, SIZE, TILE), floor, peak, coldness)
    weights = tl.where(weights >= min_p, weights, 0.0).to(tl.float64)
    return chosen * TILE + _crossing(weights, goal - tl.sum(tl.where(tile < chosen, sums, 0.0)))


@triton.jit
def _crossing(weights: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """The first index at which the running sum exceeds the goal. However that rounds, its weight is not 0."""
    index = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, index, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > goal), index, last))


@triton.jit
def _sample(
    logits: tl.tensor,
    draws: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * SIZE
    draws += 5 * row
    take_turn(CHAINED)
    temperature, top_k, top_p = tl.load(draws), tl.load(draws + 1), tl.load(draws + 2)
    floor, peak, token = _extremes(logits, SIZE, TILE)
    if tl.abs(peak) == _INFINITY:
        token = tl.full((), _NO_TOKEN, tl.int32)
    elif temperature > 0:
        coldness = (1 / tl.minimum(tl.maximum(temperature, 1e-30), 1e30)).to(tl.float32)
        if (top_k > 0) & (top_k < SIZE):
            floor = _cut_off(logits, floor, peak, coldness, top_k - 1, tl.full((), SIZE, tl.float32), True, SIZE, TILE)
        if top_p < 1:
            total, _over, _under = _above(logits, floor, peak, coldness, False, SIZE, TILE)
            floor = _cut_off(logits, floor, peak, coldness, top_p * total, total, False, SIZE, TILE)
        min_p, uniform = tl.load(draws + 3).to(tl.float32), tl.load(draws + 4)
        token = _draw(logits, floor, peak, coldness, min_p, uniform, SIZE, TILE)
    tl.store(tokens + row, token)
