"""Compiles, with no GPU, all that Llama 3 8B launches in bfloat16. Prints each kernel's name and shared memory.

Arguments: the compute capability, the processors, and the bytes of shared memory.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from nemo_inference.architecture import Architecture, AttentionSpec, LayerSpec, MlpSpec, NormSpec, RotarySpec
from nemo_inference.checkpoints.layout import slots
from nemo_inference.kernels.cuda.backend import TritonKernels
from nemo_inference.kernels.cuda.gpu import Gpu
from nemo_inference.kernels.interface import Batch
from nemo_inference.kernels.weights import Parameters, WeightStore
from nemo_inference.model.lowering import lower_layers, lower_output_layer
from nemo_inference.runner.cuda_graphs import padded_sizes

_LAYER = LayerSpec(AttentionSpec(32, 8, 128, RotarySpec((1.0,) * 64)), MlpSpec(14336, "silu", True))
LLAMA = Architecture((_LAYER,) * 2, 4096, 128_256, 8192, NormSpec("rms", 1e-5), False)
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


def compile_all(capability, processors, shared_bytes):
    triton.runtime.driver.set_active(NoDriver(capability))
    gpu = AbsentGpu(capability, processors, shared_bytes, capability >= 90)
    kernels = TritonKernels(torch.bfloat16, torch.device("meta"), gpu)
    shapes = {slot.name: slot.shape for slot in slots(LLAMA)}
    weights = WeightStore(lambda module: Parameters(empty(*shapes[module + ".weight"])))
    programs = lower_layers(LLAMA, range(1), 1), lower_output_layer(LLAMA)
    layer, head = (kernels.compile(program, weights, None) for program in programs)
    kernels.allocate_cache(10_000)
    for tokens in padded_sizes(2048):
        rows = min(tokens, 256)
        sizes = [tokens], [tokens], [rows + 1], [rows, 256], [rows]
        layer(empty(tokens, 4096), Batch(*(empty(*size, dtype=torch.int32) for size in sizes)))
        logits = head(empty(rows, 4096), None)
    kernels.sample(kernels.log_softmax(logits), empty(rows, 5, dtype=torch.float64))
    return list(COMPILED.values())


if __name__ == "__main__":
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in compile_all(*map(int, sys.argv[1:]))]))
