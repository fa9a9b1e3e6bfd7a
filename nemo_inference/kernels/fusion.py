"""Rewrites a program so that an op does its neighbours' work too, with no buffer between them."""

from collections.abc import Callable
from dataclasses import replace

from nemo_inference.kernels.ops import Add, AllReduce, AllReduceAdd, GroupedLinear, Linear, Norm, Op, Program, TreeSum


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


def fuse_all_reduces(program: Program) -> Program:
    """An all-reduce, the add after it, and the norm after that if there is one."""
    ops: list[Op] = []
    for index, op in enumerate(program.ops):
        match ops[-1] if ops else None, op:
            case AllReduce(input=sums), Add() if op.input == sums != op.output and not program.readers(index, sums):
                ops[-1] = AllReduceAdd(sums, op.output, op.output)
            case AllReduceAdd(norm=None) as first, Norm() as norm if op.input == first.residual != op.output:
                ops[-1] = replace(first, output=op.output, norm=norm)
            case _:
                ops.append(op)
    return program._replace(ops=tuple(ops))


def fuse_tree_sums(program: Program) -> Program:
    """The products of a matrix's segments, and this rank's part of their sum."""
    ops: list[Op] = []
    for index, op in enumerate(program.ops):
        match ops[-1] if ops else None, op:
            case GroupedLinear(routes=None, shares_input=False, activation=None) as first, TreeSum() if (
                first.input != op.output != op.input == first.output and not program.readers(index, op.input)
            ):
                ops[-1:] = replace(first, output=op.output, summed=True), TreeSum(op.output, op.output, 1)
            case _:
                ops.append(op)
    return program._replace(ops=tuple(ops))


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
