"""Each back end as this machine can run it. Triton's kernels run on the GPU, or without one in Triton's interpreter."""

import os
from functools import partial

import numpy as np
import pytest
import torch

from nemo_inference.kernels.choice import Backend
from nemo_inference.kernels.cpu.backend import CpuKernels
from nemo_inference.kernels.cpu.built import native_module, runnable_paths

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
CPU_PATHS = ["portable", "avx2", "avx512", "avx512_bf16"]
TRITON_MARKS = [pytest.mark.gpu] if HAS_GPU else []
ON_TRITON = [pytest.param("triton", marks=TRITON_MARKS)]

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def cpu_path(request):
    """The path that is the fixture's parameter: natively where it can run, and otherwise emulated."""
    path, runnable = request.param, runnable_paths()
    assert runnable, "the CPU kernels were not built"
    if path not in runnable and "avx2" not in runnable:
        pytest.skip("this processor can neither run nor emulate the path")
    native = native_module() if path in runnable else request.getfixturevalue("emulated_module")
    return partial(CpuKernels, native=native, path=path, threads=2)


def fastest_cpu_kernels(dtype=torch.float32, threads=2):
    return CpuKernels(dtype, native_module(), runnable_paths()[0], threads)


def interpreted(kernels):
    return kernels.name == "triton" and not HAS_GPU


def triton_gpu():
    pytest.importorskip("triton", reason="Triton has wheels for Linux only")
    from nemo_inference.kernels.cuda.gpu import Gpu

    if HAS_GPU:
        return Gpu.of(DEVICE)
    from triton.runtime import interpreter

    def dot(_, a, b, sums, *options):
        """As a tensor core does it: exact products, added 16 at a time. NumPy's order follows the tile's shape."""
        left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), sums.data
        for start in range(0, len(right), 16):
            total = (total + left[:, start : start + 16] @ right[start : start + 16]).astype(np.float32)
        return interpreter.TensorHandle(total, sums.dtype.scalar)

    def splat(_, kind, scalar):
        """The interpreter's own turns the result of a comparison into integers, which are no mask."""
        return interpreter.TensorHandle(np.full(kind.shape, scalar.data.flat[0]), scalar.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.InterpreterBuilder.create_splat = splat
    return Gpu(capability=90, processors=2, shared_bytes=232_448, chains=False)


def triton_kernels(dtype):
    gpu = triton_gpu()
    from nemo_inference.kernels.cuda.backend import TritonKernels

    return TritonKernels(dtype, DEVICE, gpu)


class TritonBackend(Backend):
    def kernels(self, device, threads):
        return triton_kernels(self.dtype)
