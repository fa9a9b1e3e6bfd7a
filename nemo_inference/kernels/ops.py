"""A program: what a rank computes, as a list of ops on named buffers. Each back end compiles it.

A buffer is a matrix with one row for each token. Ops name their weights, which are in a `WeightStore`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from nemo_inference.architecture import Activation, AttentionSpec, NormSpec


@dataclass(frozen=True)
class Op:
    """Reads the buffer `input`, and writes the buffer `output`."""

    input: str
    output: str

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.input,)


@dataclass(frozen=True)
class Norm(Op):
    weight: str
    spec: NormSpec


@dataclass(frozen=True)
class Linear(Op):
    """A matrix product, with the weight's bias and then the activation.

    A gated weight's rows are all the gates, then all the ups, and it gives activation(gate) * up.
    """

    weight: str
    activation: Activation | None = None
    gated: bool = False
    # Only `fusion.py` sets these two, for a back end that asks for it.
    norm: Norm | None = None  # applied to the input first
    accumulate: bool = False  # adds to what `output` holds

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.input, self.output) if self.accumulate else (self.input,)


class HeadNorms(NamedTuple):
    """Norms over each query head and each key head, before the rotary embedding."""

    spec: NormSpec
    query: str
    key: str


@dataclass(frozen=True)
class Attention(Op):
    """Causal attention, which has its own layer of the KV cache and writes the step's keys and values there first.

    The input's columns go key-value head by key-value head: its queries, its key, its value. The op may overwrite it.
    """

    spec: AttentionSpec
    context_length: int
    head_norms: HeadNorms | None = None


@dataclass(frozen=True)
class AllReduce(Op):
    """Sums a buffer over the tensor-parallel ranks, in place: `output` is `input`."""


@dataclass(frozen=True)
class Add(Op):
    """output += input."""

    @property
    def reads(self) -> tuple[str, ...]:
        return self.input, self.output


@dataclass(frozen=True)
class Select(Op):
    """Keeps the rows of the tokens that need logits."""


class Program(NamedTuple):
    ops: tuple[Op, ...]
    input: str  # the caller's tensor, which the program may overwrite
    output: str

    def readers(self, index: int, buffer: str) -> list[Op | None]:
        """The later ops that read what `buffer` holds after the op at `index`. None stands for the caller."""
        readers: list[Op | None] = []
        for op in self.ops[index + 1 :]:
            if buffer in op.reads:
                readers.append(op)
            if op.output == buffer:
                return readers
        return [*readers, None] if buffer == self.output else readers
