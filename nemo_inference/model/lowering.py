"""Lowers an architecture to programs of ops. This is the one place that says what a layer computes."""

from collections.abc import Iterator

from nemo_inference.architecture import Architecture, AttentionSpec, MlpSpec
from nemo_inference.checkpoints import names
from nemo_inference.kernels.ops import Add, AllReduce, Attention, HeadNorms, Linear, Norm, Op, Program, Select

_UPDATE = "update"  # the buffer for what a sublayer adds to the residual stream


def lower_layers(shard: Architecture, layers: range, ranks: int) -> Program:
    """One tensor-parallel rank's part of `layers`, from the residual stream to the residual stream.

    The model's last attention completes the KV cache, so only the tokens that need logits go on from there.
    """
    ops: list[Op] = []
    stream = "hidden"
    for index in layers:
        layer, prefix = shard.layers[index], names.layer_prefix(index)
        ops += *_attention(shard, layer.attention, prefix, stream), *_residual(stream, ranks)
        if index == shard.num_layers - 1:
            ops.append(Select(stream, stream := "selected"))
        ops += *_mlp(shard, layer.mlp, prefix, stream), *_residual(stream, ranks)
    return Program(tuple(ops), "hidden", stream)


def lower_output_layer(shard: Architecture) -> Program:
    """From the residual stream to this rank's part of the logits."""
    weight = names.WORDS if shard.tied_embeddings else names.OUTPUT
    ops = Norm("hidden", "normed", names.FINAL_NORM, shard.norm), Linear("normed", "logits", weight)
    return Program(ops, "hidden", "logits")


def _attention(shard: Architecture, spec: AttentionSpec, prefix: str, stream: str) -> Iterator[Op]:
    head_norms = HeadNorms(shard.norm, prefix + names.QUERY_NORM, prefix + names.KEY_NORM)
    yield Norm(stream, "normed", prefix + names.ATTENTION_NORM, shard.norm)
    yield Linear("normed", "qkv", prefix + names.QKV)
    yield Attention("qkv", "attended", spec, shard.context_length, head_norms if spec.query_key_norms else None)
    yield Linear("attended", _UPDATE, prefix + names.PROJECTION)


def _mlp(shard: Architecture, spec: MlpSpec, prefix: str, stream: str) -> Iterator[Op]:
    yield Norm(stream, "normed", prefix + names.MLP_NORM, shard.norm)
    yield Linear("normed", "intermediate", prefix + names.FC1, spec.activation, spec.gated)
    yield Linear("intermediate", _UPDATE, prefix + names.FC2)


def _residual(stream: str, ranks: int) -> Iterator[Op]:
    if ranks > 1:
        yield AllReduce(_UPDATE, _UPDATE)
    yield Add(_UPDATE, stream)
