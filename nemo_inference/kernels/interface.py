"""What a back end provides. Activations are float32 tensors of [tokens, width]."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture


class Weights(NamedTuple):
    """A linear layer's [outputs, inputs], or a norm's [width], with its bias."""

    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class Branch:
    """Half of a layer: a norm, a linear layer, attention or an activation, and a second linear layer.

    For attention, the rows of `first` go group by group: its queries, its key, its value. For a
    gated MLP they are all the gates, then all the ups.
    """

    norm: Weights
    first: Weights
    second: Weights
    adds_residual: bool  # true on one rank, so that the sum across ranks holds the residual once
    query_norm: Weights | None = None
    key_norm: Weights | None = None


class Half(NamedTuple):
    branch: Branch
    layer: int | None = None  # of the cache, for attention; None for an MLP


class Batch(NamedTuple):
    """A step as int32 tensors. The rows' tokens lie end to end, unpadded."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    starts: Tensor  # [rows + 1]: where each row's tokens begin
    blocks: Tensor  # [rows, most blocks]
    wanted: Tensor  # the indices of the tokens that need logits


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

Plan = TypeVar("Plan")
Table = TypeVar("Table")


class Kernels(ABC, Generic[Plan, Table]):
    """One rank's arithmetic. `architecture` is that rank's shard, and `dtype` that of weights and cache."""

    name: str
    supports_graphs = False  # takes a padded batch, and reads no tensor on the host
    draft_budget = 0  # the runner's, on this back end

    def __init__(self, architecture: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        self.architecture = architecture
        self.dtype = dtype
        self.device = device

    @property
    def weight_size(self) -> int:
        """The bytes of one weight of a loaded matrix."""
        return self.dtype.itemsize

    @property
    @abstractmethod
    def block_bytes(self) -> int:
        """The size of one block of the KV cache, over all layers."""

    @abstractmethod
    def allocate_cache(self, blocks: int) -> None: ...

    @abstractmethod
    def plan(self, batch: Batch) -> Plan:
        """Work out once what the attention of every layer needs."""

    @abstractmethod
    def attention(self, branch: Branch, layer: int) -> Callable[[Plan, Tensor], None]:
        """A function that applies the branch to the residual stream in place, and fills the cache."""

    @abstractmethod
    def mlp(self, branch: Branch) -> Callable[[Tensor], None]:
        """A function that applies the branch to the residual stream in place."""

    def chain(self, halves: Iterable[Half]) -> Callable[[Plan, Tensor], None]:
        """A function that applies the halves in turn. Each is let go before the next is read."""

        def load(half: Half) -> Callable[[Plan, Tensor], None]:
            if half.layer is not None:
                return self.attention(half.branch, half.layer)
            mlp = self.mlp(half.branch)
            return lambda _, hidden: mlp(hidden)

        loaded = list(map(load, halves))

        def apply(plan: Plan, hidden: Tensor) -> None:
            for half in loaded:
                half(plan, hidden)

        return apply

    @abstractmethod
    def table(self, weight: Tensor) -> Table:
        """Hold a [vocabulary, width] matrix once, for both `lookup` and `head`."""

    @abstractmethod
    def lookup(self, table: Table, ids: Tensor) -> Tensor: ...

    @abstractmethod
    def head(self, norm: Weights, table: Table) -> Callable[[Tensor], Tensor]:
        """A function from the residual stream to logits."""

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        """An int32 token for each row. `draws` has the fields of each row's `Draw`, as float64."""

    def _float_norm(self, norm: Weights) -> Weights:
        """A norm's weights as float32 on the device, with the "1 +" already added."""
        scale = norm.weight.to(self.device, torch.float32, copy=True) + float(self.architecture.norm_plus_one)
        return Weights(scale, self._float_bias(norm))

    def _float_bias(self, weights: Weights) -> Tensor | None:
        return None if weights.bias is None else weights.bias.to(self.device, torch.float32, copy=True)
