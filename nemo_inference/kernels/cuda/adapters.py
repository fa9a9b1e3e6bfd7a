"""LoRA adapters' terms, added to a product's float32 sums before its activation.

A tile of rows takes in turn each term that any of them needs, and a row keeps only its own result. The kernels find
the terms through a table of addresses, so a graph can replay a step for any adapters. Sums are cut by the shapes alone.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.cuda.matmul import finish
from nemo_inference.kernels.eager import ForwardContext
from nemo_inference.kernels.ops import GroupedLinear, Linear
from nemo_inference.storage.low_rank import LowRank

_ROWS, _RANKS, _INPUTS, _OUTPUTS = 16, 16, 128, 128  # of a tile
_SPLIT = 1024  # inputs in one program's part of a sum
_FEWEST_ADAPTERS = 8  # that a table has room for


def pack(term: LowRank, gated: bool, device: torch.device, dtype: torch.dtype) -> LowRank:
    """The rank is filled up to whole tiles, and gates and ups alternate as in the base matrix."""
    up = torch.stack(term.up.chunk(2), dim=1).flatten(0, 1) if gated else term.up
    missing = -len(term.down) % _RANKS
    padded = functional.pad(term.down, [0, 0, 0, missing]), functional.pad(up, [0, missing])
    return LowRank(*(it.to(device, dtype).contiguous() for it in padded))


class TermTable(NamedTuple):
    """All adapters' terms for one op."""

    entries: Tensor  # int64, [adapters, the op's weights, 3]: the addresses of `down` and `up`, and the rank or 0
    rank: int  # none has more
    outputs: int
    terms: list[LowRank]  # it keeps them alive

    @classmethod
    def of(
        cls, names: Sequence[str], adapters: Sequence[Mapping[str, LowRank]], old: "TermTable | None"
    ) -> "TermTable":
        """It has the `entries` of `old`, overwritten, if they fit: a graph then sees the new terms."""
        found = [adapter.get(name) for adapter in adapters for name in names]
        terms = [term for term in found if term]
        rank, device = max(len(term.down) for term in terms), terms[0].down.device
        if old and rank <= old.rank and len(adapters) <= len(old.entries):
            entries, rank = old.entries, old.rank
        else:
            room = max(_FEWEST_ADAPTERS, triton.next_power_of_2(len(adapters)))
            entries = torch.empty(room, len(names), 3, dtype=torch.int64, device=device)
        rows = [(it.down.data_ptr(), it.up.data_ptr(), len(it.down)) if it else (0, 0, 0) for it in found]
        entries.zero_()[: len(adapters)] = torch.tensor(rows).view(len(adapters), -1, 3)
        return cls(entries, rank, len(terms[0].up), terms)

    def add(
        self, gpu: Gpu, op: Linear | GroupedLinear, context: ForwardContext, x: Tensor, sums: Tensor, out: Tensor
    ) -> None:
        """Adds the terms to `sums`, which have the bias, and does the rest of the op."""
        slots, routes = (op.slots, op.routes) if isinstance(op, GroupedLinear) else (1, None)
        tokens, inputs = len(x), self.terms[0].down.shape[1]
        splits, tiles = triton.cdiv(inputs, _SPLIT), triton.cdiv(tokens, _ROWS) * slots
        if not tokens:
            return
        shrunk = sums.new_empty(tokens, slots, splits, self.rank)
        rows = context.adapters, context.buffers[routes] if routes else None, self.entries, shrunk, tokens, self.rank
        shape = {"WEIGHTS": self.entries.shape[1], "SLOTS": slots, "SPLITS": splits, "ROWS": _ROWS, "RANKS": _RANKS}
        gpu.launch(
            _shrink,
            tiles * splits * self.rank // _RANKS,
            *rows,
            x,
            inputs,
            **shape,
            SLOTS_PER_INPUT=slots if x.shape[1] == inputs else 1,
            SPLIT=_SPLIT,
            INPUTS=_INPUTS,
        )
        gpu.launch(
            _expand,
            tiles * triton.cdiv(self.outputs, _OUTPUTS),
            *rows,
            x,
            sums,
            out,
            self.outputs,
            **shape,
            OUTPUTS=_OUTPUTS,
            ACTIVATION=op.activation or "none",
            GATED=op.gated,
            ADDS=isinstance(op, Linear) and op.accumulate,
        )


