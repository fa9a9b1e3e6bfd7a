"""The shape of a decoder-only transformer, layer by layer, whatever format it came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import pairwise
from typing import Any, Literal

from nemo_inference.errors import StartupError

Activation = Literal["gelu", "gelu_tanh", "gelu_sigmoid", "relu", "squared_relu", "silu"]


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["layer", "rms"]  # LayerNorm has a bias, and RMSNorm has none
    epsilon: float
    plus_one: bool = False  # it multiplies by 1 + its stored weight


@dataclass(frozen=True)
class RotarySpec:
    frequencies: tuple[float, ...] = ()  # one for each rotated pair, from a head's first channel
    interleaved: bool = False  # a pair is two neighbouring channels, not one from each half


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_size: int
    rotary: RotarySpec = field(default_factory=RotarySpec)
    window: int = 0  # how many positions a token sees, its own included; 0 is all
    scale: float | None = None  # multiplies the scores; None is 1 / sqrt(head_size)
    query_key_norms: bool = False
    qkv_bias: bool = False
    projection_bias: bool = False

    @property
    def queries_per_kv(self) -> int:
        return self.num_heads // self.num_kv_heads

    def splits_into(self, ranks: int) -> bool:
        """With more ranks than key-value heads, each of those is held by several ranks."""
        return self.num_heads % ranks == 0 and (self.num_kv_heads % ranks == 0 or ranks % self.num_kv_heads == 0)

    def shard(self, ranks: int) -> "AttentionSpec":
        return replace(self, num_heads=self.num_heads // ranks, num_kv_heads=max(1, self.num_kv_heads // ranks))


@dataclass(frozen=True)
class MlpSpec:
    intermediate_size: int
    activation: Activation
    gated: bool
    bias: bool = False

    def splits_into(self, ranks: int) -> bool:
        return self.intermediate_size % ranks == 0

    def shard(self, ranks: int) -> "MlpSpec":
        return replace(self, intermediate_size=self.intermediate_size // ranks)


@dataclass(frozen=True)
class LayerSpec:
    """Two sublayers. Each reads the residual stream through a norm, and adds its result to it."""

    attention: AttentionSpec
    mlp: MlpSpec

    def splits_into(self, ranks: int) -> bool:
        return self.attention.splits_into(ranks) and self.mlp.splits_into(ranks)

    def shard(self, ranks: int) -> "LayerSpec":
        return LayerSpec(self.attention.shard(ranks), self.mlp.shard(ranks))

    def matrix_weights(self, hidden_size: int) -> int:
        attention, mlp = self.attention, self.mlp
        heads = 2 * (attention.num_heads + attention.num_kv_heads)
        return hidden_size * (heads * attention.head_size + (2 + mlp.gated) * mlp.intermediate_size)


@dataclass(frozen=True)
class Architecture:
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int  # ids that the tokenizer really has; a checkpoint may hold more rows
    context_length: int
    norm: NormSpec
    tied_embeddings: bool
    embedding_scale: float = 1.0  # multiplies the sum of a token's and its position's embedding
    learned_positions: bool = False

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def layer_weights(self) -> int:
        """The number of weights in the matrices of all layers."""
        return sum(layer.matrix_weights(self.hidden_size) for layer in self.layers)

    def options(self) -> dict[str, Any]:
        """Every option by its dotted name, such as "attention.window". One that differs by layer is a list."""
        options: dict[str, Any] = {"num_layers": self.num_layers, **dict(_flattened(self))}
        layers = [dict(_flattened(layer)) for layer in options.pop("layers")]
        for name in dict.fromkeys(name for layer in layers for name in layer):
            values = [layer.get(name) for layer in layers]
            options[name] = values[0] if len(set(values)) == 1 else values
        return options

    def differences(self, other: "Architecture") -> list[str]:
        """The names of the options that differ."""
        mine, theirs = self.options(), other.options()
        return [name for name in mine | theirs if mine.get(name) != theirs.get(name)]

    def tensor_parallel_sizes(self) -> list[int]:
        layers, sizes = set(self.layers), range(1, self.layers[0].attention.num_heads + 1)
        return [size for size in sizes if all(layer.splits_into(size) for layer in layers)]

    def shard(self, ranks: int) -> "Architecture":
        """One tensor-parallel rank's part. The last rank's vocabulary is filled up with zeros."""
        if misfit := next((layer for layer in self.layers if not layer.splits_into(ranks)), None):
            raise StartupError(
                f"--tensor-parallel {ranks} cannot split {misfit.attention.num_heads} heads, "
                f"{misfit.attention.num_kv_heads} key-value heads and an MLP of width {misfit.mlp.intermediate_size}; "
                f"the sizes that can are {', '.join(map(str, self.tensor_parallel_sizes()))}"
            )
        layers = tuple(layer.shard(ranks) for layer in self.layers)
        return replace(self, layers=layers, vocab_size=-(-self.vocab_size // ranks))

    def stages(self, count: int) -> list[range]:
        """Each pipeline stage's layers. The last stage has the fewest, because it also computes the logits."""
        layers = self.num_layers
        if count > layers:
            raise StartupError(f"--pipeline-parallel {count} needs as many layers, and the model has {layers}")
        if count == 1:
            return [range(layers)]
        # The output layer's cost, in average layers. It counts half, since prefill tokens need no logits.
        logits = self.vocab_size * self.hidden_size * layers // (2 * self.layer_weights)
        last = max(1, (layers + logits) // count - logits)
        size, spare = divmod(layers - last, count - 1)
        starts = [stage * size + min(stage, spare) for stage in range(count)]
        return [range(*ends) for ends in pairwise([*starts, layers])]


def _flattened(spec: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name in (it.name for it in fields(spec)):
        if is_dataclass(value := getattr(spec, name)):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
