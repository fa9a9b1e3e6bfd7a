"""Builds megatron-core's `GPTModel` around our layers, and runs a batch through it."""

import warnings
from typing import Any

import torch
from torch import Tensor

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.kernels.interface import Batch, Kernels
from nemo_inference.model.layers import Embedding, Layer, OutputLayer, StepInputs
from nemo_inference.model.shard import Shard

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about Transformer Engine and Apex, which only its own layers use
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
    from megatron.core.transformer.transformer_config import TransformerConfig


class Model:
    """This rank's part of the model. With several ranks, torch.distributed must be running."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels[Any, Any], ranks: int) -> None:
        groups = _process_groups(ranks)
        shard = Shard(checkpoint, groups.tp.rank() if groups.tp else 0, ranks, groups.tp)
        self.shard = shard
        self.kernels = kernels
        self.gpt = _skeleton(shard, groups)
        # Megatron's own two ends need unpacked weights, which would hold a tied embedding twice.
        self.gpt.embedding = Embedding(shard, kernels)
        for layer in self.gpt.decoder.layers:
            layer.load(shard, kernels)
        self.gpt.output_layer = OutputLayer(shard, kernels, self.gpt.embedding)
        self.gpt.eval()

    def logits(self, batch: Batch) -> Tensor:
        """Float32 [wanted tokens, vocabulary], on rank 0."""
        inputs = StepInputs(self.kernels.plan(batch), batch.wanted)
        logits: Tensor = self.gpt(batch.tokens, batch.positions, attention_mask=None, packed_seq_params=inputs)
        return logits[0]


def _process_groups(ranks: int) -> Any:
    if ranks == 1:  # each of Megatron's groups would cost a socket and a polling thread
        return ProcessGroupCollection(tp=None, pp=None, cp=None, embd=None)
    parallel_state.initialize_model_parallel(ranks, create_gloo_process_groups=False)
    return ProcessGroupCollection.use_mpu_process_groups()


def _skeleton(shard: Shard, groups: Any) -> Any:
    """The model with no weights. Positions and the final norm are our modules' work."""
    shape = shard.whole
    config = TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        num_query_groups=shape.groups,
        kv_channels=shape.head_size,
        ffn_hidden_size=shape.mlp_width,
        tensor_model_parallel_size=shard.size,
        use_cpu_initialization=True,
        perform_initialization=False,
        cuda_graph_scope=[],  # its default draws a deprecation warning
    )
    layers = TransformerBlockSubmodules(layer_specs=[ModuleSpec(module=Layer)] * shape.layers)
    with torch.device("meta"):
        return GPTModel(
            config,
            layers,
            vocab_size=shard.architecture.vocab_size * shard.size,
            max_sequence_length=shape.context_length,
            position_embedding_type="none",
            pg_collection=groups,
        )
