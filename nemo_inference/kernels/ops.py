"""A program: what a rank computes, as a list of ops on named buffers. Each back end compiles it.

A buffer is a matrix with one row for each token. Ops name their weights, which are in a `WeightStore`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from nemo_inference.architecture import Activation, AttentionSpec, NormSpec, RecurrenceSpec, RouterSpec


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
    precise: bool = False  # a small matrix that decides much, such as a router's: it is never quantised
    # Only `fusion.py` sets these two, for a back end that asks for it.
    norm: Norm | None = None  # applied to the input first
    accumulate: bool = False  # adds to what `output` holds

    @property
    def weights(self) -> tuple[str, ...]:
        return (self.weight,)

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.input, self.output) if self.accumulate else (self.input,)


@dataclass(frozen=True)
class Route(Op):
    """From a router's logits to [top_k expert numbers, their top_k weights], the best first.

    The numbers count from the start of `local`, and an expert outside it has -1.
    """

    spec: RouterSpec
    local: range
    selection_bias: str | None = None
    expert_scales: str | None = None


@dataclass(frozen=True)
class GroupedLinear(Op):
    """A token has `slots` products, each as `Linear`'s with one of the `weights`, and their outputs lie side by side.

    `routes`, from a route op, says which weight each slot takes; a slot of -1 gets any values. Without it, slot n
    takes weight n. The input is side by side too, unless all slots share it.
    """

    weights: tuple[str, ...]
    slots: int
    routes: str | None = None
    shares_input: bool = False
    activation: Activation | None = None
    gated: bool = False
    summed: bool = False  # the output is the slots' `TreeSum`

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.input, self.routes) if self.routes else (self.input,)


@dataclass(frozen=True)
class Combine(Op):
    """Adds up a token's slots in their order, each times its weight in `routes`, and without those of -1."""

    routes: str

    @property
    def reads(self) -> tuple[str, ...]:
        return self.input, self.routes


class HeadNorms(NamedTuple):
    """Norms over each query head and each key head, before the rotary embedding."""

    spec: NormSpec
    query: str
    key: str
    value: bool = False  # over each value head too, with no weight


class CacheGroup(NamedTuple):
    """A batch's block tables are interleaved: this one is every `of`th column, from `number`."""

    number: int = 0
    of: int = 1


@dataclass(frozen=True)
class Attention(Op):
    """Causal attention, which has its own layer of the KV cache and writes the step's keys and values there first.

    The input's columns go key-value head by key-value head: its queries, its key, its value. The op may overwrite it.
    """

    spec: AttentionSpec
    context_length: int
    head_norms: HeadNorms | None = None
    sinks: str | None = None
    # If not 0, there is one key-value head, whose value is so many of its key's last channels and has no columns.
    latent_size: int = 0
    group: CacheGroup = CacheGroup()  # noqa: RUF009 (a tuple)


@dataclass(frozen=True)
class Recurrence(Op):
    """A recurrent layer between its projections. It has its own part of each state slot, in float32.

    Keys, queries and values pass through the convolution and SiLU. Then, one token at a time in prefill as in decode,
    with dt = softplus(dt + dt_bias), each head does: state *= exp(-exp(a_log) * dt); state += outer(key, update);
    result = query @ state.

    Mamba-2: the update is dt * value, the result gains skip * value, and the output is the RMSNorm, over each group of
    heads, of result * silu(gate).
    Gated delta: keys have length 1 and queries 1 / sqrt(key size), the update is sigmoid(beta) * (value - key @ state),
    and the output is each head's RMSNorm times silu(gate).
    """

    spec: RecurrenceSpec
    convolution: str
    dt_bias: str
    a_log: str
    skip: str | None
    norm: str
    epsilon: float


@dataclass(frozen=True)
class Gate(Op):
    """output *= sigmoid(input)."""

    @property
    def reads(self) -> tuple[str, ...]:
        return self.input, self.output


@dataclass(frozen=True)
class AllReduce(Op):
    """Sums a buffer over the tensor-parallel ranks, in place: `output` is `input`."""


@dataclass(frozen=True)
class TreeSum(Op):
    """The sum of the `terms` that lie side by side in the input of each tensor-parallel rank, in float32.

    Neighbours are added in pairs, then those sums in pairs, and so on. An odd one out waits for the next round.
    """

    terms: int


@dataclass(frozen=True)
class AllReduceAdd(Op):
    """An all-reduce, the add of its sum to `residual`, and perhaps the norm of that. `output` is the last one's.
    Only `fusion.py` makes it."""

    residual: str
    norm: Norm | None = None

    @property
    def reads(self) -> tuple[str, ...]:
        return self.input, self.residual


@dataclass(frozen=True)
class Add(Op):
    """output += input."""

    @property
    def reads(self) -> tuple[str, ...]:
        return self.input, self.output


@dataclass(frozen=True)
class Scale(Op):
    """In place: times `factor` and the one number in `weight`, and then soft_cap * tanh(x / soft_cap)."""

    factor: float = 1.0
    weight: str | None = None
    soft_cap: float = 0.0  # 0 is none


class Columns(NamedTuple):
    buffer: str | None  # None gives zeros
    start: int
    size: int


@dataclass(frozen=True)
class Concat(Op):
    """Runs of other buffers' columns, side by side. `input` is one of those buffers."""

    runs: tuple[Columns, ...]

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(run.buffer for run in self.runs if run.buffer))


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
