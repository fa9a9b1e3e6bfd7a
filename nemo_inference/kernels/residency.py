"""Gives the memory of tensors back to their device, while the tensors, and all that refer to them, stay."""

import ctypes
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor


class ReleasedMemory:
    """The tensors' values are lost. They must not be used before `restore`, after which their addresses may differ."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._sizes: list[tuple[torch.UntypedStorage, int]] = []
        for tensor in tensors:
            if not (storage := tensor.untyped_storage()).resizable():  # native code has its address
                drop_pages(tensor)
            elif size := storage.nbytes():
                self._sizes.append((storage, size))
                storage.resize_(0)

    def restore(self) -> None:
        """If memory runs out, a later call goes on from there."""
        while self._sizes:
            storage, size = self._sizes[-1]
            storage.resize_(size)
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
            self._sizes.pop()


def drop_pages(tensor: Tensor) -> None:
    """The whole pages of a contiguous tensor on the host take up no memory until they are next written."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    if (size := (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
