"""Describes a loaded model."""

from nemo_inference.architecture import AttentionSpec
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
        weight_bytes=round((layer_weights + output_weights) * runner.stage.model.weight_size),
        attention_width=sum(it.num_heads * _multiply_adds(it) for it in attentions),
        window=max(windows, default=0) if all(windows) else 0,
        expert_bytes=round(expert_weights * runner.stage.model.weight_size),
        expert_share=sum(spec.router.top_k * weights for spec, weights in routed) / max(1, expert_weights),
        draft_model=settings.draft_model,
    )


def _multiply_adds(spec: AttentionSpec) -> int:
    """For one head and one position."""
    return spec.cached_values + spec.latent.kv_rank if spec.latent else 2 * spec.head_size
