"""The table of tile sizes. Nothing is tuned at run time; `scripts/gpu_check --tune` times the candidates."""

from typing import NamedTuple

import torch
from triton import cdiv

from nemo_inference.kernels.cuda.gpu import Gpu

# These three fix the order of sums, so a change to one changes the bits of every answer.
SPAN_KEYS = 256
TILE_KEYS = 64
VOCABULARY_TILE = 8192


class Tile(NamedTuple):
    """A program's share of a matrix product. None of it affects the order of a sum."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    described: bool = False  # loaded by Hopper's tensor memory accelerator


# Up to so many rows, the tiles to choose from, smallest first. The quickest of those timed on an H100.
_SIXTEEN_BIT = {
    16: [Tile(16, 32, 256, 4, 8), Tile(16, 64, 128, 4, 5)],
    0: [
        Tile(64, 32, 128, 4, 8),
        Tile(64, 64, 128, 4, 6, True),
        Tile(64, 128, 128, 4, 4, True),
        Tile(128, 128, 64, 4, 6, True),
        Tile(128, 256, 64, 8, 4, True),
    ],
}
_ONE_SHAPE = _SIXTEEN_BIT[0][1]  # narrow enough for one caller to fill half the GPU
# Widening needs registers and rules out the tensor memory accelerator. These have not been timed.
_QUANTIZED = {16: [Tile(16, 32, 128, 4, 4)], 0: [Tile(64, 32, 128, 4, 3), Tile(128, 128, 64, 8, 3)]}
_FLOAT32 = {16: [Tile(16, 32, 32, 4, 3)], 0: [Tile(64, 64, 16, 4, 3)]}


def choose_tile(gpu: Gpu, dtype: torch.dtype, rows: int, outputs: int, quantized: bool = False) -> Tile:
    """The tile with which the busiest processor loads least, since its loads are what a product waits for."""

    def loads(tile: Tile) -> int:
        waves = cdiv(cdiv(rows, tile.rows) * cdiv(outputs, tile.outputs), gpu.processors)
        return int(waves * (tile.rows + tile.outputs))

    table = _table(dtype, quantized)
    if gpu.one_tile_shape:
        return _ONE_SHAPE if table is _SIXTEEN_BIT else table[0][0]
    return min(next(tiles for most, tiles in table.items() if rows <= most or not most), key=loads)


def all_tiles(dtype: torch.dtype, quantized: bool = False) -> list[Tile]:
    return sorted({tile for tiles in _table(dtype, quantized).values() for tile in tiles})


def _table(dtype: torch.dtype, quantized: bool) -> dict[int, list[Tile]]:
    return _FLOAT32 if dtype == torch.float32 else _QUANTIZED if quantized else _SIXTEEN_BIT
