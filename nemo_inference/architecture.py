"""The shape of a decoder-only transformer, layer by layer, whatever format it came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import pairwise
from typing import Any, Literal

from nemo_inference.errors import StartupError

# "swigluoai" is gpt-oss's, and always gated: gelu_sigmoid(min(gate, 7)) * (clamp(up, -7, 7) + 1).
Activation = Literal["gelu", "gelu_tanh", "gelu_sigmoid", "relu", "squared_relu", "silu", "swigluoai"]

_MAX_EXPERTS = _MAX_RANKS = 4096


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["layer", "rms"]  # LayerNorm has a bias, and RMSNorm has none
    epsilon: float
    plus_one: bool = False  # it multiplies by 1 + its stored weight


@dataclass(frozen=True)
class RotarySpec:
    frequencies: tuple[float, ...] = ()  # one for each rotated pair, from a head's first channel
    interleaved: bool = False  # a pair is two neighbouring channels, not one from each half
    magnitude: float = 1.0  # multiplies the cosines and sines, as in YaRN


@dataclass(frozen=True)
class QueryScaling:
    """Multiplies a query by 1 + beta * log(1 + its position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention. Every head's keys and values are projections of one vector, which is cached.
    A head's rotated channels are its last, and all heads share that part of the key."""

    query_rank: int  # 0 if the queries are not compressed
    kv_rank: int
    value_size: int
    norm: NormSpec  # of the two compressed vectors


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
    norms_span_heads: bool = False  # the query and key norms are each over all heads at once
    value_norm: bool = False  # over each head, with no weight; only beside query and key norms
    soft_cap: float = 0.0  # a score becomes cap * tanh(score / cap); 0 is none
    sinks: bool = False  # each head has a learned score, which joins the softmax and has no value
    query_scaling: QueryScaling | None = None
    latent: LatentSpec | None = None
    output_gate: bool = False  # the heads' results are multiplied by the sigmoid of another projection of the input

    @property
    def queries_per_kv(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def rotary_size(self) -> int:
        return 2 * len(self.rotary.frequencies)

    @property
    def cached_values(self) -> int:
        """For each token."""
        return self.latent.kv_rank + self.rotary_size if self.latent else 2 * self.num_kv_heads * self.head_size

    def matrix_weights(self, hidden_size: int) -> int:
        queries = self.num_heads * self.head_size
        if not (latent := self.latent):
            return hidden_size * ((2 + self.output_gate) * queries + self.cached_values)
        values = self.num_heads * latent.value_size
        to_queries = (hidden_size + queries) * latent.query_rank or hidden_size * queries
        from_latent = latent.kv_rank * (queries - self.num_heads * self.rotary_size + values)
        return to_queries + from_latent + hidden_size * (self.cached_values + values)

    def splits_into(self, ranks: int) -> bool:
        """With more ranks than key-value heads, each of those is held by several ranks."""
        return self.num_heads % ranks == 0 and (self.num_kv_heads % ranks == 0 or ranks % self.num_kv_heads == 0)

    def shard(self, ranks: int) -> "AttentionSpec":
        return replace(self, num_heads=self.num_heads // ranks, num_kv_heads=max(1, self.num_kv_heads // ranks))


@dataclass(frozen=True)
class RecurrenceSpec:
    """A Mamba-2 or gated delta layer. Each head has a state of [key size, head size] instead of a KV cache.

    Mamba's B, C and x are its keys, queries and values, which pass through a short causal convolution first.
    """

    kind: Literal["mamba2", "gated_delta"]
    num_heads: int
    num_groups: int  # of heads that share their keys and queries
    key_size: int
    head_size: int
    conv_size: int
    conv_bias: bool = False
    bias: bool = False  # on the two projections

    def __post_init__(self) -> None:
        sizes = self.num_heads, self.num_groups, self.key_size, self.head_size, self.conv_size - 1
        if min(sizes) < 1 or self.num_heads % self.num_groups:
            raise StartupError(f"a recurrent layer cannot have these sizes: {self}")

    @property
    def columns(self) -> dict[str, int]:
        """The parts of the input projection, in Megatron's order. Keys, queries and values lie together."""
        values, keys, heads = self.num_heads * self.head_size, self.num_groups * self.key_size, self.num_heads
        if self.kind == "mamba2":
            return {"gate": values, "value": values, "key": keys, "query": keys, "dt": heads}
        return {"query": keys, "key": keys, "value": values, "gate": values, "beta": heads, "dt": heads}

    @property
    def convolved(self) -> dict[str, int]:
        return {name: size for name, size in self.columns.items() if name in ("query", "key", "value")}

    @property
    def state_values(self) -> int:
        """For each sequence: the convolution's last inputs, and the heads' states."""
        return (self.conv_size - 1) * sum(self.convolved.values()) + self.num_heads * self.key_size * self.head_size

    def start_of(self, part: str) -> int:
        return sum(list(self.columns.values())[: list(self.columns).index(part)])

    def matrix_weights(self, hidden_size: int) -> int:
        return hidden_size * (sum(self.columns.values()) + self.columns["value"])

    def splits_into(self, ranks: int) -> bool:
        return self.num_groups % ranks == 0

    def shard(self, ranks: int) -> "RecurrenceSpec":
        return replace(self, num_heads=self.num_heads // ranks, num_groups=self.num_groups // ranks)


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

    def matrix_weights(self, hidden_size: int) -> int:
        return hidden_size * (2 + self.gated) * self.intermediate_size


@dataclass(frozen=True)
class RouterSpec:
    """Chooses a token's `top_k` experts, with ties to the lower index, and weighs each by its score."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # the chosen weights are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    expert_scales: bool = False  # and by a learned factor for each expert
    bias: bool = False  # on the logits
    selection_bias: bool = False  # on sigmoid scores, for choosing but not for weighing
    # Experts come only from the `top_groups` of `groups` whose two best sigmoid scores have the largest sums.
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts. No expert has a capacity, so no token is dropped."""

    num_experts: int
    router: RouterSpec
    shared: MlpSpec | None = None  # an expert that every token takes
    shared_gate: bool = False  # its output is multiplied by the sigmoid of a learned projection
    branch_norms: bool = False  # as in Gemma 4, the router, the experts and the shared expert have norms of their own
    latent_size: int = 0  # if not 0, the experts work on a projection of this size, and their sum is projected back
    expert_parallel: int = 1  # the ranks among which whole experts are dealt; with 1, ranks split each expert

    def __post_init__(self) -> None:
        router, count = self.router, self.num_experts
        if not 0 < router.top_groups <= router.groups or count % router.groups or 1 < router.groups == count:
            raise StartupError(
                f"{count} experts cannot form {router.groups} groups, of which {router.top_groups} serve"
            )
        if not 0 < router.top_k <= count // router.groups * router.top_groups or count > _MAX_EXPERTS:
            raise StartupError(f"a router cannot choose {router.top_k} of {count} experts (the most is {_MAX_EXPERTS})")

    @property
    def num_local(self) -> int:
        """How many of the experts a rank holds."""
        return self.num_experts // self.expert_parallel

    def splits_into(self, ranks: int) -> bool:
        """Whether whole experts can be dealt among them."""
        return self.num_experts % ranks == 0

    def shard(self, ranks: int) -> "ExpertsSpec":
        """Experts that are dealt at all are dealt among all of `ranks`, so that other layouts can be sized."""
        dealt_among = ranks if self.expert_parallel > 1 else 1
        return replace(self, shared=self.shared and self.shared.shard(ranks), expert_parallel=dealt_among)


@dataclass(frozen=True)
class LayerSpec:
    """Up to two sublayers that add to the residual stream: attention or a recurrence, and then an MLP."""

    attention: AttentionSpec | None
    mlp: MlpSpec | None  # with `experts`, that of each
    experts: ExpertsSpec | None = None
    recurrence: RecurrenceSpec | None = None
    pre_norms: bool = True  # on each sublayer's input
    post_norms: bool = False  # on each sublayer's result
    parallel: bool = False  # the MLP reads the stream as it was before the attention
    residual_scale: float = 1.0  # multiplies each sublayer's result
    output_scale: bool = False  # a learned number multiplies the stream after the layer

    def splits_into(self, ranks: int) -> bool:
        parts = (
            self.attention,
            self.recurrence,
            self.experts if self._deals_experts else self.mlp,
            self.experts and self.experts.shared,
        )
        return all(part.splits_into(ranks) for part in parts if part)

    def split_sizes(self) -> str:
        """What tensor parallelism divides, in words."""
        attention, recurrence, shared = self.attention, self.recurrence, self.experts and self.experts.shared
        parts = [f"{attention.num_heads} heads, {attention.num_kv_heads} key-value heads"] if attention else []
        parts += [f"{recurrence.num_groups} groups of recurrent heads"] if recurrence else []
        return " and ".join(parts + [f"an MLP of width {it.intermediate_size}" for it in (self.mlp, shared) if it])

    def shard(self, ranks: int) -> "LayerSpec":
        experts = self.experts and self.experts.shard(ranks)
        mlp = self.mlp if self._deals_experts else self.mlp and self.mlp.shard(ranks)
        attention, recurrence = (
            self.attention and self.attention.shard(ranks),
            self.recurrence and self.recurrence.shard(ranks),
        )
        return replace(self, attention=attention, mlp=mlp, experts=experts, recurrence=recurrence)

    def matrix_weights(self, hidden_size: int) -> int:
        """Those that one token multiplies."""
        latent = self.experts.latent_size if self.experts else 0
        mlp = self.mlp.matrix_weights(latent or hidden_size) if self.mlp else 0
        if experts := self.experts:
            shared = experts.shared.matrix_weights(hidden_size) if experts.shared else 0
            mlp = experts.router.top_k * mlp + shared + (experts.num_experts + 2 * latent) * hidden_size
        return mlp + sum(part.matrix_weights(hidden_size) for part in (self.attention, self.recurrence) if part)

    @property
    def _deals_experts(self) -> bool:
        return self.experts is not None and self.experts.expert_parallel > 1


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
    logit_scale: float = 1.0
    logit_soft_cap: float = 0.0  # after the scale; 0 is none
    sum_segments: int = 0  # with --tp-invariant, those of each row-parallel sum; see `model/tp_invariance.py`

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def first_attention(self) -> AttentionSpec:
        """For a format that has room for only one. A model without any gets the smallest."""
        return next(
            (layer.attention for layer in self.layers if layer.attention), AttentionSpec(1, 1, self.hidden_size)
        )

    @property
    def first_mlp(self) -> MlpSpec:
        """Likewise."""
        return next((layer.mlp for layer in self.layers if layer.mlp), MlpSpec(1, "gelu", gated=False))

    @property
    def first_experts(self) -> ExpertsSpec | None:
        return next((layer.experts for layer in self.layers if layer.experts), None)

    @property
    def is_recurrent(self) -> bool:
        return any(layer.recurrence for layer in self.layers)

    @property
    def layer_weights(self) -> int:
        """The number of weights that one token multiplies in all layers."""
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

    def with_expert_parallel(self, ranks: int) -> "Architecture":
        counts = {layer.experts.num_experts for layer in self.layers if layer.experts}
        if not counts:
            raise StartupError("--expert-parallel needs a mixture of experts, and this model is dense")
        if uneven := next((count for count in counts if count % ranks), None):
            raise StartupError(f"--expert-parallel cannot deal {uneven} experts evenly among {ranks} ranks")
        layers = (replace(it, experts=it.experts and replace(it.experts, expert_parallel=ranks)) for it in self.layers)
        return replace(self, layers=tuple(layers))

    def tensor_parallel_sizes(self) -> list[int]:
        layers, sizes = set(self.layers), range(1, _MAX_RANKS + 1)
        return [size for size in sizes if all(layer.splits_into(size) for layer in layers)]

    def shard(self, ranks: int) -> "Architecture":
        """One tensor-parallel rank's part. The last rank's vocabulary is filled up with zeros."""
        if misfit := next((layer for layer in self.layers if not layer.splits_into(ranks)), None):
            raise StartupError(
                f"--tensor-parallel {ranks} cannot split {misfit.split_sizes()}; "
                f"the sizes that can are {', '.join(map(str, self.tensor_parallel_sizes()))}"
            )
        layers = tuple(layer.shard(ranks) for layer in self.layers)
        return replace(
            self, layers=layers, vocab_size=-(-self.vocab_size // ranks), sum_segments=self.sum_segments // ranks
        )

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
