"""Lowers an architecture to programs of ops. This is the one place that says what a layer computes."""

from collections.abc import Iterator
from dataclasses import replace

from nemo_inference.architecture import (
    Architecture,
    AttentionSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    MlpSpec,
    RecurrenceSpec,
    RouterSpec,
)
from nemo_inference.checkpoints import names
from nemo_inference.kernels.ops import (
    Add,
    AllReduce,
    Attention,
    CacheGroup,
    Columns,
    Combine,
    Concat,
    Gate,
    GroupedLinear,
    HeadNorms,
    Linear,
    Norm,
    Op,
    Program,
    Recurrence,
    Route,
    Scale,
    Select,
)
from nemo_inference.model.cache_groups import CacheGroups, cache_groups
from nemo_inference.model.shard import View, view
from nemo_inference.model.tp_invariance import in_segments

_UPDATE = "update"  # the buffer for this rank's part of what a sublayer adds to the residual stream
_SHARED_GATE = RouterSpec(1, "sigmoid", normalize=False)  # a router of one expert


def lower_layers(shard: Architecture, layers: range, ranks: int, rank: int = 0) -> Program:
    """One tensor-parallel rank's part of `layers`, from the residual stream to the residual stream."""
    groups = cache_groups(shard)
    ops = tuple(op for index in layers for op in _LayerLowering(shard, index, groups, ranks, rank).ops())
    program = Program(ops, "hidden", ops[-1].output)
    return in_segments(program, shard) if shard.sum_segments else program


def lower_output_layer(shard: Architecture) -> Program:
    """From the residual stream to this rank's part of the logits."""
    weight = names.WORDS if shard.tied_embeddings else names.OUTPUT
    ops: list[Op] = [Norm("hidden", "normed", names.FINAL_NORM, shard.norm), Linear("normed", "logits", weight)]
    if shard.logit_scale != 1 or shard.logit_soft_cap:
        ops.append(Scale("logits", "logits", shard.logit_scale, soft_cap=shard.logit_soft_cap))
    return Program(tuple(ops), "hidden", "logits")


