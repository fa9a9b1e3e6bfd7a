"""The vision tower, on rank 0's device. It runs one tile at a time, which makes it batch-invariant."""

import hashlib
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_inference.checkpoints.vision.family import Vision
from nemo_inference.images.spreading import Spreader
from nemo_inference.images.turns import Check
from nemo_inference.kernels.choice import Backend
from nemo_inference.kernels.cpu.built import native_module

_MOST_TILES = 8  # at once, on a CPU


class TileEmbeddings(NamedTuple):
    embeddings: NDArray[np.float32]
    digest: bytes


class Tower:
    def __init__(self, vision: Vision, backend: Backend, threads: int) -> None:
        self._vision = vision
        self.device = torch.device("cuda", torch.cuda.current_device()) if backend.on_gpu else torch.device("cpu")
        self._dtype = backend.dtype if backend.on_gpu else torch.float32  # torch's bfloat16 is slower on a CPU
        self._modules = vision.load(self.device, self._dtype)
        self._spreader = None  # the torch back end uses torch's own threads
        if backend.path and (native := native_module()):
            self._spreader = Spreader(native, backend.path, threads)
            self._spreader.pack(self._modules, backend.dtype)
        self._stream = torch.cuda.Stream(self.device) if backend.on_gpu else None  # so that no step waits for it
        if self._stream:
            torch.cuda.synchronize(self.device)
        self.concurrency = min(threads, _MOST_TILES) if self._spreader else 1  # callers of `embed` at once

    def embed(self, pixels: Tensor, check: Check) -> TileEmbeddings:
        with self._running(check):
            pixels = pixels.to(self.device, self._dtype, copy=True)  # BLAS may round by a buffer's alignment
            embeddings = self._vision.embed(self._modules, pixels).to("cpu", torch.float32).contiguous().numpy()
        return TileEmbeddings(embeddings, hashlib.sha256(embeddings.data).digest())

    def _running(self, check: Check) -> AbstractContextManager[object]:
        if self._stream:
            return torch.cuda.stream(self._stream)
        return self._spreader.spreading(check) if self._spreader else nullcontext()
