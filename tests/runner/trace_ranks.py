"""Loads a large model and runs steps on each rank in turn, with torch's fake process group, meta tensors and
stand-in graphs. Prints every rank's collectives as JSON.

Arguments: the shape, its layers (0 is all), and the tensor-parallel, pipeline and data-parallel sizes.
"""

import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_inference.kernels.cuda.backend import TritonKernels
from nemo_inference.kernels.cuda.gpu import Gpu
from nemo_inference.runner import cuda_graphs
from nemo_inference.runner.batch import EMBEDDED_AT, EMBEDDINGS, RowInputs
from nemo_inference.runner.loading import load_stage
from nemo_inference.settings import Settings
from nemo_inference.step import blocks_for
from tests.support.graphs import stand_in_gpu
from tests.support.large_shapes import META, meta_checkpoint


class IdleGpu(Gpu):
    def launch(self, *arguments, **options):
        pass


class Tracer(TorchDispatchMode):
    """Notes each collective: its name, the ranks in it, and the bytes that one rank puts in or gets."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.__name__.startswith(("item", "_local_scalar_dense")):
            return 0.0
        if op.namespace == "c10d":
            named = dict(zip((it.name for it in op._schema.arguments), arguments, strict=False))
            ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(named["process_group"]))
            if "dst" in named or "src" in named:
                name, ranks = "send", [ranks[named[end]] if end in named else dist.get_rank() for end in ("src", "dst")]
            else:
                name = op.__name__.partition(".")[0].strip("_") + (
                    f" at {named['root_rank']}" if "root_rank" in named else ""
                )
            tensor = [it for it in tree_leaves(arguments) if torch.is_tensor(it)][-1]
            self.calls.append([name, ranks, str(tensor.dtype), tensor.nbytes])
        return op(*arguments, **options or {})


def row(tokens, logits, start=0):
    return RowInputs(0, start, logits, [0] * tokens, range(blocks_for(start + tokens)))


def steps(hidden_size):
    image = {EMBEDDINGS: np.zeros((2, hidden_size), np.float32), EMBEDDED_AT: np.arange(2)}
    return {
        "one caller": ([row(1, 1, 99)], {}),
        "a full step": ([row(2045, 0), *[row(1, 1, 99)] * 3], {}),
        "more logits than a graph holds": ([row(301, 301)], {}),
        "an image, and no logits": ([row(7, 0)], image),
    }


@torch.inference_mode()
def trace(checkpoint, settings, rank):
    layout, kernels = settings.layout, TritonKernels(torch.bfloat16, META, IdleGpu(90, 132, 232_448, True))
    kernels.needs_check = False  # it reads values
    place = {"layout": layout, "size": layout.size, "rank": rank, "coordinates": layout.coordinates(rank)}
    meeting = {"barrier": lambda: None, "minimum": int, "exchange": lambda value: [value], "step": nullcontext}
    ranks = SimpleNamespace(**place, **meeting, device=META, has_nccl=True, communicator=None, on_this_machine=1)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.size)
    with Tracer() as tracer:
        stage, _ = load_stage(checkpoint, settings, kernels, ranks, 2048)
        calls = {"loading": tracer.calls}
        for name, (step, images) in steps(checkpoint.architecture.hidden_size).items():
            calls[name] = tracer.calls = []
            stage.run(step, {} if ranks.coordinates.stage else images, samples=False)
    dist.destroy_process_group()
    return calls


def main():
    name, (layers, *sizes) = sys.argv[1], map(int, sys.argv[2:])
    layout = dict(zip(("tensor_parallel", "pipeline_parallel", "data_parallel"), sizes, strict=True))
    checkpoint, settings = meta_checkpoint(name, layers or None), Settings(name, kv_cache_tokens=4096, **layout)
    with stand_in_gpu(), patch.object(cuda_graphs, "padded_sizes", lambda most: [1, most]):
        print(json.dumps([trace(checkpoint, settings, rank) for rank in range(settings.layout.size)]))
