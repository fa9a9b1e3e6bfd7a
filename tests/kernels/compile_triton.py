"""Compiles, with no GPU, all that one rank of a large model launches in bfloat16.
Prints each kernel's name, its shared memory, and the bytes of registers that a thread spills.

Arguments: the compute capability, the processors, the bytes of shared memory, and then for each model
SHAPE:RANKS:STEPS. STEPS is "all", one size of step, or "one-tile" for all sizes with one tile shape.
A further :FORM names one of `FORMS`, in which the matrices are then quantised. With :lora, each has an adapter.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import torch.distributed as dist
import triton
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.backends.compiler import GPUTarget

from nemo_inference.checkpoints.names import WORDS
from nemo_inference.kernels.cuda.backend import TritonKernels
from nemo_inference.kernels.cuda.gpu import Gpu
from nemo_inference.kernels.interface import Batch
from nemo_inference.kernels.weights import WeightStore
from nemo_inference.model.lowering import lower_layers, lower_output_layer
from nemo_inference.model.shard import Shard
from nemo_inference.model.tensor_parallel import TensorParallelGroup
from nemo_inference.runner.cuda_graphs import padded_sizes
from nemo_inference.storage.low_rank import LowRank
from tests.support.large_shapes import META, meta_checkpoint

COMPILED = {}


class NoDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class CompileOnly:
    def __init__(self, kernel):
        self.kernel, self.fn = kernel, kernel.fn

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            compiled = self.kernel.warmup(*arguments, grid=grid, **options)
            COMPILED[compiled.hash] = compiled

        return launch


class AbsentGpu(Gpu):
    def launch(self, kernel, *arguments, **options):
        super().launch(CompileOnly(kernel), *arguments, **options)


def empty(*size, dtype=torch.float32):
    return torch.empty(size, dtype=dtype, device=META)


def term_for(shard, name):
    outputs, inputs = shard.read(name).weight.shape
    return LowRank(empty(48, inputs), empty(outputs, 48))


def compile_model(gpu, name, ranks, steps, *options):
    adapted, form = "lora" in options, next((it for it in options if it != "lora"), None)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    shard, group = Shard(meta_checkpoint(name, 2, form), 0, ranks), TensorParallelGroup(dist.group.WORLD)
    kernels = TritonKernels(torch.bfloat16, META, replace(gpu, one_tile_shape=steps == "one-tile"))
    programs = lower_layers(shard.architecture, range(2), ranks), lower_output_layer(shard.architecture)
    layers, head = (kernels.compile(program, WeightStore(shard.read), group) for program in programs)
    kernels.allocate_cache(10_000, 100)
    for tokens in [int(steps)] if steps.isdigit() else padded_sizes(2048):
        rows = min(tokens, 256)
        batch = Batch(
            *(
                empty(*size, dtype=torch.int32)
                for size in ([tokens], [tokens], [rows + 1], [rows, 256], [rows], [rows, 4])
            )
        )
        head(layers(empty(tokens, shard.whole.hidden_size), batch), None)
    kernels.embedding(WORDS, WeightStore(shard.read))(batch.tokens)
    if adapted:
        kernels.use_adapters([kernels.pack_adapter({name: term_for(shard, name) for name in kernels.matrices})])
        adapters = empty(tokens, dtype=torch.int32)
        hidden = layers(empty(tokens, shard.whole.hidden_size), batch._replace(adapters=adapters))
        head(hidden, batch._replace(adapters=adapters[:rows]))
    kernels.sample(kernels.log_softmax(empty(4, shard.whole.vocab_size)), empty(4, 5, dtype=torch.float64))
    dist.destroy_process_group()


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


if __name__ == "__main__":
    capability, processors, shared_bytes = map(int, sys.argv[1:4])
    triton.runtime.driver.set_active(NoDriver(capability))
    for name, ranks, *rest in (model.split(":") for model in sys.argv[4:]):
        compile_model(AbsentGpu(capability, processors, shared_bytes, capability >= 90), name, int(ranks), *rest)
    print(json.dumps([(kernel.name, kernel.metadata.shared, spilled_bytes(kernel)) for kernel in COMPILED.values()]))
