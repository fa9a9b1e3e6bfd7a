"""Compiles, with no GPU, all that Llama 3 8B and some rarer layers launch in bfloat16.
Prints each kernel's name and shared memory.

Arguments: the compute capability, the processors, and the bytes of shared memory.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from nemo_inference.architecture import (
    Architecture,
    AttentionSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    RotarySpec,
    RouterSpec,
)
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import slots
from nemo_inference.kernels.cuda.backend import TritonKernels
from nemo_inference.kernels.cuda.gpu import Gpu
from nemo_inference.kernels.interface import Batch
from nemo_inference.kernels.weights import WeightStore
from nemo_inference.model.lowering import lower_layers, lower_output_layer
from nemo_inference.model.shard import Shard
from nemo_inference.runner.cuda_graphs import padded_sizes
from tests.support.shapes import Held

_LAYER = LayerSpec(AttentionSpec(32, 8, 128, RotarySpec((1.0,) * 64)), MlpSpec(14336, "silu", True))
LLAMA = Architecture((_LAYER,) * 2, 4096, 128_256, 8192, NormSpec("rms", 1e-5), False)
_LATENT = AttentionSpec(16, 16, 192, RotarySpec((1.0,) * 32), latent=LatentSpec(1536, 512, 128, LLAMA.norm))
_EXPERTS = ExpertsSpec(256, RouterSpec(8, "sigmoid", selection_bias=True, groups=8, top_groups=4))
_WIDE = AttentionSpec(16, 2, 512, RotarySpec((1.0,) * 256), soft_cap=50.0, sinks=True)
_LAYERS = LayerSpec(_LATENT, MlpSpec(256, "silu", True), _EXPERTS), replace(_LAYER, attention=_WIDE), _LAYER
RARER = replace(
    LLAMA, layers=_LAYERS, logit_soft_cap=30.0
)  # an eighth of a DeepSeek-V3 layer, and Gemma 4's widest heads
COMPILED = {}


class NoDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class CompileOnly:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            compiled = self.kernel.warmup(*arguments, grid=grid, **options)
            COMPILED[compiled.hash] = compiled

        return launch


class AbsentGpu(Gpu):
    def launch(self, kernel, *arguments, **options):
        super().launch(CompileOnly(kernel), *arguments, **options)


def empty(*size, dtype=torch.float32):
    return torch.empty(size, dtype=dtype, device="meta")


def absent_tensors(shape):
    return {slot.name: Held(empty(*slot.shape)) for slot in slots(shape)}


def compile_all(capability, processors, shared_bytes):
    triton.runtime.driver.set_active(NoDriver(capability))
    gpu = AbsentGpu(capability, processors, shared_bytes, capability >= 90)
    for shape in LLAMA, RARER:
        kernels = TritonKernels(torch.bfloat16, torch.device("meta"), gpu)
        weights = WeightStore(Shard(Checkpoint(shape, None, None, None, None, absent_tensors(shape)), 0, 1).read)
        programs = lower_layers(shape, range(shape.num_layers - 1), 1), lower_output_layer(shape)
        layers, head = (kernels.compile(program, weights, None) for program in programs)
        kernels.allocate_cache(10_000)
        for tokens in padded_sizes(2048) if shape is LLAMA else [16]:
            rows = min(tokens, 256)
            sizes = [tokens], [tokens], [rows + 1], [rows, 256], [rows]
            layers(empty(tokens, 4096), Batch(*(empty(*size, dtype=torch.int32) for size in sizes)))
            logits = head(empty(rows, 4096), None)
    kernels.sample(kernels.log_softmax(logits), empty(rows, 5, dtype=torch.float64))
    return list(COMPILED.values())


if __name__ == "__main__":
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in compile_all(*map(int, sys.argv[1:]))]))
