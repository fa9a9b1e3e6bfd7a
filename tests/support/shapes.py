"""Seeded models with every option of the kernels, held in memory."""

import random
from dataclasses import replace
from itertools import cycle, islice

import torch

from nemo_inference.architecture import (
    Architecture,
    AttentionSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    QueryScaling,
    RecurrenceSpec,
    RotarySpec,
    RouterSpec,
)
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import slots
from nemo_inference.model.cache_groups import cache_groups
from nemo_inference.model.gpt import Model
from nemo_inference.query import Query, Ticket
from nemo_inference.runner.batch import to_batch
from nemo_inference.step import NO_STATE, Row, StateSlots, blocks_for
from nemo_inference.storage.tensor import ALL

ACTIVATIONS = ["gelu", "gelu_tanh", "relu", "squared_relu", "silu", "gelu_sigmoid"]


def random_architecture(seed, **changes):
    """Seeds 0 to 11 give each activation, plain and gated. With an odd seed, the two layers differ.
    From seed 12 on, they also have experts, latent attention and the rarer options.
    From seed 24 on, they have recurrent layers."""
    rng = random.Random(seed)
    first = random_layer(rng, seed)
    shape = Architecture(
        layers=(first, random_layer(rng, seed + 2) if seed % 2 else first),
        hidden_size=rng.choice([48, 37, 130]),
        vocab_size=rng.choice([50, 301]),
        context_length=200,
        norm=NormSpec(rng.choice(["layer", "rms"]), rng.choice([1e-5, 1e-2]), rng.random() < 0.5),
        tied_embeddings=rng.random() < 0.5,
        embedding_scale=2.5 if seed % 5 == 4 else 1.0,
        learned_positions=not first.attention.rotary.frequencies,
    )
    if seed >= 12:
        shape = replace(shape, norm=replace(shape.norm, kind="rms")) if seed % 2 else shape  # as a value norm is
        layers = tuple(with_rarer_options(layer, rng, seed) for layer in shape.layers)
        shape = replace(shape, layers=layers, logit_scale=rng.choice([1, 0.5]), logit_soft_cap=rng.choice([0, 2.0]))
    if seed >= 24:
        recurrent = LayerSpec(None, first.mlp if seed % 3 else None, recurrence=random_recurrence(rng, seed))
        shape = replace(
            shape, layers=(recurrent, LayerSpec(replace(first.attention, output_gate=True), None), recurrent)
        )
    return changed(shape, **changes)


