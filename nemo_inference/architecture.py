"""The shape of a decoder-only transformer, whatever format it came from."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from nemo_inference.errors import StartupError

Activation = Literal["gelu", "gelu_tanh", "gelu_sigmoid", "relu", "squared_relu", "silu"]


@dataclass(frozen=True)
class Architecture:
    layers: int
    width: int
    heads: int
    groups: int  # key-value heads
    head_size: int
    mlp_width: int
    vocab_size: int  # ids that the tokenizer really has; a checkpoint may hold more rows
    context_length: int
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    activation: Activation
    gated: bool
    tied_embeddings: bool
    norm_plus_one: bool = False  # a norm multiplies by 1 + its stored weight
    query_key_norms: bool = False
    qkv_bias: bool = False
    projection_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0  # multiplies the sum of a word's and its position's embedding
    learned_positions: bool = False
    rotary_frequencies: tuple[float, ...] = ()  # one for each rotated pair, from a head's first channel
    rotary_interleaved: bool = False  # a pair is two neighbours, not one channel from each half
    window: int = 0  # how many positions a token sees, its own included; 0 is all

    @property
    def num_layers(self) -> int:
        return self.layers

    @property
    def layer_weights(self) -> int:
        """In the matrices of one layer."""
        return self.width * (2 * (self.heads + self.groups) * self.head_size + (2 + self.gated) * self.mlp_width)

    def tensor_parallel_sizes(self) -> list[int]:
        """With more ranks than key-value heads, each of those is held by several ranks."""
        sizes = (size for size in range(1, self.heads + 1) if self.heads % size == 0 == self.mlp_width % size)
        return [size for size in sizes if self.groups % size == 0 or size % self.groups == 0]

    def shard(self, ranks: int) -> "Architecture":
        """One tensor-parallel rank's part. The last rank's vocabulary is filled up with zeros."""
        if ranks not in (sizes := self.tensor_parallel_sizes()):
            raise StartupError(
                f"--tensor-parallel {ranks} cannot split {self.heads} heads, {self.groups} key-value heads and "
                f"an MLP of width {self.mlp_width}; the sizes that can are {', '.join(map(str, sizes))}"
            )
        return replace(
            self,
            heads=self.heads // ranks,
            groups=max(1, self.groups // ranks),
            mlp_width=self.mlp_width // ranks,
            vocab_size=-(-self.vocab_size // ranks),
        )

    def stages(self, count: int) -> list[range]:
        """Each pipeline stage's layers. The last has the fewest, because it also has the logits."""
        if count > self.layers:
            raise StartupError(f"--pipeline-parallel {count} needs as many layers, and the model has {self.layers}")
        if count == 1:
            return [range(self.layers)]
        # Their cost in layers, and by half, since a prompt's tokens need none.
        logits = self.vocab_size * self.width // (2 * self.layer_weights)
        last = max(1, (self.layers + logits) // count - logits)
        size, spare = divmod(self.layers - last, count - 1)
        starts = [stage * size + min(stage, spare) for stage in range(count)]
        return [range(*ends) for ends in pairwise([*starts, self.layers])]
