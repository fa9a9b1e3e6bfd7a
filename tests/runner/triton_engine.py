"""An engine on the Triton kernels, and queries that use all that it does. As a program, it is one of two ranks."""

import json
import os
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from tests.support.backends import HAS_GPU, TritonBackend

# isort: split
from nemo_inference.checkpoints.random_weights import random_checkpoint
from nemo_inference.frontend.model import start_engine
from nemo_inference.query import LogitBias, PromptImage, Query, Sampling, Scoring
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.settings import DType, KernelChoice, Settings

CHECKPOINT = random_checkpoint("tiny")
if not HAS_GPU:
    CHECKPOINT = replace(CHECKPOINT, architecture=replace(CHECKPOINT.architecture, vocab_size=64))
VOCAB_SIZE = CHECKPOINT.architecture.vocab_size
_BIAS = LogitBias(np.array([7, 9]), np.array([6, 5.5], np.float32))
_EMBEDDINGS = np.random.default_rng(0).standard_normal((3, CHECKPOINT.architecture.hidden_size), np.float32)


class OddIds:
    @classmethod
    def masks(cls, filters):
        return np.full((len(filters), VOCAB_SIZE // 8), 0b10101010, np.uint8), [None] * len(filters)


QUERIES = [
    Query(
        [5, 6, 7, 8, 9],
        3,
        Sampling(temperature=0),
        Scoring(prompt=True, top=2),
        images=[PromptImage(2, _EMBEDDINGS, b"1")],
    ),
    Query([11], 4, Sampling(_BIAS, 1.5, 0.5, 0.5, temperature=0.7, top_k=20, top_p=0.9, seed=3), Scoring()),
    Query([12, 13], 9, Sampling(_BIAS, temperature=0), Scoring(), min_tokens=1, stop_ids=frozenset({7, 9})),
    Query([14], 2, Sampling(min_p=0.1, seed=1), Scoring(), grammar=OddIds()),
]


def make_runner(triton, checkpoint=CHECKPOINT, **layout):
    kernels = KernelChoice.AUTO if triton else KernelChoice.TORCH
    settings = Settings("tiny", dtype=DType.FLOAT32, kernels=kernels, max_batch_size=3, kv_cache_tokens=512, **layout)
    backend = TritonBackend(settings, torch.float32) if triton else None
    if triton and not HAS_GPU:
        backend.step_tokens = 4
    return settings, ModelRunner(checkpoint, settings, backend)


@contextmanager
def asking(settings, runner):
    """A function from queries to the tokens and log-probabilities of each."""
    engine = start_engine(settings, replace(CHECKPOINT, architecture=runner.stage.model.shard.whole), runner.replicas)

    def ask(queries):
        return [
            [[o.token for o in outputs if o.token is not None], [value for o in outputs for value in o.logprobs]]
            for outputs in engine.buffer.put(queries).results()
        ]

    try:
        yield ask
    finally:
        engine.stop()
        assert engine.join(60)


if __name__ == "__main__":
    rank, apart = int(sys.argv[1]), torch.cuda.device_count() > 1
    os.environ.update(LOCAL_RANK=str(rank * apart), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("nccl" if apart else "gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
    for layout in "tensor_parallel", "pipeline_parallel", "data_parallel":
        settings, runner = make_runner(triton=True, **{layout: 2})
        if rank:
            runner.follow()
        else:
            with asking(settings, runner) as ask:
                print(json.dumps([ask(QUERIES), ask(QUERIES[1:2])]))
            runner.ranks.send_stop()
        runner.close()
    dist.destroy_process_group()