def random_recurrence(rng, seed):
    groups, sizes = rng.choice([1, 2]), (rng.choice([5, 16]), [7, 80, 16][seed // 2 % 3], rng.choice([2, 4]))
    return RecurrenceSpec(
        "mamba2" if seed % 2 else "gated_delta",
        groups * rng.choice([1, 3]),
        groups,
        *sizes,
        *rng.choices([False, True], k=2),
    )


def random_layer(rng, seed):
    kv_heads, head_size = rng.choice([1, 2, 3]), [12, 7, 64, 80, 16, 33, 128][seed % 7]
    pairs = [head_size // 2, head_size // 4, 0][seed % 3]
    attention = AttentionSpec(
        kv_heads * rng.choice([1, 2, 3, 7]),
        kv_heads,
        head_size,
        RotarySpec(tuple((1000 ** -torch.linspace(0, 1, pairs)).tolist()), interleaved=seed % 4 >= 2),
        window=rng.choice([0, 0, 1, 9, 40]),
        scale=rng.choice([None, None, 0.07]),
        **{flag: rng.random() < 0.5 for flag in ("query_key_norms", "qkv_bias", "projection_bias")},
    )
    mlp = MlpSpec(rng.choice([5, 96, 171]), ACTIVATIONS[seed // 2 % 6], seed % 2 == 1, rng.random() < 0.5)
    return LayerSpec(attention, mlp)


def with_rarer_options(layer, rng, seed):
    def coin():
        return rng.random() < 0.5

    attention = replace(
        layer.attention,
        rotary=replace(layer.attention.rotary, magnitude=rng.choice([1, 1.3])),
        soft_cap=rng.choice([0, 1.5]),
        query_scaling=rng.choice([None, QueryScaling(0.3, 5)]),
    )
    if seed % 3 == 1:
        latent = LatentSpec(rng.choice([0, 21]), rng.choice([9, 40]), rng.choice([6, 33]), NormSpec("rms", 1e-3))
        attention = replace(attention, num_kv_heads=attention.num_heads, query_key_norms=False, latent=latent)
        attention = replace(attention, head_size=attention.head_size + 1)  # some channels are not rotated
    else:
        spans = attention.query_key_norms and seed % 4 == 2
        attention = replace(
            attention,
            sinks=coin(),
            norms_span_heads=spans,
            value_norm=attention.query_key_norms and not spans and seed % 2 == 1,
        )
    groups, top_groups = [(1, 1), (3, 2), (2, 1)][seed // 2 % 3]
    sigmoid = groups > 1 or coin()
    router = RouterSpec(
        rng.choice([1, 3]),
        "sigmoid" if sigmoid else "softmax",
        coin(),
        rng.choice([1, 2.5]),
        coin(),
        coin(),
        sigmoid and coin(),
        groups,
        top_groups,
    )
    shared = replace(layer.mlp, intermediate_size=18) if seed % 4 else None
    experts = ExpertsSpec(rng.choice([6, 18]), router, shared, shared_gate=seed % 4 == 1, branch_norms=seed % 4 == 2)
    mlp = replace(layer.mlp, activation="swigluoai") if seed % 6 == 3 else layer.mlp
    pre_norms = seed % 5 != 0 or experts.branch_norms
    placing = {"pre_norms": pre_norms, "post_norms": coin() or not pre_norms, "parallel": pre_norms and seed % 4 == 3}
    return LayerSpec(
        attention,
        mlp,
        experts if seed % 7 else None,
        **placing,
        residual_scale=rng.choice([1, 0.4]),
        output_scale=coin(),
    )


def changed(shape, num_layers=None, attention=None, mlp=None, **changes):
    """`attention` and `mlp` are changes to the spec of each layer."""
    layers = [
        replace(
            it,
            attention=it.attention and replace(it.attention, **attention or {}),
            mlp=it.mlp and replace(it.mlp, **mlp or {}),
        )
        for it in islice(cycle(shape.layers), num_layers or shape.num_layers)
    ]
    return replace(shape, layers=tuple(layers), **changes)


class Held:
    def __init__(self, tensor):
        self.tensor = tensor

    def read(self, rows=ALL, columns=ALL):
        return self.tensor[rows] if self.tensor.dim() == 1 else self.tensor[rows, columns]


def random_checkpoint(shape):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for slot in slots(shape):
        values = torch.randn(slot.shape, generator=generator)
        if slot.columns:
            values *= slot.columns[0] ** -0.5
        elif slot.ending == ".bias":
            values *= 0.3
        else:
            values = values * 0.2 + (not shape.norm.plus_one)
        tensors[slot.name] = Held(values)
    return Checkpoint(shape, None, None, frozenset(), torch.float32, tensors)


def build(kernels, source):
    """`source` is a checkpoint, or an architecture that gets random weights."""
    model = Model(random_checkpoint(source) if isinstance(source, Architecture) else source, kernels)
    kernels.allocate_cache(64 * len(cache_groups(model.shard.whole).windows), states=16)
    return model


def random_prompts(shape, lengths):
    rng = random.Random(0)
    return [[rng.randrange(shape.vocab_size) for _ in range(length)] for length in lengths]


@torch.inference_mode()
def all_logits(model, prompts, rng=None, chunks=(1, 1, 2, 3, 5, 40), first_block=0):
    """Each prompt's logits at every position: in one step, or with `rng` in random chunks, company and blocks."""
    groups, slots = len(cache_groups(model.shard.whole).windows), [NO_STATE] * len(prompts)
    free = rng.sample(range(64 * groups), 64 * groups) if rng else list(range(64 * groups))
    blocks = [[first_block + free.pop() for _ in range(blocks_for(len(prompt)) * groups)] for prompt in prompts]
    done, logits = [0] * len(prompts), [[] for _ in prompts]
    while unfinished := [n for n, prompt in enumerate(prompts) if done[n] < len(prompt)]:
        step = []
        for n in rng.sample(unfinished, rng.randint(1, len(unfinished))) if rng else unfinished:
            stop = min(len(prompts[n]), done[n] + rng.choice(chunks)) if rng else len(prompts[n])
            query = Query(prompts[n], 1)
            step.append(Row(Ticket(0, n), query, prompts[n], done[n], stop, blocks[n], stop - done[n], False))
            if model.shard.whole.is_recurrent:  # with `rng`, the next chunk may start from a snapshot
                snapshot = 2 * n + 1 if rng and slots[n] != 2 * n + 1 and rng.random() < 0.5 else NO_STATE
                step[-1].state, slots[n] = StateSlots(slots[n], 2 * n, snapshot, stop), max(2 * n, snapshot)
            done[n] = stop
        parts = model(to_batch(step, model.kernels.device)).split([row.logits for row in step])
        for row, part in zip(step, parts, strict=True):
            logits[row.ticket.id].append(part.to("cpu", copy=True))
    return [torch.cat(parts) for parts in logits]
