"""Our modules inside Megatron's model: the embedding, a stage's layers, and the output layer."""

from functools import partial

import torch
from torch import Tensor, nn

from nemo_inference.checkpoints import names
from nemo_inference.kernels.interface import Batch, Compiled, Kernels
from nemo_inference.kernels.weights import WeightStore
from nemo_inference.model.lowering import lower_output_layer
from nemo_inference.model.shard import Shard
from nemo_inference.model.tensor_parallel import TensorParallelGroup


class Layers(nn.Module):
    """All of a stage's transformer layers, which Megatron builds from our `ModuleSpec` and takes for one layer.
    A call from Python for each layer would cost a small model a tenth of its step."""

    program: Compiled

    def __init__(self, **_: object) -> None:
        super().__init__()

    def forward(self, hidden_states: Tensor, packed_seq_params: Batch, **_: object) -> tuple[Tensor, None]:
        return self.program(hidden_states, packed_seq_params), None


class Embedding(nn.Module):
    def __init__(self, shard: Shard, kernels: Kernels, weights: WeightStore, tp_group: TensorParallelGroup) -> None:
        super().__init__()
        self._lookup = kernels.embedding(names.WORDS, weights)
        self._shard = shard
        self._tp_group = tp_group
        self._positions = None
        if shard.architecture.learned_positions:
            self._positions = weights.table(names.POSITIONS, kernels.device, kernels.dtype).data

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        shard = self._shard
        if shard.size == 1:
            hidden = self._lookup(input_ids)
        else:
            count = shard.architecture.vocab_size
            mine = (input_ids // count == shard.rank)[:, None]
            hidden = torch.where(mine, self._lookup(input_ids % count), 0.0)
            self._tp_group.all_reduce(hidden)
        if self._positions is not None:
            hidden += self._positions[position_ids]
        scale = shard.architecture.embedding_scale
        return hidden if scale == 1 else hidden * scale


class OutputLayer(nn.Module):
    """The final norm and the logits."""

    gather_output = True  # newer releases of Megatron ask

    def __init__(self, shard: Shard, kernels: Kernels, weights: WeightStore, tp_group: TensorParallelGroup) -> None:
        super().__init__()
        self._program = kernels.compile(lower_output_layer(shard.architecture), weights, tp_group)
        self.batches: list[Batch] = []  # holds the step's, if it has adapters; Megatron passes none on to this layer
        self._gather = partial(tp_group.gather, vocab_size=shard.whole.vocab_size)

    def forward(self, hidden_states: Tensor, **_: object) -> tuple[Tensor, None]:
        batch = self.batches.pop() if self.batches else None
        if batch and batch.adapters is not None:
            batch = batch._replace(adapters=batch.adapters[batch.wanted])
        logits = self._gather(self._program(hidden_states, batch))
        return logits[:, None], None  # Megatron's [sequence, batch, vocabulary]
