"""A tensor in a checkpoint, which is read only when it is needed."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from nemo_inference.storage.quantized import Quantized

ALL = slice(None)


class StoredTensor(Protocol):
    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor | Quantized:
        """Read this part and no more. A matrix is [outputs, inputs]; a vector has only rows."""


@dataclass(frozen=True)
class FirstRows:
    whole: StoredTensor
    count: int

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor | Quantized:
        return self.whole.read(slice(*rows.indices(self.count)[:2]), columns)
