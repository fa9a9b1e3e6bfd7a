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


# Up to so many rows, the tiles to choose from, largest first.
_SIXTEEN_BIT = {
    16: [Tile(16, 64, 256, 4, 4), Tile(16, 32, 256, 4, 5)],
    64: [Tile(64, 128, 128, 4, 4), Tile(64, 32, 256, 4, 4)],
    128: [Tile(128, 128, 64, 8, 5), Tile(64, 64, 128, 4, 6)],
    0: [Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 8, 5), Tile(128, 64, 128, 4, 4)],
}
_FLOAT32 = {16: [Tile(16, 32, 32, 4, 3)], 0: [Tile(64, 64, 16, 4, 3)]}


def choose_tile(gpu: Gpu, dtype: torch.dtype, rows: int, outputs: int) -> Tile:
    """The largest tile that leaves hardly a processor idle."""
    table = _FLOAT32 if dtype == torch.float32 else _SIXTEEN_BIT
    tiles = next(tiles for most, tiles in table.items() if rows <= most or not most)
    filling = (tile for tile in tiles if cdiv(rows, tile.rows) * cdiv(outputs, tile.outputs) >= 0.9 * gpu.processors)
    return next(filling, tiles[-1])


def all_tiles(dtype: torch.dtype) -> list[Tile]:
    return sorted({tile for tiles in (_FLOAT32 if dtype == torch.float32 else _SIXTEEN_BIT).values() for tile in tiles})
