"""A mixture of experts: routing, products grouped by expert, and their weighted sum.

Tokens are grouped on the GPU and no launch depends on the routes, so a graph can replay a step for any tokens.
The products have one shape of tile, and `matmul.py`'s order of sums.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_inference.kernels.cuda import quantized
from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.cuda.matmul import Matrix, finish
from nemo_inference.kernels.cuda.quantized import widen
from nemo_inference.kernels.ops import Route

_LOWEST = tl.constexpr(-3e38)  # the merit of an expert whose logit is NaN; one that may not be chosen has -infinity
_BARRED = tl.constexpr(float("-inf"))
_ROWS, _OUTPUTS = 64, 64  # of a tile


class Groups(NamedTuple):
    counts: Tensor  # [experts]
    slots: Tensor  # [experts, tokens]: each expert's slots, numbered token * top_k + rank


def route(gpu: Gpu, op: Route, logits: Tensor, bias: Tensor | None, scales: Tensor | None) -> Tensor:
    spec, (rows, experts) = op.spec, logits.shape
    routes = logits.new_empty(rows, 2 * spec.top_k)
    if rows:
        gpu.launch(
            _route,
            rows,
            logits,
            bias,
            scales,
            routes,
            op.local.start,
            len(op.local),
            GROUPS=spec.groups,
            SIZE=experts // spec.groups,
            TOP_GROUPS=spec.top_groups,
            TOP_K=spec.top_k,
            SIGMOID=spec.scoring == "sigmoid",
            NORMALIZE=spec.normalize,
            SCALE=spec.scale,
            num_warps=1,
        )
    return routes


def group(gpu: Gpu, routes: Tensor, experts: int) -> Groups:
    groups = Groups(*(routes.new_empty(size, dtype=torch.int32) for size in ((experts,), (experts, len(routes)))))
    if len(routes):
        gpu.launch(_group, experts, routes, *groups, len(routes), TOP_K=routes.shape[1] // 2)
    return groups


def multiply_grouped(gpu: Gpu, matrix: Matrix, groups: Groups | None, x: Tensor, out: Tensor, slots: int) -> None:
    """`matrix.weight` is [experts, outputs, inputs]. With no groups, slot n of every token takes expert n."""
    tokens, (experts, outputs, inputs) = len(x), matrix.shape
    step = 32 if x.dtype == torch.float32 else 64 if matrix.packed else 128
    if tokens:
        gpu.launch(
            _multiply_grouped,
            min(experts, tokens * slots) * triton.cdiv(outputs, _OUTPUTS),
            x,
            matrix.weight,
            matrix.bias,
            out,
            *groups or (None, None),
            tokens,
            outputs,
            inputs,
            matrix.packed.order if matrix.packed else None,
            **quantized.arguments(matrix.packed),
            EXPERTS=experts,
            SLOTS=slots,
            SLOTS_PER_INPUT=slots if x.shape[1] == inputs else 1,
            ROWS=_ROWS,
            OUTPUTS=_OUTPUTS,
            INPUTS=step,
            ACTIVATION=matrix.activation,
            GATED=matrix.gated,
            num_warps=4,
            num_stages=gpu.stages(4, (_ROWS + _OUTPUTS) * step * x.itemsize),
        )


def combine(gpu: Gpu, slots: Tensor, routes: Tensor) -> Tensor:
    top_k = routes.shape[1] // 2
    out = slots.new_empty(len(slots), width := slots.shape[1] // top_k)
    tile = min(1024, triton.next_power_of_2(width))
    if len(out):
        gpu.launch(
            _combine, len(out) * triton.cdiv(width, tile), slots, routes, out, WIDTH=width, TILE=tile, TOP_K=top_k
        )
    return out


@triton.jit
def _first_best(merits: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(merits == tl.max(merits), numbers, 1 << 30))


@triton.jit(do_not_specialize=["first_local", "num_local"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    routes: tl.tensor,
    first_local: tl.tensor,
    num_local: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One token, whose experts lie in a tile of [groups, experts of a group]."""
    PADDED_GROUPS: tl.constexpr = triton.next_power_of_2(GROUPS)
    PADDED_SIZE: tl.constexpr = triton.next_power_of_2(SIZE)
    PADDED_K: tl.constexpr = triton.next_power_of_2(TOP_K)
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    real = (group < GROUPS) & (member < SIZE)
    expert = tl.where(real, group * SIZE + member, -1)
    take_turn(CHAINED)
    merits = tl.load(logits + token * (GROUPS * SIZE) + expert, real, _BARRED)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-merits))
        merits = scores
        if bias is not None:
            merits += tl.load(bias + expert, real, 0.0)
    else:
        scores = tl.exp(merits - tl.max(merits))
    merits = tl.where(real, tl.where(merits > _LOWEST, merits, _LOWEST), _BARRED)
    if GROUPS > 1:
        best = tl.max(merits, 1, keep_dims=True)
        place = tl.min(tl.where(merits == best, member, SIZE), 1, keep_dims=True)
        sums = best + tl.max(tl.where(member == place, _BARRED, merits), 1, keep_dims=True)
        sums = tl.where(group < GROUPS, tl.maximum(sums, _LOWEST), _BARRED)
        for _ in range(TOP_GROUPS):
            sums = tl.where(group == _first_best(sums, group), _BARRED, sums)
        merits = tl.where(sums == _BARRED, merits, _BARRED)

    slot = tl.arange(0, PADDED_K)
    numbers, weights = tl.zeros((PADDED_K,), tl.int32), tl.zeros((PADDED_K,), tl.float32)
    for rank in range(TOP_K):
        chosen = _first_best(merits, expert)
        numbers = tl.where(slot == rank, chosen, numbers)
        weights = tl.where(slot == rank, tl.sum(tl.where(expert == chosen, scores, 0.0)), weights)
        merits = tl.where(expert == chosen, _BARRED, merits)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    elif not SIGMOID:
        weights /= tl.sum(scores)
    weights *= SCALE
    if scales is not None:
        weights *= tl.load(scales + numbers)
    numbers -= first_local
    routes += token * (2 * TOP_K) + slot
    tl.store(routes, tl.where((numbers >= 0) & (numbers < num_local), numbers, -1).to(tl.float32), slot < TOP_K)
    tl.store(routes + TOP_K, weights, slot < TOP_K)


