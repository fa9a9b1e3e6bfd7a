"""Chooses how the C++ kernels store a matrix (csrc/matrix.h), and has them pack it, on huge pages."""

import math
import mmap
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_inference.kernels.weights import Format, Parameters, Weight, format_of
from nemo_inference.storage.quantized import Quantized

_ARENA_WORDS = 64 << 20
LINE_WORDS = 16


def lazy_words(count: int) -> Tensor:
    """Int32 zeros that take up memory only once they are written."""
    memory = mmap.mmap(-1, 4 * count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # huge pages only help, and not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.int32)


class _Source(NamedTuple):
    """A matrix as the native packer reads it. A weight's scale is its group's times its row's."""

    format: Format
    values: Tensor
    row_scales: Tensor | None = None
    order: Tensor | None = None
    group_size: int = 0
    scales: Tensor | None = None
    offsets: Tensor | None = None


class Packer:
    """Matrices lie end to end in the order of packing, so fetching past one's end fetches the next."""

    def __init__(self, native: ModuleType, path: str, dtype: torch.dtype, machine: Any = None) -> None:
        self._native, self._dtype = native, dtype
        self._machine = machine or native.Machine(path, 1)
        self._compresses = path != "portable"  # with narrow vectors, unpacking 12 bits costs more than it saves
        self._arena = torch.empty(0, dtype=torch.int32)

    def pack(self, parameters: Parameters, gated: bool = False) -> Weight:
        return self._pack(self._native.Weights(), None, parameters, gated)

    def repack(self, weight: Weight, parameters: Parameters) -> Weight:
        """Give a packed weight new values, which compiled programs see. Those of one format reuse its memory."""
        return self._pack(weight.handle, weight.data, parameters, weight.handle.gated)

    def matrix(self, weight: Weight, activation: str | None = None) -> Any:
        """The native `Matrix` that multiplies by a packed weight."""
        return self._native.Matrix(weight.handle, getattr(self._native.Activation, activation or "none"))

    def _pack(self, handle: Any, words: Tensor | None, parameters: Parameters, gated: bool) -> Weight:
        weight, bias = parameters
        source = _quantized(weight) if isinstance(weight, Quantized) else self._plain(weight)
        storage = "packed12" if source.format == "bfloat16" and self._compresses else source.format
        layout = self._native.Layout(
            self._machine,
            getattr(self._native.Storage, storage),
            self._dtype == torch.bfloat16,
            *weight.shape,
            gated,
            source.group_size,
            half_scales=source.scales is not None and source.scales.dtype == torch.float16,
            has_offsets=source.offsets is not None,
        )
        if words is None or len(words) != layout.words:
            words = self._allocate(layout.words)
        values = source.values.detach().cpu()
        if values.stride(1) != 1:
            values = values.clone(memory_format=torch.contiguous_format)
        vectors = source.scales, source.offsets, source.row_scales, None if bias is None else bias.float(), source.order
        arrays = (None if it is None else it.detach().cpu().contiguous().numpy() for it in vectors)
        self._machine.pack(handle, layout, words.numpy(), values.view(torch.uint8).numpy(), *arrays)
        return Weight(source.format, tuple(weight.shape), words, handle=handle)

    def _plain(self, weight: Tensor) -> _Source:
        # Weights that were saved in bfloat16 stay so in a float32 model: the same bits, from fewer bytes.
        held = weight.dtype if weight.dtype == torch.bfloat16 else self._dtype
        is_ready = weight.dtype == torch.float32  # which the packer rounds, if it must
        return _Source(format_of(held), weight if is_ready else weight.to(held))

    def _allocate(self, count: int) -> Tensor:
        if len(self._arena) < count:
            self._arena = lazy_words(max(count, _ARENA_WORDS))
        words, self._arena = self._arena[:count], self._arena[count + -count % LINE_WORDS :]
        return words


def _quantized(weight: Quantized) -> _Source:
    """Groups are cut to a size that divides a chunk, and their scales are held in 16 bits where that loses nothing."""
    inputs, chunk = weight.shape[1], 128 if weight.kind == "fp8" else 256
    scales, offsets = weight.scales / (2 if weight.kind == "fp4" else 1), weight.offsets  # the kernels double an fp4
    if scales.shape[1] == 1 and offsets is None:
        return _Source(weight.kind, weight.codes, scales[:, 0], weight.order)
    size = chunk if scales.shape[1] == 1 else math.gcd(weight.group_size, chunk)
    if size != weight.group_size:
        groups = torch.arange(0, inputs, size) // weight.group_size
        scales, offsets = scales[:, groups], None if offsets is None else offsets[:, groups]
    # A power of two that brings each row's largest scale near the top of float16's range.
    exponents = (scales.abs().amax(1, keepdim=True).frexp().exponent - 15).clamp(-60, 60)
    row_scales = torch.ldexp(torch.ones(exponents.shape), exponents)
    scales, offsets = scales / row_scales, None if offsets is None else offsets / row_scales
    if torch.equal((halves := scales.half()).float(), scales) and halves.isfinite().all():
        scales = halves
    return _Source(weight.kind, weight.codes, row_scales[:, 0], weight.order, size, scales, offsets)
