"""Builds megatron-core's `GPTModel` around our layers, and runs a batch through it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.kernels.interface import Batch, Kernels
from nemo_inference.kernels.ops import Linear
from nemo_inference.kernels.weights import WeightStore
from nemo_inference.model.layers import Embedding, Layers, OutputLayer
from nemo_inference.model.lowering import lower_layers
from nemo_inference.model.shard import Shard
from nemo_inference.model.tensor_parallel import TensorParallelGroup
from nemo_inference.parallel import RANK_ORDER, Layout

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about Transformer Engine and Apex, which only its own layers use
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
    from megatron.core.transformer.transformer_config import TransformerConfig

_ATTENTION_VARIABLES = "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"


class Model:
    """One rank's part of some of the layers; by default, the whole model."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        tp_group: TensorParallelGroup | None = None,
        layers: range | None = None,
    ) -> None:
        self.tp_group = tp_group = tp_group or TensorParallelGroup()
        self.shard = shard = Shard(checkpoint, tp_group.rank, tp_group.size)
        weights = WeightStore(shard.read)
        self.kernels = kernels
        layers = layers or range(shard.whole.num_layers)
        self.is_first, self.is_last = layers.start == 0, layers.stop == shard.whole.num_layers
        self.gpt = _skeleton(self)
        # Megatron's own embedding and output layer need unpacked weights, which would hold a tied matrix twice.
        self.gpt.embedding = Embedding(shard, kernels, weights, tp_group) if self.is_first else None
        program = lower_layers(shard.architecture, layers, tp_group.size, tp_group.rank)
        self.gpt.decoder.layers[0].program = kernels.compile(program, weights, tp_group)
        if self.is_last:
            self.gpt.output_layer = OutputLayer(shard, kernels, weights, tp_group)
        self.gpt.eval()
        matrices = (op for op in program.ops if isinstance(op, Linear) and not op.precise)
        self.weight_size = max(weights.itemsize(op.weight) for op in matrices)

    def __call__(
        self, batch: Batch, hidden: Tensor | None = None, images: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """The last stage gives its first rank float32 logits, [wanted tokens, vocabulary].
        Any other gives the residual stream, which the next takes as `hidden`, and overwrites.
        The first may take `images`: the indices of some tokens, and embeddings to use in place of theirs."""
        if not self.is_first:
            self.gpt.set_input_tensor(hidden)
        embedded = None
        if images:
            embedded = self.gpt.embedding(batch.tokens, batch.positions).index_copy_(0, *images)
        out: Tensor = self.gpt(batch.tokens, batch.positions, None, decoder_input=embedded, packed_seq_params=batch)
        return out[0] if self.is_last else out


def start_group(layout: Layout, kind: Literal["tp", "pp"], timeout: int) -> Any:
    """This rank's group of a kind, or None if it would be alone in it. Every rank must call this.

    Megatron's `initialize_model_parallel` makes twenty kinds, and gloo polls for each: 2% of a core, when idle.
    """
    generator = parallel_state.RankGenerator(layout.tensor, 1, layout.data, layout.pipeline, 1, RANK_ORDER)
    lists = [ranks for ranks in generator.get_ranks(kind) if len(ranks) > 1]
    groups = [(ranks, parallel_state.create_group(ranks, timedelta(seconds=timeout))) for ranks in lists]
    return next((group for ranks, group in groups if dist.get_rank() in ranks), None)


def _skeleton(model: Model) -> Any:
    """The stage with no weights. Positions and the final norm are our modules' work."""
    shard, shape = model.shard, model.shard.whole
    config = TransformerConfig(
        num_layers=1,
        hidden_size=shape.hidden_size,
        num_attention_heads=shard.size,  # it checks that the ranks divide these sizes, and builds nothing from them
        kv_channels=1,
        ffn_hidden_size=shard.size,
        tensor_model_parallel_size=shard.size,
        use_cpu_initialization=True,
        perform_initialization=False,
        cuda_graph_scope=[],  # its default draws a deprecation warning
    )
    layers = TransformerBlockSubmodules(layer_specs=[ModuleSpec(module=Layers)])
    with torch.device("meta"), _attention_variables_hidden():
        return GPTModel(
            config,
            layers,
            vocab_size=shard.architecture.vocab_size * shard.size,
            max_sequence_length=shape.context_length,
            position_embedding_type="none",
            pre_process=model.is_first,
            post_process=model.is_last,
            pg_collection=ProcessGroupCollection(tp=model.tp_group.group, pp=None, cp=None, embd=None),
        )


@contextmanager
def _attention_variables_hidden() -> Iterator[None]:
    """They choose among Transformer Engine's kernels, which we do not use. `GPTModel` asserts that they have its
    own values, and sets them. NeMo's recipes set others."""
    saved = {name: os.environ.pop(name) for name in _ATTENTION_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        for name in _ATTENTION_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(saved)
