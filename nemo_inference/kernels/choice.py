"""Chooses the device, the dtype and the back end, once, at load."""

import importlib
import logging
from types import ModuleType
from typing import Any

import torch

from nemo_inference.architecture import Architecture
from nemo_inference.errors import StartupError
from nemo_inference.host import usable_cores
from nemo_inference.kernels.cpu.backend import CpuKernels
from nemo_inference.kernels.interface import Kernels
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.settings import DType, KernelChoice, Settings

log = logging.getLogger(__name__)

_NOT_BUILT = (
    "the CPU kernels were not built (install a C++ compiler and Python's headers, then reinstall nemo-inference)"
)


def native_module() -> ModuleType | None:
    try:
        return importlib.import_module("nemo_inference.kernels.cpu._native")
    except ImportError:
        return None


def runnable_paths() -> list[str]:
    """The built paths that this processor can run, fastest first."""
    native = native_module()
    return [path for path, runs in native.paths().items() if runs] if native else []


class Backend:
    """The choice, made and checked before any rank starts."""

    def __init__(self, settings: Settings, stored_dtype: torch.dtype) -> None:
        self.on_gpu = settings.kernels in (KernelChoice.AUTO, KernelChoice.TORCH) and torch.cuda.is_available()
        if self.on_gpu and (gpus := torch.cuda.device_count()) < settings.tensor_parallel:
            raise StartupError(f"--tensor-parallel {settings.tensor_parallel} needs as many GPUs, and there are {gpus}")
        self.path = None if self.on_gpu else _choose_path(settings.kernels)
        self.threads = settings.threads or max(1, usable_cores() // settings.tensor_parallel)
        self.dtype = stored_dtype if settings.dtype is DType.AUTO else getattr(torch, settings.dtype)
        if self.dtype == torch.float16 and not self.on_gpu:
            log.info("float16 runs as float32 on a CPU")
            self.dtype = torch.float32

    def kernels(self, shard: Architecture, device: torch.device) -> Kernels[Any, Any]:
        if self.path and (native := native_module()):
            torch.set_num_threads(1)  # torch's idle threads spin, on the cores that ours need
            return CpuKernels(shard, self.dtype, native, self.path, self.threads)
        reason = "" if self.on_gpu or native_module() else f": {_NOT_BUILT}"
        log.warning("running on the torch back end, slowly, and answers may depend on their batch%s", reason)
        torch.set_num_threads(self.threads)
        return TorchKernels(shard, self.dtype, device)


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
