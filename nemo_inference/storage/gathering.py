"""Reads runs of bytes from files into one tensor, end to end, on several cores."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from nemo_inference.host import usable_cores
from nemo_inference.storage.files import Span

_PIECE_BYTES = 4 << 20
_MOST_THREADS = 8


def gather(spans: Sequence[Span], dtype: torch.dtype) -> Tensor:
    """Flat. NumPy makes the memory, since it asks for huge pages: filling small ones takes several times as long."""
    data, end = np.empty(sum(span.size for span in spans), np.uint8), 0
    pieces = []
    for span in spans:
        for start in range(0, span.size, _PIECE_BYTES):
            piece = span.part(start, min(_PIECE_BYTES, span.size - start))
            pieces.append((piece, data[end : (end := end + piece.size)]))
    threads = min(len(data) // _PIECE_BYTES, _MOST_THREADS, usable_cores()) if len(data) > _PIECE_BYTES else 1

    def fill(thread: int) -> None:
        for piece, place in pieces[thread * len(pieces) // threads : (thread + 1) * len(pieces) // threads]:
            piece.fill(place)

    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(fill, range(1, threads))
        fill(0)
        list(others)
    return torch.from_numpy(data).view(dtype)