@triton.jit
def _tile(
    adapters: tl.tensor,
    routes: tl.tensor,
    tokens: tl.tensor,
    tile: tl.tensor,
    WEIGHTS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One slot of some tokens: their rows, numbered token * SLOTS + slot, and each one's entry in the table or -1."""
    token, slot = tile // SLOTS * ROWS + tl.arange(0, ROWS), tile % SLOTS
    adapter = tl.load(adapters + token, token < tokens, -1)
    weight = slot if routes is None else tl.load(routes + token * (2 * SLOTS) + slot, token < tokens, -1.0).to(tl.int32)
    return (token * SLOTS + slot).to(tl.int64), tl.where((adapter >= 0) & (weight >= 0), adapter * WEIGHTS + weight, -1)


@triton.jit
def _address(at: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(at).to(like.dtype), 16)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["adapters"])
def _shrink(
    adapters: tl.tensor,
    routes: tl.tensor,
    entries: tl.tensor,
    shrunk: tl.tensor,
    tokens: tl.tensor,
    most_rank: tl.tensor,
    x: tl.tensor,
    inputs: tl.tensor,
    WEIGHTS: tl.constexpr,
    SLOTS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,
    SPLIT: tl.constexpr,
    INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """x times `down`, for one split of the inputs and some of the rank."""
    place, first_rank = tl.program_id(0) // (most_rank // RANKS), tl.program_id(0) % (most_rank // RANKS) * RANKS
    split, rank = place % SPLITS, first_rank + tl.arange(0, RANKS)
    take_turn(CHAINED)
    row, entry = _tile(adapters, routes, tokens, place // SPLITS, WEIGHTS, SLOTS, ROWS)
    current = tl.max(entry)
    while current >= 0:
        mine = (entry == current)[:, None]
        if first_rank < tl.load(entries + 3 * current + 2):
            down, sums = _address(entries + 3 * current, x), tl.zeros((ROWS, RANKS), tl.float32)
            for start in range(split * SPLIT, tl.minimum(inputs, (split + 1) * SPLIT), INPUTS):
                channel = start + tl.arange(0, INPUTS)[None, :]
                left = tl.load(x + (row // SLOTS_PER_INPUT)[:, None] * inputs + channel, mine & (channel < inputs), 0.0)
                sums = tl.dot(
                    left, tl.load(down + rank[:, None] * inputs + channel, channel < inputs, 0.0).T, sums, "ieee"
                )
            tl.store(shrunk + (row * SPLITS + split)[:, None] * most_rank + rank[None, :], sums, mine)
        current = tl.max(tl.where(entry < current, entry, -1))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["adapters"])
def _expand(
    adapters: tl.tensor,
    routes: tl.tensor,
    entries: tl.tensor,
    shrunk: tl.tensor,
    tokens: tl.tensor,
    most_rank: tl.tensor,
    x: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    WEIGHTS: tl.constexpr,
    SLOTS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The base's sums plus `_shrink`'s result times `up`, for some of the outputs. `x` gives only its dtype."""
    columns = tl.cdiv(outputs, OUTPUTS)
    first_output = tl.program_id(0) % columns * OUTPUTS
    output = first_output + tl.arange(0, OUTPUTS)
    take_turn(CHAINED)
    row, entry = _tile(adapters, routes, tokens, tl.program_id(0) // columns, WEIGHTS, SLOTS, ROWS)
    inside = (row < tokens * SLOTS)[:, None] & (output < outputs)[None, :]
    sums = tl.load(base + row[:, None] * outputs + output[None, :], inside, 0.0)
    current = tl.max(entry)
    while current >= 0:
        mine, own_rank = (entry == current)[:, None], tl.load(entries + 3 * current + 2).to(tl.int32)
        up, term = _address(entries + 3 * current + 1, x), tl.zeros((ROWS, OUTPUTS), tl.float32)
        for first_rank in range(0, own_rank, RANKS):
            rank, left = first_rank + tl.arange(0, RANKS)[None, :], tl.zeros((ROWS, RANKS), tl.float32)
            for split in range(SPLITS):
                left += tl.load(shrunk + (row * SPLITS + split)[:, None] * most_rank + rank, mine, 0.0)
            right = tl.load(up + tl.minimum(output, outputs - 1)[:, None] * tl.multiple_of(own_rank, RANKS) + rank)
            term = tl.dot(left.to(right.dtype), right.T, term, "ieee")
        sums = tl.where(mine & (own_rank > 0), sums + term, sums)
        current = tl.max(tl.where(entry < current, entry, -1))
    finish(sums, None, out, row, tokens * SLOTS, first_output, outputs, ACTIVATION, GATED, ADDS)
