"""Several arrays in one copy to a GPU or from it, through pinned memory, so that the host need not wait."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nemo_inference.cluster.links import Arrays

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned


class ArrayRecord:
    """Base of the dataclasses that travel between ranks and to a device, where they are flat, named arrays.
    A field is an array, None, or a dict of arrays with integer keys."""

    def arrays(self) -> dict[str, Any]:
        arrays = {}
        for name, value in vars(self).items():
            if type(value) is dict:
                for key, array in value.items():
                    arrays[f"{name}.{key}"] = array
            elif value is not None:
                arrays[name] = value
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        """Skips the arrays that are not the record's, since they share one message."""
        fields = vars(record := cls())
        for path, array in arrays.items():
            name, _, key = path.partition(".")
            if name in fields and key:
                fields[name][int(key)] = array
            elif name in fields:
                fields[name] = array
        return record


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def upload(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    if not is_gpu(device) or not arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    *starts, end = accumulate((-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()), initial=0)
    staged = torch.empty(end, dtype=torch.uint8, pin_memory=True)
    view = staged.numpy()
    for start, array in zip(starts, arrays.values(), strict=True):
        view[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    sent = staged.to(device, non_blocking=True)
    return {
        name: sent[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for start, (name, array) in zip(starts, arrays.items(), strict=True)
    }


class Download:
    """Queues the copy of int32 and float32 tensors to the host, behind the kernels that compute them."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors, self._arrived = tensors, None
        if any(is_gpu(tensor.device) for tensor in tensors.values()):
            words = torch.cat([tensor.reshape(-1).view(torch.int32) for tensor in tensors.values()])
            parts = words.to("cpu", non_blocking=True).split([tensor.numel() for tensor in tensors.values()])
            self._tensors = {
                name: part.view(tensor.dtype).view(tensor.shape)
                for part, (name, tensor) in zip(parts, tensors.items(), strict=True)
            }
            self._arrived = torch.cuda.Event(blocking=True)
            self._arrived.record()

    def wait(self) -> Arrays:
        if self._arrived:
            self._arrived.synchronize()
        return {name: tensor.numpy() for name, tensor in self._tensors.items()}
