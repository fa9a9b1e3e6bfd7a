"""`--tp-invariant`: rewrites a program so that its sums have one order at every tensor-parallel size.

Each sum that ranks could split is cut into segments, whose number the model's shape fixes. A rank computes its
segments' products apart, and they are added in one binary tree: first within the rank, and then across the ranks.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from nemo_inference.architecture import Architecture, AttentionSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.quantization import miscut, stored_forms
from nemo_inference.errors import StartupError
from nemo_inference.kernels.ops import (
    Add,
    AllReduce,
    Columns,
    Combine,
    Concat,
    GroupedLinear,
    Linear,
    Op,
    Program,
    TreeSum,
)
from nemo_inference.model.shard import View, view

_SEGMENT_COUNTS = 8, 4, 2, 7, 5, 3, 1  # the first that splits the model; a tree suits all the divisors of these
_ROW_PARALLEL = names.PROJECTION, names.RECURRENT_OUT, names.FC2, names.SHARED_FC2, names.EXPERT_FC2


def with_segments(shape: Architecture, ranks: int) -> Architecture:
    if any(layer.experts and layer.experts.expert_parallel > 1 for layer in shape.layers):
        raise StartupError("--tp-invariant cannot go with --expert-parallel, which adds experts by where they are")
    attentions = [layer.attention for layer in shape.layers if layer.attention]
    count = next(
        count
        for count in _SEGMENT_COUNTS
        if all(layer.splits_into(count) for layer in shape.layers)
        # A norm over all key heads would be wider where ranks hold copies of one.
        and all(it.num_kv_heads % count == 0 for it in attentions if it.norms_span_heads)
    )
    if count % ranks:
        sizes = ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)
        raise StartupError(f"--tp-invariant allows this model the tensor-parallel sizes {sizes}, and not {ranks}")
    return replace(shape, sum_segments=count)


def check_invariance(checkpoint: Checkpoint, ranks: int, on_triton: bool) -> None:
    """Refuse what the weights' format or the back end would keep from being invariant."""
    shape = checkpoint.architecture
    if slot := miscut(checkpoint, dict(stored_forms(checkpoint)), shape.sum_segments):
        problem = f"cannot cut the {checkpoint.quantization} groups of {slot.name} into {shape.sum_segments} segments"
        raise StartupError(f"--tp-invariant {problem}")
    for spec in {layer.attention for layer in shape.layers if layer.attention and on_triton}:
        if _heads_in_a_tile(spec.shard(ranks)) != _heads_in_a_tile(spec):
            raise StartupError(
                f"--tp-invariant cannot have {ranks} ranks on the Triton kernels: they would divide the query heads "
                "that share a key, which changes the tiles of attention"
            )


def _heads_in_a_tile(spec: AttentionSpec) -> int:
    return math.gcd(spec.num_heads, 16) if spec.latent else spec.queries_per_kv


def in_segments(program: Program, shard: Architecture) -> Program:
    rewriter = _SegmentRewriter(shard)
    return program._replace(ops=tuple(new for op in program.ops for new in rewriter.rewrite(op)))


class _SegmentRewriter:
    """A row-parallel product leaves its segments' terms side by side. They are added when an op needs their sum."""

    def __init__(self, shard: Architecture) -> None:
        self._count = shard.sum_segments
        row_parallel = (slot for slot in slots(shard) if slot.module in _ROW_PARALLEL and slot.columns)
        self._inputs = {names.module_of(slot.name): slot.columns[0] for slot in row_parallel}
        self._outputs = {names.module_of(slot.name): slot.shape[0] for slot in slots(shard) if slot.expert is not None}
        self._unsummed: set[str] = set()
        self._gathered: set[str] = set()  # ranks fill different columns of these, and add zeros to the others
        self._experts: GroupedLinear | None = None  # their second product, which waits for the op that combines it

    def rewrite(self, op: Op) -> Iterator[Op]:
        unsummed = self._unsummed
        match op:
            case Linear() if op.weight in self._inputs:
                weights = tuple(self._segment(op.weight, n) for n in range(self._count))
                yield GroupedLinear(op.input, _terms(op.output), weights, self._count)
            case GroupedLinear() if op.weights[0] in self._inputs:
                self._experts = op
                return
            case Combine() if self._experts:
                yield from self._combined(self._experts, op)
                self._experts = None
            case Combine() | Add() if op.input in unsummed and (isinstance(op, Combine) or op.output in unsummed):
                yield replace(op, input=_terms(op.input), output=_terms(op.output))
            case AllReduce() if op.input in self._gathered:
                yield TreeSum(op.input, op.output, 1)
                return
            case _:
                yield from self._on_sums(op)
                return
        unsummed.add(op.output)

    def _on_sums(self, op: Op) -> Iterator[Op]:
        for buffer in (it for it in op.reads if it in self._unsummed):
            yield TreeSum(_terms(buffer), buffer, self._count)
        self._unsummed -= {*op.reads, op.output}
        self._gathered = {op.output} if isinstance(op, Concat) else set()
        if not isinstance(op, AllReduce):  # a tree sum includes it
            yield op

    def _combined(self, experts: GroupedLinear, combine: Combine) -> Iterator[Op]:
        """A segment's term is the weighted sum, over a token's experts, of that segment of each."""
        width, outputs = self._inputs[experts.weights[0]], self._outputs[experts.weights[0]]
        size = width // self._count
        for n in range(self._count):
            runs = tuple(Columns(experts.input, slot * width + n * size, size) for slot in range(experts.slots))
            yield Concat(experts.input, "segment", runs)
            yield replace(experts, input="segment", weights=tuple(self._segment(it, n) for it in experts.weights))
            yield replace(combine, output=f"term {n}")
        terms = tuple(Columns(f"term {n}", 0, outputs) for n in range(self._count))
        yield Concat("term 0", _terms(combine.output), terms)

    @staticmethod
    def _segment(weight: str, number: int) -> str:
        return view(weight, View.SEGMENT, number)


def _terms(buffer: str) -> str:
    return f"terms of {buffer}"
