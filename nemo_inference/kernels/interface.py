"""What a back end provides. Tensors that go in and come out are float32, with one row for each token."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_inference.kernels.ops import GroupedLinear, Linear, Program
from nemo_inference.kernels.weights import WeightStore
from nemo_inference.storage.low_rank import LowRank


class Batch(NamedTuple):
    """A step as int32 tensors. The rows' tokens lie end to end, unpadded."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    starts: Tensor  # [rows + 1]: where each row's tokens begin
    blocks: Tensor  # [rows, most blocks], as in `Row`
    wanted: Tensor  # the indices of the tokens that need logits
    states: Tensor | None = None  # [rows, 4]: each row's `StateSlots`, if the model has recurrent layers
    adapters: Tensor | None = None  # [tokens]: if any has one, each one's place in `use_adapters`' list


NO_ADAPTER = -1


class Draw(NamedTuple):
    """One row's sampling settings, and its random number in [0, 1).

    Top-k, top-p and min-p apply in that order, and keep ties with the last logit that they keep.
    The token is the one at `uniform` of the way through the remaining probability, in id order.
    """

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


NO_TOKEN = -1
"""Sampled from logits that hold NaN or +infinity, or nothing finite."""

Compiled = Callable[[Tensor, Batch | None], Tensor]
"""A program's input buffer to its output buffer. Only attention, recurrence, select and adapters need the batch."""


class Collectives(Protocol):
    """The tensor-parallel ranks. Their sums are in rank order."""

    size: int

    def all_reduce(self, partial: Tensor) -> None:
        """Replace each rank's tensor by the sum of all."""

    def all_reduce_in_tree(self, partial: Tensor) -> None:
        """The same, in the order of a `TreeSum`."""

    def exchange(self, partial: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
        """The terms of that sum, along a new first axis, for a back end that does the arithmetic: every rank's
        `partial`, or if that is large, only the sum. `add` then sums the terms of this rank's share of it."""


class Kernels(ABC):
    """One rank's arithmetic. `dtype` is that of the weights and the KV cache."""

    name: str
    supports_graphs = False  # it takes a padded batch and reads no tensor on the host, so a CUDA graph can hold it
    needs_check = False  # it is compiled on the user's machine, so it is tested there at start-up
    draft_budget = 0  # a step of so many tokens costs little more than a step of one; 0 turns speculation off

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.matrices: dict[str, Linear | GroupedLinear] = {}  # the weights of the products so far, each with its op

    @property
    def compiler(self) -> str:
        """What decides its bits on the user's machine, beside its name and the device."""
        return ""

    @abstractmethod
    def compile(self, program: Program, weights: WeightStore, tp_group: Collectives) -> Compiled:
        """Load the weights that the program names, and add a layer to the KV cache for each attention op."""

    @abstractmethod
    def pack_adapter(self, terms: Mapping[str, LowRank]) -> Any:
        """A LoRA adapter as this back end holds it, from its terms for some of the `matrices`."""

    @abstractmethod
    def use_adapters(self, adapters: Sequence[Any]) -> bool:
        """From now on, a product adds each token's adapter's term before its activation. That changes no bit of a
        token without one. Returns whether a step with adapters now has other launches than a graph may hold."""

    @abstractmethod
    def embedding(self, name: str, weights: WeightStore) -> Callable[[Tensor], Tensor]:
        """A function from token ids to their rows of a matrix, which a linear op may share."""

    @property
    @abstractmethod
    def block_bytes(self) -> int:
        """The size of one block of the KV cache, for the largest cache group of all that has been compiled."""

    @property
    @abstractmethod
    def state_bytes(self) -> int:
        """Likewise, of one slot for the recurrent layers' states."""

    @abstractmethod
    def allocate_cache(self, blocks: int, states: int = 0) -> None: ...

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        """An int32 token for each row. `draws` has the fields of each row's `Draw`, as float64."""

    def top(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's greatest values and their ids, in any order. On a CPU, a row alone decides how its ties fall."""
        values, ids = logprobs.topk(count)
        return values, ids
