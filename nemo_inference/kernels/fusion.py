"""Rewrites a program so that a linear op does its neighbour's work too, with no buffer between them."""

from collections.abc import Callable
from dataclasses import replace

from nemo_inference.kernels.ops import Add, Linear, Norm, Op, Program


def fuse_residuals(program: Program) -> Program:
    """A linear op and the add after it. With several ranks an all-reduce lies between them, and both stay."""

    def fuse(first: Op, second: Op) -> Op | None:
        if isinstance(first, Linear) and isinstance(second, Add) and not first.accumulate:
            return replace(first, output=second.output, accumulate=True)
        return None

    return _fuse_pairs(program, fuse)


def fuse_norms(program: Program) -> Program:
    """A norm and the linear op after it."""

    def fuse(first: Op, second: Op) -> Op | None:
        if isinstance(first, Norm) and isinstance(second, Linear) and not second.norm:
            return replace(second, input=first.input, norm=first)
        return None

    return _fuse_pairs(program, fuse)


def _fuse_pairs(program: Program, fuse: Callable[[Op, Op], Op | None]) -> Program:
    """Tries neighbours of which only the second reads the first's output. No fused op writes its own input."""
    ops, index = [], 0
    while index < len(program.ops):
        first, *rest = program.ops[index : index + 2]
        is_pair = rest and program.readers(index, first.output) == rest and rest[0].input == first.output
        fused = fuse(first, rest[0]) if is_pair and rest[0].output not in (first.input, first.output) else None
        ops.append(fused or first)
        index += 2 if fused else 1
    return program._replace(ops=tuple(ops))
