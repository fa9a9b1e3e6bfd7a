"""Describes a loaded model."""

from nemo_inference.description import Description
from nemo_inference.host import machine_id
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.settings import Settings


def describe(settings: Settings, runner: ModelRunner) -> Description:
    ranks, kernels, shape = runner.ranks, runner.stage.model.kernels, runner.stage.model.shard.whole
    layer_weights = shape.layers * shape.layer_weights
    output_weights = shape.vocab_size * shape.width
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
        weight_bytes=(layer_weights + output_weights) * kernels.weight_size,
        attention_width=2 * shape.layers * shape.heads * shape.head_size,
        window=shape.window,
    )
