"""Times candidate tiles for each of a shape's matrices, beside the table's choice and cuBLAS."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from torch import Tensor

from gpu_check.timing import seconds
from nemo_inference.architecture import Architecture
from nemo_inference.host import usable_cores
from nemo_inference.kernels.cuda.gpu import Gpu
from nemo_inference.kernels.cuda.matmul import Matrix, multiply
from nemo_inference.kernels.cuda.tiles import Tile, choose_tile

_ROWS = 1, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048
_SIZES = [
    *((16, 16, 256, 2, 8), (16, 16, 512, 2, 4), (16, 32, 128, 4, 8), (16, 32, 256, 4, 5), (16, 32, 256, 4, 8)),
    *((16, 32, 512, 4, 3), (16, 32, 512, 4, 4), (16, 64, 128, 4, 5), (16, 64, 256, 4, 3), (16, 64, 256, 4, 5)),
    *((16, 128, 128, 4, 3), (16, 128, 128, 4, 5), (32, 32, 256, 4, 6), (32, 64, 128, 4, 5), (32, 64, 256, 4, 4)),
    *((64, 32, 128, 4, 8), (64, 32, 256, 4, 4), (64, 64, 64, 4, 6), (64, 64, 128, 4, 6), (64, 128, 64, 4, 4)),
    *((64, 128, 64, 4, 8), (64, 128, 128, 4, 4), (64, 256, 64, 4, 5), (128, 32, 128, 8, 5), (128, 64, 64, 4, 4)),
    *((128, 64, 128, 8, 4), (128, 128, 64, 4, 3), (128, 128, 64, 4, 6), (128, 128, 64, 8, 3), (128, 128, 64, 8, 6)),
    *((128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4)),
]
_CANDIDATES = [Tile(*size, described) for size in _SIZES for described in (False, True)]
_COLD_BYTES = 1 << 28  # of weights to go round, so that none is still in the L2 cache


def tune(shape: Architecture, shown: int = 4) -> Iterator[str]:
    """A line for each matrix and number of rows, with the quickest tiles. Each must give the table's bits."""
    with ProcessPoolExecutor(min(16, usable_cores()), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, _CANDIDATES))
    gpu = Gpu.of(torch.device("cuda"))
    for name, outputs, inputs, kind in _matrices(shape):
        matrices = [kind(_random(outputs, inputs)) for _ in range(1 + _COLD_BYTES // (2 * outputs * inputs))]
        for rows in (rows for rows in _ROWS if rows <= 256 or name != "logits"):
            yield f"{name}, {rows} rows: " + _race(gpu, matrices, _random(rows, inputs) / inputs**0.5, shown)


_PLAIN, _ADDING, _GATED = partial(Matrix), partial(Matrix, adds=True), partial(Matrix, activation="silu", gated=True)


def _matrices(shape: Architecture) -> Iterator[tuple[str, int, int, Callable[[Tensor], Matrix]]]:
    """Each one's name, outputs, inputs and kind."""
    attention, mlp, width = shape.first_attention, shape.first_mlp, shape.hidden_size
    yield "qkv", (attention.num_heads + 2 * attention.num_kv_heads) * attention.head_size, width, _PLAIN
    yield "projection", width, attention.num_heads * attention.head_size, _ADDING
    activated = partial(Matrix, activation=mlp.activation, gated=mlp.gated)
    yield "fc1", (1 + mlp.gated) * mlp.intermediate_size, width, activated
    yield "fc2", width, mlp.intermediate_size, _ADDING
    for spec in {layer.recurrence for layer in shape.layers if layer.recurrence}:
        yield "in_proj", sum(spec.columns.values()), width, _PLAIN
        yield "out_proj", width, spec.columns["value"], _ADDING
    yield "logits", shape.vocab_size, width, _PLAIN


def _race(gpu: Gpu, matrices: list[Matrix], x: Tensor, shown: int) -> str:
    rows, first = len(x), matrices[0]
    chosen = choose_tile(gpu, x.dtype, rows, len(first.weight))
    tiles = {chosen, *(tile for tile in _CANDIDATES if min(rows, 512) / 8 <= tile.rows <= max(16, 2 * rows))}
    expected, out = _product(gpu, first, x, chosen), _product(gpu, first, x, chosen)
    if differing := [tile for tile in tiles if not torch.equal(_product(gpu, first, x, tile), expected)]:
        raise RuntimeError(f"these tiles give other bits than {chosen}: {differing}")
    times = {tile: _microseconds(partial(multiply, gpu, x=x, out=out, tile=tile), matrices) for tile in tiles}
    cublas = _microseconds(lambda matrix: x @ matrix.weight.T, matrices)
    best = ", ".join(f"{tuple(tile)} {times[tile]:.1f}" for tile in sorted(tiles, key=times.__getitem__)[:shown])
    return f"cuBLAS (the product alone) {cublas:.1f} µs; the table's {tuple(chosen)} {times[chosen]:.1f}; best {best}"


def _microseconds(work: Callable[[Matrix], object], matrices: list[Matrix]) -> float:
    work(matrices[0])
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for matrix in matrices:
            work(matrix)
        graph.capture_end()
    return 1e6 * seconds(graph.replay, calls=4) / len(matrices)


def _product(gpu: Gpu, matrix: Matrix, x: Tensor, tile: Tile) -> Tensor:
    out = x.new_zeros(len(x), len(matrix.weight) // (1 + matrix.gated), dtype=None if matrix.gated else torch.float32)
    multiply(gpu, matrix, x, out, tile)
    return out


def _compile(tile: Tile) -> None:
    """Into Triton's cache on disk, where the parent then finds it."""
    for kind in _PLAIN, _ADDING, _GATED:
        _product(Gpu.of(torch.device("cuda")), kind(_random(512, 1024)), _random(16, 1024), tile)


def _random(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda")
