"""Lists and reads the tensors in a Hugging Face folder's weight files: safetensors, or else torch's pickles."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nemo_inference.errors import StartupError
from nemo_inference.storage.chunks import ChunkedTensor
from nemo_inference.storage.files import Span, explained
from nemo_inference.storage.pickles import SavedTensor, load_torch

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
SAFETENSORS_FILE, PICKLE_FILE = "model.safetensors", "pytorch_model.bin"
_MOST_HEADER_MIB = 100
_INDEX = ".index.json"
READABLE = DTYPES | {  # with what quantised matrices are stored in
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_DTYPE_NAMES = {str(dtype).removeprefix("torch."): name for name, dtype in DTYPES.items()}


class Entry(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # by safetensors' names
    pickled: ChunkedTensor | None = None  # where its values lie, if the file is torch's
    span: Span | None = None  # likewise, if it is safetensors
    held: Tensor | None = None  # the values, if they are in memory and in no file

    def read(self, *index: slice) -> Tensor:
        """`index` has a slice for each of the first axes."""
        if self.held is not None:
            return self.held[index]
        if self.pickled is not None:
            return _read_part(self.pickled, index)
        # Mapped for each read: a mapped file's pages count as this process's memory until it is closed.
        # safetensors would parse the header each time, which takes minutes in all for thousands of experts.
        assert self.span
        start, dtype = self.span.start, READABLE[self.dtype]
        with explained(f"cannot read {self.name} in {self.file}"):
            octets = torch.from_file(str(self.file), False, start + self.span.size, dtype=torch.uint8)[start:]
        return (octets.clone() if start % dtype.itemsize else octets).view(dtype).view(self.shape)[index]


def weights_file(folder: Path) -> str | None:
    """The name of the folder's weights, which may be in shards that an index lists."""
    names = (SAFETENSORS_FILE, PICKLE_FILE)
    return next((name for name in names if (folder / name).exists() or (folder / (name + _INDEX)).exists()), None)


def entries(folder: Path) -> Iterator[Entry]:
    if (name := weights_file(folder)) is None:
        raise StartupError(f"{folder} holds no weights: neither {SAFETENSORS_FILE} nor {PICKLE_FILE}, nor an index")
    files, index = [folder / name], folder / (name + _INDEX)
    if not files[0].exists():
        with explained(f"{index} is not an index of weights"):
            files = [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    for path in files:
        if not path.exists():
            raise StartupError(f"{path} is missing")
        yield from (_pickled if name == PICKLE_FILE else _safetensors)(path)


def file_entries(path: Path) -> Iterator[Entry]:
    return (_safetensors if path.suffix == ".safetensors" else _pickled)(path)


def _safetensors(path: Path) -> Iterator[Entry]:
    try:
        with safe_open(path, "pt") as file:
            spans = _spans(path)
            for name in file.keys():  # noqa: SIM118 (not a dict)
                part = file.get_slice(name)
                yield Entry(path, name, tuple(part.get_shape()), part.get_dtype(), span=spans[name])
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _spans(path: Path) -> dict[str, Span]:
    """Of a file whose header safetensors has checked."""
    whole = Span.of(path)
    size = int.from_bytes(whole.part(0, 8).read(1), "little")
    header = json.loads(whole.part(8, size).read(_MOST_HEADER_MIB))
    ends = {name: it["data_offsets"] for name, it in header.items() if name != "__metadata__"}
    return {name: whole.part(8 + size + start, stop - start) for name, (start, stop) in ends.items()}


def _pickled(path: Path) -> Iterator[Entry]:
    state = load_torch(Span.of(path))
    if not isinstance(state, dict) or not all(isinstance(name, str) for name in state):
        raise StartupError(f"{path} holds no state dict")
    for name, value in dict.items(state):
        if not isinstance(value, SavedTensor):
            raise StartupError(f"{name!r} in {path} is not a plain tensor")
        with explained(f"cannot read {name} in {path}"):
            block = value.block()
        yield Entry(path, name, block.shape, _DTYPE_NAMES.get(block.dtype, block.dtype), ChunkedTensor.of(name, block))


def _read_part(tensor: ChunkedTensor, index: tuple[slice, ...]) -> Tensor:
    for axis, run in enumerate(index):
        start, stop, _ = run.indices(tensor.shape[axis])
        tensor = tensor.narrow(axis, start, max(start, stop))
    return tensor.read()[tuple(slice(None, None, run.step) for run in index)]
