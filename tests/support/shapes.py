"""Seeded models with every option of the kernels, held in memory."""

import random

import torch

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.model.gpt import Model
from nemo_inference.query import Query, Ticket
from nemo_inference.runner.batch import to_batch
from nemo_inference.step import Row, blocks_for
from nemo_inference.storage.tensor import ALL

ACTIVATIONS = ["gelu", "gelu_tanh", "relu", "squared_relu", "silu", "gelu_sigmoid"]


def random_architecture(seed):
    """Seeds 0 to 11 give each activation, plain and gated."""
    rng = random.Random(seed)
    groups, head_size = rng.choice([1, 2, 3]), [12, 7, 64, 80, 16, 33, 128][seed % 7]
    pairs = [head_size // 2, head_size // 4, 0][seed % 3]
    return Architecture(
        layers=2,
        width=rng.choice([48, 37, 130]),
        heads=groups * rng.choice([1, 2, 3, 7]),
        groups=groups,
        head_size=head_size,
        mlp_width=rng.choice([5, 96, 171]),
        vocab_size=rng.choice([50, 301]),
        context_length=200,
        norm=rng.choice(["layer", "rms"]),
        norm_epsilon=rng.choice([1e-5, 1e-2]),
        activation=ACTIVATIONS[seed // 2 % 6],
        gated=seed % 2 == 1,
        rotary_frequencies=tuple((1000 ** -torch.linspace(0, 1, pairs)).tolist()),
        rotary_interleaved=seed % 4 >= 2,
        embedding_scale=2.5 if seed % 5 == 4 else 1.0,
        learned_positions=not pairs,
        window=rng.choice([0, 0, 1, 9, 40]),
        **{
            flag: rng.random() < 0.5
            for flag in (
                "tied_embeddings",
                "norm_plus_one",
                "query_key_norms",
                "qkv_bias",
                "projection_bias",
                "mlp_bias",
            )
        },
    )


class Held:
    def __init__(self, tensor):
        self.tensor = tensor

    def read(self, rows=ALL, columns=ALL):
        return self.tensor[rows] if self.tensor.dim() == 1 else self.tensor[rows, columns]


def random_checkpoint(shape):
    generator, tensors = torch.Generator().manual_seed(0), {}

    def add(name, size, bias, scale, offset=0):
        tensors[name + ".weight"] = Held(torch.randn(size, generator=generator) * scale + offset)
        if bias:
            tensors[name + ".bias"] = Held(torch.randn(size[0], generator=generator) * 0.3)

    def linear(name, outputs, inputs, bias=False):
        add(name, (outputs, inputs), bias, inputs**-0.5)

    def norm(name, width=shape.width):
        add(name, (width,), shape.norm == "layer", 0.2, not shape.norm_plus_one)

    for name, rows in (names.WORDS, shape.vocab_size), (names.OUTPUT, shape.vocab_size), (names.POSITIONS, 200):
        linear(name, rows, shape.width)
    norm(names.FINAL_NORM)
    for prefix in map(names.layer_prefix, range(shape.layers)):
        norm(prefix + names.ATTENTION_NORM)
        norm(prefix + names.MLP_NORM)
        norm(prefix + names.QUERY_NORM, shape.head_size)
        norm(prefix + names.KEY_NORM, shape.head_size)
        linear(prefix + names.QKV, (shape.heads + 2 * shape.groups) * shape.head_size, shape.width, shape.qkv_bias)
        linear(prefix + names.PROJECTION, shape.width, shape.heads * shape.head_size, shape.projection_bias)
        linear(prefix + names.FC1, shape.mlp_width * (1 + shape.gated), shape.width, shape.mlp_bias)
        linear(prefix + names.FC2, shape.width, shape.mlp_width, shape.mlp_bias)
    return Checkpoint(shape, None, None, frozenset(), torch.float32, tensors)


def build(kernels, checkpoint=None):
    model = Model(checkpoint or random_checkpoint(kernels.architecture), kernels)
    kernels.allocate_cache(64)
    return model


def random_prompts(shape, lengths):
    rng = random.Random(0)
    return [[rng.randrange(shape.vocab_size) for _ in range(length)] for length in lengths]


@torch.inference_mode()
def all_logits(model, prompts, rng=None, chunks=(1, 1, 2, 3, 5, 40), first_block=0):
    """Each prompt's logits at every position: in one step, or with `rng` in random chunks, company and blocks."""
    free = rng.sample(range(64), 64) if rng else list(range(64))
    blocks = [[first_block + free.pop() for _ in range(blocks_for(len(prompt)))] for prompt in prompts]
    done, logits = [0] * len(prompts), [[] for _ in prompts]
    while unfinished := [n for n, prompt in enumerate(prompts) if done[n] < len(prompt)]:
        step = []
        for n in rng.sample(unfinished, rng.randint(1, len(unfinished))) if rng else unfinished:
            stop = min(len(prompts[n]), done[n] + rng.choice(chunks)) if rng else len(prompts[n])
            query = Query(prompts[n], 1)
            step.append(Row(Ticket(0, n), query, prompts[n], done[n], stop, blocks[n], stop - done[n], False))
            done[n] = stop
        parts = model(to_batch(step, model.kernels.device)).split([row.logits for row in step])
        for row, part in zip(step, parts, strict=True):
            logits[row.ticket.id].append(part.to("cpu", copy=True))
    return [torch.cat(parts) for parts in logits]
