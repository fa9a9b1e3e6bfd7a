"""Describes a loaded model."""

import math
from collections import Counter
from collections.abc import Iterator

from nemo_inference.architecture import Architecture, AttentionSpec
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.layout import Slot, slots
from nemo_inference.description import Description
from nemo_inference.host import machine_id
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.settings import Settings


def describe(settings: Settings, runner: ModelRunner) -> Description:
    ranks, kernels, shape = runner.ranks, runner.stage.model.kernels, runner.stage.model.shard.whole
    layer_weights, output_weights = shape.layer_weights, shape.vocab_size * shape.hidden_size
    attentions = [layer.attention for layer in shape.layers if layer.attention]
    windows = [it.window for it in attentions]
    routed = [
        (it.experts, it.mlp.matrix_weights(it.experts.latent_size or shape.hidden_size))
        for it in shape.layers
        if it.experts and it.mlp
    ]
    expert_weights = sum(spec.num_experts * weights for spec, weights in routed)
    sizes, held = runner.weight_sizes, runner.stage.model.weight_size
    plain_bytes = held if held > 1 else kernels.dtype.itemsize
    used = list(_multiplied(shape))
    kinds = Counter[str]()
    for slot in used:
        kinds[sizes.kind(slot) or ""] += math.prod(slot.shape) * (slot.layer is not None)
    return Description(
        kernels=kernels.name,
        device=kernels.device.type,
        dtype=str(kernels.dtype).removeprefix("torch."),
        quantize=str(settings.quantize),
        prefix_cache=settings.prefix_cache,
        speculation=settings.speculation and runner.replicas[0].draft_budget > 0,
        threads=ranks.threads,
        ranks=ranks.size,
        machine=machine_id() if ranks.on_this_machine == ranks.size else None,
        vocab_size=shape.vocab_size,
        layer_weights=layer_weights,
        output_weights=output_weights,
        weight_bytes=round((layer_weights + output_weights) * sizes.mean(used, plain_bytes)),
        attention_width=sum(it.num_heads * _multiply_adds(it) for it in attentions),
        window=max(windows, default=0) if all(windows) else 0,
        expert_bytes=round(expert_weights * sizes.mean((it for it in used if it.expert is not None), plain_bytes)),
        expert_share=sum(spec.router.top_k * weights for spec, weights in routed) / max(1, expert_weights),
        draft_model=settings.draft_model,
        weight_format=kinds.most_common(1)[0][0],
    )


def _multiplied(shape: Architecture) -> Iterator[Slot]:
    """The matrices that a token may multiply, with as many experts as it chooses."""
    output = names.WORDS if shape.tied_embeddings else names.OUTPUT
    for slot in slots(shape):
        if slot.layer is None:
            yield from [slot] * (slot.module == output)
        elif len(slot.columns) == 1:
            experts = shape.layers[slot.layer].experts
            yield from [slot] * (not experts or (slot.expert or 0) < experts.router.top_k)


def _multiply_adds(spec: AttentionSpec) -> int:
    """For one head and one position."""
    return spec.cached_values + spec.latent.kv_rank if spec.latent else 2 * spec.head_size