class _LayerLowering:
    def __init__(self, shard: Architecture, index: int, groups: CacheGroups, ranks: int, rank: int) -> None:
        self._shard, self._ranks, self._rank = shard, ranks, rank
        self._layer: LayerSpec = shard.layers[index]
        self._prefix = names.layer_prefix(index)
        self._cache_group = CacheGroup(groups.of_layer.get(index, 0), len(groups.windows))
        self._is_last = index == shard.num_layers - 1

    def ops(self) -> Iterator[Op]:
        """The model's last attention or recurrence completes the cache, so only tokens that need logits go on."""
        layer, stream, mlp_input = self._layer, "hidden", None
        if layer.attention or layer.recurrence:
            yield from self._mixer(stream)
            if layer.parallel:
                yield self._norm(stream, mlp_input := "mlp input", names.MLP_NORM)
            yield from self._residual(_UPDATE, stream, names.POST_ATTENTION_NORM)
        if self._is_last:
            yield Select(stream, stream := "selected")
            if mlp_input:
                yield Select(mlp_input, mlp_input := "selected input")
        if layer.mlp:
            if layer.pre_norms and not mlp_input:
                yield self._norm(stream, mlp_input := "normed", names.MLP_NORM)
            yield from self._feed_forward(mlp_input or stream, stream, layer.mlp)
            yield from self._residual(_UPDATE, stream, names.POST_MLP_NORM)
        if layer.output_scale:
            yield Scale(stream, stream, weight=self._prefix + names.OUTPUT_SCALE)

    def _mixer(self, x: str) -> Iterator[Op]:
        if self._layer.pre_norms:
            yield self._norm(x, x := "normed", names.ATTENTION_NORM)
        if attention := self._layer.attention:
            yield from (
                self._latent(x, attention, attention.latent) if attention.latent else self._attention(x, attention)
            )
            yield Linear("attended", _UPDATE, self._prefix + names.PROJECTION)
        elif self._layer.recurrence:
            yield from self._recurrence(x, self._layer.recurrence)
        yield from self._all_reduce(_UPDATE)

    def _feed_forward(self, x: str, stream: str, mlp: MlpSpec) -> Iterator[Op]:
        if (experts := self._layer.experts) and experts.branch_norms:
            yield from self._branches(x, stream, experts)
        else:
            yield from self._mixture(x, experts) if experts else self._mlp(x, _UPDATE, mlp)
            yield from self._all_reduce(_UPDATE)

    def _recurrence(self, x: str, spec: RecurrenceSpec) -> Iterator[Op]:
        prefix = self._prefix
        weights = (prefix + name for name in (names.CONVOLUTION, names.DT_BIAS, names.A_LOG, names.RECURRENT_NORM))
        convolution, dt_bias, a_log, norm = weights
        skip = prefix + names.SKIP if spec.kind == "mamba2" else None
        if spec.kind == "mamba2":
            yield Linear(x, "projected", prefix + names.RECURRENT_IN)
        else:
            yield Linear(x, "heads", prefix + names.RECURRENT_IN)
            yield Linear(x, "rates", prefix + names.RECURRENT_RATES)
            runs = Columns("heads", 0, spec.start_of("beta")), Columns("rates", 0, 2 * spec.num_heads)
            yield Concat("heads", "projected", runs)
        yield Recurrence(
            "projected", "recurred", spec, convolution, dt_bias, a_log, skip, norm, self._shard.norm.epsilon
        )
        yield Linear("recurred", _UPDATE, prefix + names.RECURRENT_OUT)

    def _attention(self, x: str, spec: AttentionSpec) -> Iterator[Op]:
        prefix, qkv, head_norms = self._prefix, "qkv", None
        yield Linear(x, qkv, prefix + names.QKV)
        if spec.norms_span_heads:
            yield from self._norms_over_all_heads(qkv, qkv := "normed qkv", spec)
        elif spec.query_key_norms:
            head_norms = HeadNorms(
                self._shard.norm, prefix + names.QUERY_NORM, prefix + names.KEY_NORM, spec.value_norm
            )
        sinks = prefix + names.SINKS if spec.sinks else None
        yield Attention(qkv, "attended", spec, self._shard.context_length, head_norms, sinks, group=self._cache_group)
        if spec.output_gate:
            yield Linear(x, "gate", prefix + names.ATTENTION_GATE)
            yield Gate("gate", "attended")

    def _norms_over_all_heads(self, qkv: str, output: str, spec: AttentionSpec) -> Iterator[Op]:
        """Ranks gather their heads by an all-reduce over zeros. A key that several hold leaves the mean as it is."""
        key = spec.head_size
        query, groups, rank = spec.queries_per_kv * key, range(spec.num_kv_heads), self._rank
        step = query + 2 * key
        for name, start, size in (names.QUERY_NORM, 0, query), (names.KEY_NORM, query, key):
            before, after = (Columns(None, 0, ranks * len(groups) * size) for ranks in (rank, self._ranks - 1 - rank))
            yield Concat(qkv, "heads", (before, *(Columns(qkv, n * step + start, size) for n in groups), after))
            yield from self._all_reduce("heads")
            yield Norm("heads", name, view(self._prefix + name, View.REPEATED, self._ranks), self._shard.norm)
        runs: list[Columns] = []
        for n in groups:
            mine = rank * len(groups) + n
            runs += Columns(names.QUERY_NORM, mine * query, query), Columns(names.KEY_NORM, mine * key, key)
            runs.append(Columns(qkv, n * step + query + key, key))
        yield Concat(qkv, output, tuple(runs))

    def _latent(self, x: str, spec: AttentionSpec, latent: LatentSpec) -> Iterator[Op]:
        """Queries are projected into the latent space and the result out of it, so the cache is never expanded."""
        prefix, heads, size, rank = self._prefix, range(spec.num_heads), spec.head_size, latent.kv_rank
        rotated, plain = spec.rotary_size, size - spec.rotary_size
        if latent.query_rank:
            yield Linear(x, "down", prefix + names.QUERY_DOWN)
            yield Norm("down", "normed down", prefix + names.QUERY_NORM, latent.norm)
            yield Linear("normed down", "queries", prefix + names.QUERY_UP)
        else:
            yield Linear(x, "queries", prefix + names.QUERY)
        keys, values = (tuple(view(prefix + names.KV_UP, it, n) for n in heads) for it in (View.KEYS, View.VALUES))
        yield Concat("queries", "plain", tuple(Columns("queries", n * size, plain) for n in heads))
        yield GroupedLinear("plain", "absorbed", keys, len(heads))
        yield Linear(x, "down", prefix + names.KV_DOWN)
        yield Concat("down", "compressed", (Columns("down", 0, rank),))
        yield Norm("compressed", "latent", prefix + names.KV_NORM, latent.norm)
        queries = [(Columns("queries", n * size + plain, rotated), Columns("absorbed", n * rank, rank)) for n in heads]
        key = Columns("down", rank, rotated), Columns("latent", 0, rank)
        yield Concat("queries", "qkv", tuple(run for head in (*queries, key) for run in head))
        scale = size**-0.5 if spec.scale is None else spec.scale
        shared = replace(spec, num_kv_heads=1, head_size=rotated + rank, scale=scale, latent=None)
        yield Attention("qkv", "mixed", shared, self._shard.context_length, latent_size=rank, group=self._cache_group)
        yield GroupedLinear("mixed", "attended", values, len(heads))

    def _mlp(self, x: str, output: str, spec: MlpSpec, fc1: str = names.FC1, fc2: str = names.FC2) -> Iterator[Op]:
        yield Linear(x, "intermediate", self._prefix + fc1, spec.activation, spec.gated)
        yield Linear("intermediate", output, self._prefix + fc2)

    def _mixture(self, x: str, spec: ExpertsSpec) -> Iterator[Op]:
        if spec.latent_size:
            yield Linear(x, "latent", self._prefix + names.LATENT_DOWN)
            yield from self._experts(x, "latent", "combined", spec)
            yield Linear("combined", _UPDATE, self._prefix + names.LATENT_UP)
        else:
            yield from self._experts(x, x, _UPDATE, spec)
        if not spec.shared:
            return
        yield from self._mlp(x, shared := "shared", spec.shared, names.SHARED_FC1, names.SHARED_FC2)
        if spec.shared_gate:
            yield Linear(x, "router logits", self._prefix + names.SHARED_GATE, precise=True)
            yield Route("router logits", "routes", _SHARED_GATE, range(1))
            yield Combine(shared, shared := "gated shared", "routes")
        yield Add(shared, _UPDATE)

    def _branches(self, x: str, stream: str, spec: ExpertsSpec) -> Iterator[Op]:
        """The shared expert and the routed ones are each normed before they are added, so each has an all-reduce."""
        assert spec.shared
        yield from self._mlp(x, "branch", spec.shared, names.SHARED_FC1, names.SHARED_FC2)
        yield from self._all_reduce("branch")
        yield self._norm("branch", _UPDATE, names.POST_SHARED_NORM)
        yield self._norm(stream, "router input", names.ROUTER_NORM)
        yield Scale("router input", "router input", self._shard.hidden_size**-0.5)
        yield self._norm(stream, x, names.EXPERTS_NORM)
        yield from self._experts("router input", x, "branch", spec)
        yield from self._all_reduce("branch")
        yield self._norm("branch", "normed branch", names.POST_EXPERTS_NORM)
        yield Add("normed branch", _UPDATE)

    def _experts(self, router_input: str, x: str, output: str, spec: ExpertsSpec) -> Iterator[Op]:
        prefix, router, mlp = self._prefix, spec.router, self._layer.mlp
        assert mlp
        first = self._rank % spec.expert_parallel * spec.num_local
        local = range(first, first + spec.num_local)
        fc1, fc2 = (tuple(prefix + name.format(n) for n in local) for name in (names.EXPERT_FC1, names.EXPERT_FC2))
        bias = prefix + names.SELECTION_BIAS if router.selection_bias else None
        scales = prefix + names.EXPERT_SCALES if router.expert_scales else None
        yield Linear(router_input, "router logits", prefix + names.ROUTER, precise=True)
        yield Route("router logits", "routes", router, local, bias, scales)
        yield GroupedLinear(x, "intermediate", fc1, router.top_k, "routes", True, mlp.activation, mlp.gated)
        yield GroupedLinear("intermediate", "slots", fc2, router.top_k, "routes")
        yield Combine("slots", output, "routes")

    def _residual(self, update: str, stream: str, post_norm: str) -> Iterator[Op]:
        if self._layer.post_norms:
            yield self._norm(update, update := "normed update", post_norm)
        if self._layer.residual_scale != 1:
            yield Scale(update, update, self._layer.residual_scale)
        yield Add(update, stream)

    def _all_reduce(self, buffer: str) -> Iterator[Op]:
        if self._ranks > 1:
            yield AllReduce(buffer, buffer)

    def _norm(self, input: str, output: str, name: str) -> Norm:
        return Norm(input, output, self._prefix + name, self._shard.norm)
