"""All that we take from megatron-core, whose import takes seconds: a stage's module, and its process groups."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from nemo_inference.model.layers import Layers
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


def start_group(layout: Layout, kind: Literal["tp", "pp"], timeout: int) -> Any:
    """This rank's group of a kind, or None if it would be alone in it. Every rank must call this.

    Megatron's `initialize_model_parallel` makes twenty kinds, and gloo polls for each: 2% of a core, when idle.
    """
    generator = parallel_state.RankGenerator(layout.tensor, 1, layout.data, layout.pipeline, 1, RANK_ORDER)
    lists = [ranks for ranks in generator.get_ranks(kind) if len(ranks) > 1]
    groups = [(ranks, parallel_state.create_group(ranks, timedelta(seconds=timeout))) for ranks in lists]
    return next((group for ranks, group in groups if dist.get_rank() in ranks), None)


def skeleton(shard: Shard, tp_group: TensorParallelGroup, is_first: bool, is_last: bool) -> Any:
    """The stage with no weights. Positions and the final norm are our modules' work."""
    shape = shard.whole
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
            pre_process=is_first,
            post_process=is_last,
            pg_collection=ProcessGroupCollection(tp=tp_group.group, pp=None, cp=None, embd=None),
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
