"""Lists and reads the tensors in a Hugging Face folder's weight files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nemo_inference.errors import StartupError

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class Entry(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # by safetensors' names

    def read(self, *index: slice) -> Tensor:
        """`index` has a slice for each of the first axes."""
        # Opened for each read: a mapped file's pages count as this process's memory until it is closed.
        with safe_open(self.file, "pt") as file:
            part: Tensor = file.get_slice(self.name)[index] if index else file.get_tensor(self.name)
            return part


def entries(folder: Path) -> Iterator[Entry]:
    files, index = [folder / "model.safetensors"], folder / "model.safetensors.index.json"
    if not files[0].exists() and index.exists():
        try:
            files = [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        except (ValueError, KeyError) as error:
            raise StartupError(f"{index} is not an index of weights: {error}") from error
    for path in files:
        if not path.exists():
            raise StartupError(f"{path} is missing; weights are read from safetensors files only")
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    part = file.get_slice(name)
                    yield Entry(path, name, tuple(part.get_shape()), part.get_dtype())
        except (SafetensorError, OSError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error