@triton.jit(do_not_specialize=["tokens"])
def _group(
    routes: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program lists one expert's slots. A token has each expert at most once."""
    expert, count = tl.program_id(0), 0
    take_turn(CHAINED)
    for start in range(0, tokens * TOP_K, 1024):
        slot = start + tl.arange(0, 1024)
        chosen = tl.load(routes + slot // TOP_K * (2 * TOP_K) + slot % TOP_K, slot < tokens * TOP_K, -1.0)
        mine = (chosen.to(tl.int32) == expert).to(tl.int32)
        tl.store(slots + expert * tokens + count + tl.cumsum(mine, 0) - 1, slot, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def _multiply_grouped(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    order: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program has some outputs of the nth expert that has any slots, for all of those slots."""
    PADDED: tl.constexpr = triton.next_power_of_2(EXPERTS)
    nth = tl.program_id(0) // tl.cdiv(outputs, OUTPUTS)
    first_output = tl.program_id(0) % tl.cdiv(outputs, OUTPUTS) * OUTPUTS
    take_turn(CHAINED)
    if counts is None:
        expert, count = nth, tokens
    else:
        number = tl.arange(0, PADDED)
        all_counts = tl.load(counts + number, number < EXPERTS, 0)
        is_mine = (all_counts > 0) & (tl.cumsum((all_counts > 0).to(tl.int32), 0) == nth + 1)
        expert, count = tl.sum(tl.where(is_mine, number, 0)), tl.sum(tl.where(is_mine, all_counts, 0))

    channel, output = tl.arange(0, INPUTS)[None, :], tl.minimum(first_output + tl.arange(0, OUTPUTS), outputs - 1)
    output = expert.to(tl.int64) * outputs + output
    if KIND == "":
        weight += output[:, None] * inputs + channel
    if bias is not None:
        bias += expert * outputs
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)
        slot = row * SLOTS + expert if counts is None else tl.load(slots + expert * tokens + row, row < count, 0)
        rows = x + (slot // SLOTS_PER_INPUT).to(tl.int64)[:, None] * inputs
        sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for start in range(0, inputs, INPUTS):
            column, inside = start + channel, channel < inputs - start
            if order is not None:
                column = tl.load(order + expert * inputs + column, inside, 0)
            left = tl.load(rows + column, (row < count)[:, None] & inside, 0.0)
            if KIND != "":
                right = widen(weight, scales, offsets, output, start, inputs, KIND, GROUP, INPUTS).to(left.dtype)
            else:
                right = tl.load(weight + start, inside, 0.0)
            sums = tl.dot(left, right.T, sums, "ieee")
        slot = tl.where(row < count, slot, tokens * SLOTS)
        finish(sums, bias, out, slot, tokens * SLOTS, first_output, outputs, ACTIVATION, GATED, False)


@triton.jit
def _combine(
    slots: tl.tensor,
    routes: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = (tl.program_id(0) // tl.cdiv(WIDTH, TILE)).to(tl.int64)
    channel = tl.program_id(0) % tl.cdiv(WIDTH, TILE) * TILE + tl.arange(0, TILE)
    routes += token * (2 * TOP_K)
    take_turn(CHAINED)
    sums = tl.zeros((TILE,), tl.float32)
    for rank in tl.static_range(TOP_K):
        is_local = tl.load(routes + rank) >= 0
        values = tl.load(slots + (token * TOP_K + rank) * WIDTH + channel, is_local & (channel < WIDTH), 0.0)
        sums += values * tl.where(is_local, tl.load(routes + TOP_K + rank), 0.0)
    tl.store(out + token * WIDTH + channel, sums, channel < WIDTH)
