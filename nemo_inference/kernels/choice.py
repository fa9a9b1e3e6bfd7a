"""Chooses the device, the dtype and the back end, once, at load."""

import importlib.util
import logging

import torch
import torch.distributed as dist

from nemo_inference.cluster.launcher import assigned
from nemo_inference.errors import StartupError
from nemo_inference.kernels.cpu.backend import CpuKernels
from nemo_inference.kernels.cpu.built import native_module, runnable_paths
from nemo_inference.kernels.cuda.requirements import prepare_triton, unusable_gpu
from nemo_inference.kernels.interface import Kernels
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.settings import DType, KernelChoice, Settings

log = logging.getLogger(__name__)

_NOT_BUILT = (
    "the CPU kernels were not built (install a C++ compiler and Python's headers, then reinstall nemo-inference)"
)
_GPU_CHOICES = KernelChoice.AUTO, KernelChoice.TRITON, KernelChoice.TORCH


class Backend:
    """The choice, made and checked before any rank starts."""

    def __init__(self, settings: Settings, stored_dtype: torch.dtype) -> None:
        self.on_gpu = settings.kernels in _GPU_CHOICES and torch.cuda.is_available()
        self._obstacle = "" if settings.kernels is KernelChoice.TORCH else _obstacle(settings.kernels, self.on_gpu)
        self.triton = self.on_gpu and settings.kernels is not KernelChoice.TORCH and not self._obstacle
        self.warning = ""  # for a user who may believe that the model is on a GPU
        if settings.kernels in _GPU_CHOICES and (cause := unusable_gpu()):
            self.warning = f"running on the CPU, although this machine has an NVIDIA GPU: {cause}"
        if self.triton:
            prepare_triton()
        # A step's token budget: enough to keep the arithmetic busy, and little enough not to hold up the streams.
        self.step_tokens = 2048 if self.on_gpu else 512
        if settings.gpu_memory_fraction and not self.on_gpu:
            log.warning("--gpu-memory-fraction has no effect on a CPU")
        ranks = settings.layout.size // settings.nodes
        if self.on_gpu and not (dist.is_initialized() or assigned()) and (gpus := torch.cuda.device_count()) < ranks:
            raise StartupError(f"{settings.layout} needs {ranks} GPUs here, and there are {gpus}")
        self.path = None if self.on_gpu else _choose_path(settings.kernels)
        self.dtype = stored_dtype if settings.dtype is DType.AUTO else getattr(torch, settings.dtype)
        if self.dtype == torch.float16 and not self.on_gpu:
            log.info("float16 runs as float32 on a CPU")
            self.dtype = torch.float32

    def kernels(self, device: torch.device, threads: int) -> Kernels:
        if self.path and (native := native_module()):
            torch.set_num_threads(1)  # torch's idle threads spin, on the cores that ours need
            return CpuKernels(self.dtype, native, self.path, threads)
        if self.triton:
            from nemo_inference.kernels.cuda.backend import TritonKernels
            from nemo_inference.kernels.cuda.gpu import Gpu

            torch.set_num_threads(threads)
            return TritonKernels(self.dtype, device, Gpu.of(device))
        reason = self._obstacle and f": {self._obstacle}"
        log.warning("running on the torch back end, slowly, and answers may depend on their batch%s", reason)
        torch.set_num_threads(threads)
        return TorchKernels(self.dtype, device)


def _obstacle(choice: KernelChoice, on_gpu: bool) -> str:
    """What keeps our own kernels from running on the device, if anything."""
    if not on_gpu and choice is not KernelChoice.TRITON:
        return "" if native_module() else _NOT_BUILT
    if not on_gpu:
        obstacle = "torch finds no CUDA device" + (f": {cause}" if (cause := unusable_gpu()) else "")
    elif torch.cuda.get_device_capability(0) < (8, 0):
        obstacle = "the Triton kernels need a GPU of compute capability 8.0 or later"
    else:
        obstacle = "" if importlib.util.find_spec("triton") else "Triton is not installed"
    if obstacle and choice is KernelChoice.TRITON:
        raise StartupError(f"--kernels triton: {obstacle}")
    return obstacle


def _choose_path(choice: KernelChoice) -> str | None:
    paths = runnable_paths()
    if choice is KernelChoice.TORCH or (choice is KernelChoice.AUTO and not paths):
        return None
    if not paths:
        raise StartupError(f"--kernels {choice}: {_NOT_BUILT}")
    if choice in (KernelChoice.AUTO, KernelChoice.CPU):
        return paths[0]
    if choice not in paths:
        raise StartupError(f"--kernels {choice} cannot run here; the paths that can are {', '.join(paths)}")
    return choice.value
