"""Our modules inside Megatron's model. Each loads its own shard into the kernels."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nemo_inference.checkpoints import names
from nemo_inference.kernels.interface import Branch, Half, Kernels
from nemo_inference.model.shard import Shard
from nemo_inference.model.tensor_parallel import TensorParallelGroup


class StepInputs(NamedTuple):
    """Travels to the layers as Megatron's `packed_seq_params`."""

    plan: object
    wanted: Tensor


class Layers(nn.Module):
    """All of a stage's transformer layers, which Megatron builds from our `ModuleSpec` and takes for one.
    A call from Python for each would cost a small model a tenth of its step."""

    def __init__(self, **_: object) -> None:
        super().__init__()

    def load(self, shard: Shard, kernels: Kernels[Any, Any], tp_group: TensorParallelGroup, layers: range) -> None:
        """`layers` are numbered as in the whole model."""
        is_last = layers.stop == shard.architecture.layers
        halves = islice(_halves(shard, layers), 2 * len(layers) - is_last)
        self._chains = [kernels.chain(halves)] if tp_group.size == 1 else [kernels.chain([half]) for half in halves]
        self._last_mlp = kernels.mlp(_mlp(shard, layers[-1])) if is_last else None
        self._all_reduce, self._is_padded = tp_group.all_reduce, kernels.supports_graphs

    def forward(self, hidden_states: Tensor, packed_seq_params: StepInputs, **_: object) -> tuple[Tensor, None]:
        for chain in self._chains:
            chain(packed_seq_params.plan, hidden_states)
            self._all_reduce(hidden_states)
        if self._last_mlp:  # the cache is complete, so only tokens that need logits go on
            if self._is_padded or len(packed_seq_params.wanted) < len(hidden_states):
                hidden_states = hidden_states[packed_seq_params.wanted]
            self._last_mlp(hidden_states)
            self._all_reduce(hidden_states)
        return hidden_states, None


def _halves(shard: Shard, layers: range) -> Iterator[Half]:
    for index in layers:
        yield Half(_attention(shard, index), index - layers.start)
        yield Half(_mlp(shard, index))


def _attention(shard: Shard, index: int) -> Branch:
    shape, prefix = shard.architecture, names.layer_prefix(index)
    return Branch(
        shard.copied(prefix + names.ATTENTION_NORM),
        shard.qkv(prefix + names.QKV),
        shard.row_parallel(prefix + names.PROJECTION, shape.heads * shape.head_size),
        adds_residual=shard.rank == 0,
        query_norm=shard.copied(prefix + names.QUERY_NORM) if shape.query_key_norms else None,
        key_norm=shard.copied(prefix + names.KEY_NORM) if shape.query_key_norms else None,
    )


def _mlp(shard: Shard, index: int) -> Branch:
    shape, prefix = shard.architecture, names.layer_prefix(index)
    return Branch(
        shard.copied(prefix + names.MLP_NORM),
        shard.column_parallel(prefix + names.FC1, shape.mlp_width, parts=1 + shape.gated),
        shard.row_parallel(prefix + names.FC2, shape.mlp_width),
        adds_residual=shard.rank == 0,
    )


class Embedding(nn.Module):
    def __init__(self, shard: Shard, kernels: Kernels[Any, Any], tp_group: TensorParallelGroup) -> None:
        super().__init__()
        self.table = kernels.table(shard.vocabulary(names.WORDS))
        self._shard = shard
        self._kernels = kernels
        self._tp_group = tp_group
        self._positions = None
        if shard.architecture.learned_positions:
            self._positions = shard.copied(names.POSITIONS).weight.to(kernels.device, kernels.dtype, copy=True)

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        shard = self._shard
        if shard.size == 1:
            hidden = self._kernels.lookup(self.table, input_ids)
        else:
            count = shard.architecture.vocab_size
            mine = (input_ids // count == shard.rank)[:, None]
            hidden = torch.where(mine, self._kernels.lookup(self.table, input_ids % count), 0.0)
            self._tp_group.all_reduce(hidden)
        if self._positions is not None:
            hidden += self._positions[position_ids]
        scale = shard.architecture.embedding_scale
        return hidden if scale == 1 else hidden * scale


class OutputLayer(nn.Module):
    """The final norm and the logits, in one kernel. A stage with no embedding reads a tied one for itself."""

    def __init__(
        self, shard: Shard, kernels: Kernels[Any, Any], tp_group: TensorParallelGroup, embedding: Embedding | None
    ) -> None:
        super().__init__()
        tied = shard.architecture.tied_embeddings
        name = names.WORDS if tied else names.OUTPUT
        table = embedding.table if tied and embedding else kernels.table(shard.vocabulary(name))
        self._head = kernels.head(shard.copied(names.FINAL_NORM), table)
        self._gather = partial(tp_group.gather, vocab_size=shard.whole.vocab_size)

    def forward(self, hidden_states: Tensor, **_: object) -> tuple[Tensor, None]:
        return self._gather(self._head(hidden_states))[:, None], None  # Megatron's [sequence, batch, vocabulary]
