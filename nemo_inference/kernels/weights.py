"""The weight store: one rank's weights by name, each in the format in which its back end holds it."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from nemo_inference.architecture import NormSpec
from nemo_inference.errors import StartupError
from nemo_inference.kernels.residency import ReleasedMemory, drop_pages
from nemo_inference.storage.quantized import BITS, Kind, Quantized, plain

Format = Literal["float32", "bfloat16", "float16"] | Kind


class Parameters(NamedTuple):
    """A module as the checkpoint has it: a linear layer's [outputs, inputs] or a norm's [size], and its bias."""

    weight: Tensor | Quantized
    bias: Tensor | None = None


class Weight(NamedTuple):
    """A module as a back end holds it. The order of the values in its tensors is that back end's own."""

    format: Format
    shape: tuple[int, ...]  # of the checkpoint's tensor
    data: Tensor
    scales: Tensor | None = None  # float32: what a quantised value of 1 stands for
    bias: Tensor | None = None  # float32
    group_size: int = 0  # this and the next two are as in `Quantized`
    offsets: Tensor | None = None
    order: Tensor | None = None
    handle: Any = None  # what native code knows of it


Pack = Callable[[Parameters], Weight]
Repack = Callable[[Weight, Parameters], Weight]
"""Gives a weight new values, in such a way that compiled programs see them."""


class WeightStore:
    """Reads a module when an op first asks for it, so that only one at a time is in memory unpacked."""

    def __init__(self, read: Callable[[str], Parameters]) -> None:
        self._read = read
        self._weights: dict[str, Weight] = {}
        self._repacks: dict[str, Repack] = {}
        self._refreshers: list[Callable[[], object]] = []
        self._released = ReleasedMemory()

    def load(self, name: str, pack: Pack, repack: Repack | None = None) -> Weight:
        """A module that is asked for twice, such as a tied embedding, is held once."""
        if name not in self._weights:
            self._weights[name] = pack(self._read(name))
            self._repacks[name] = repack or partial(_overwrite, pack)
        return self._weights[name]

    def derived(self, compute: Callable[[], Tensor]) -> Tensor:
        """A tensor that is computed from loaded weights, now and after each `reload`."""
        tensor = compute()
        self._refreshers.append(lambda: tensor.copy_(compute()))
        return tensor

    def reload(self, read: Callable[[str], Parameters], modules: Container[str]) -> None:
        """New values for these modules and their views, one at a time, in the memory that they have."""
        self.restore()
        for name, old in self._weights.items():
            if name.partition(":")[0] in modules:
                self._weights[name] = new = self._repacks[name](old, read(name))
                if new.data.data_ptr() != old.data.data_ptr():  # its format has changed
                    drop_pages(old.data)
        for refresh in self._refreshers:
            refresh()

    def release(self) -> None:
        """Give the weights' memory back. `restore` takes it again, and only `reload` fills it."""
        self.restore()
        self._released = ReleasedMemory(weight.data for weight in self._weights.values())

    def restore(self) -> None:
        self._released.restore()

    def stack(self, names: Sequence[str], pack: Pack) -> Weight:
        """Modules of one shape in one tensor, along a new first axis. Each is then held as a view of it."""
        stack = None
        for index, name in enumerate(names):
            parts = _tensors(weight := self.load(name, pack))
            if stack is None:
                stack = weight._replace(**{key: it.new_empty(len(names), *it.shape) for key, it in parts.items()})
            if (weight.format, weight.group_size, parts.keys()) != (
                stack.format,
                stack.group_size,
                _tensors(stack).keys(),
            ):
                raise StartupError(f"{name} is quantised otherwise than {names[0]}, and a GPU needs them alike")
            views = {key: getattr(stack, key)[index].copy_(it) for key, it in parts.items()}
            self._weights[name] = weight._replace(**views)
        assert stack is not None
        return stack

    def table(self, name: str, device: torch.device, dtype: torch.dtype) -> Weight:
        """As a plain tensor, on any back end."""
        return self.load(name, lambda parameters: dense(parameters, device, dtype))

    def norm(self, name: str, spec: NormSpec, device: torch.device) -> Weight:
        """In float32 on every back end, with the "1 +" already added."""

        def pack(norm: Parameters) -> Weight:
            scale = plain(norm.weight).to(device, torch.float32, copy=True) + float(spec.plus_one)
            return Weight("float32", tuple(scale.shape), scale, bias=_float_copy(norm.bias, device))

        return self.load(name, pack)

    def vector(self, name: str, device: torch.device) -> Tensor:
        """In float32 on every back end."""
        return self.table(name, device, torch.float32).data

    def itemsize(self, name: str) -> float:
        """The bytes of one value of a loaded weight."""
        format = self._weights[name].format
        return BITS[format] / 8 if format in BITS else int(getattr(torch, format).itemsize)


def format_of(dtype: torch.dtype) -> Format:
    return cast(Format, str(dtype).removeprefix("torch."))


def dense(parameters: Parameters, device: torch.device, dtype: torch.dtype) -> Weight:
    data = plain(parameters.weight).to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    return Weight(format_of(dtype), tuple(data.shape), data, bias=_float_copy(parameters.bias, device))


def _tensors(weight: Weight) -> dict[str, Any]:
    return {key: it for key, it in weight._asdict().items() if isinstance(it, Tensor)}


def _overwrite(pack: Pack, weight: Weight, parameters: Parameters) -> Weight:
    for old, new in zip(weight, pack(parameters), strict=True):
        if isinstance(old, Tensor) and isinstance(new, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
            old.copy_(new)
        elif isinstance(old, Tensor) or isinstance(new, Tensor) or old != new:
            raise ValueError("the new values of a weight need another format than the old")
    return weight


def _float_copy(values: Tensor | None, device: torch.device) -> Tensor | None:
    return None if values is None else values.to(device, torch.float32, copy=True)
