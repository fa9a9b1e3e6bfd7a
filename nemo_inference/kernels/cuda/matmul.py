"""Matrix products, with the bias, the activation and the residual fused.

Each output is one chain of additions, from the first input to the last, in the tensor cores' steps of
16. No sum is split, so a tile's shape changes no bit: few rows fill the GPU with narrow tiles instead.
A quantised matrix is widened to the inputs' dtype a tile at a time, and then multiplied as a plain one is.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nemo_inference.kernels.cuda import quantized
from nemo_inference.kernels.cuda.gpu import Gpu, take_turn
from nemo_inference.kernels.cuda.quantized import widen
from nemo_inference.kernels.cuda.tiles import Tile, choose_tile
from nemo_inference.kernels.weights import Weight


class Matrix(NamedTuple):
    weight: Tensor  # [outputs, inputs]; if gated, each gate's row is followed by its up's
    bias: Tensor | None = None
    activation: str = "none"
    gated: bool = False
    adds: bool = False  # to what the result's tensor holds
    packed: Weight | None = None  # if it is quantised; `weight` is then its codes

    @classmethod
    def of(cls, held: Weight, activation: str | None, gated: bool, adds: bool = False) -> "Matrix":
        return cls(held.data, held.bias, activation or "none", gated, adds, None if held.scales is None else held)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.weight.shape[:-1], self.packed.shape[-1]) if self.packed else self.weight.shape


def multiply(gpu: Gpu, matrix: Matrix, x: Tensor, out: Tensor, tile: Tile | None = None) -> None:
    rows, (outputs, inputs) = len(x), matrix.shape
    if not rows:
        return
    if matrix.packed and matrix.packed.order is not None:
        x = x.index_select(1, matrix.packed.order)
    tile = tile or choose_tile(gpu, x.dtype, rows, outputs, matrix.packed is not None)
    described = tile.described and gpu.capability >= 90 and inputs * x.itemsize % 16 == 0
    gpu.launch(
        _multiply,
        triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs),
        TensorDescriptor.from_tensor(x, [tile.rows, tile.inputs]) if described else x,
        TensorDescriptor.from_tensor(matrix.weight, [tile.outputs, tile.inputs]) if described else matrix.weight,
        matrix.bias,
        out,
        rows,
        outputs,
        inputs,
        **quantized.arguments(matrix.packed),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        INPUTS=tile.inputs,
        DESCRIBED=described,
        RAGGED=inputs % tile.inputs != 0,
        ACTIVATION=matrix.activation,
        GATED=matrix.gated,
        ADDS=matrix.adds,
        num_warps=tile.warps,
        num_stages=gpu.stages(tile.stages, (tile.rows + tile.outputs) * tile.inputs * x.itemsize),
    )


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DESCRIBED: tl.constexpr,
    RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # Programs go down bands of eight tiles, so that those that run together share their loads in the L2 cache.
    band_programs = 8 * tl.cdiv(outputs, OUTPUTS)
    band, place = tl.program_id(0) // band_programs, tl.program_id(0) % band_programs
    height = tl.minimum(8, tl.cdiv(rows, ROWS) - 8 * band)
    first_row, first_output = (8 * band + place % height) * ROWS, place // height * OUTPUTS
    row, output = first_row + tl.arange(0, ROWS), first_output + tl.arange(0, OUTPUTS)
    take_turn(CHAINED)

    sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
    if KIND != "":
        channel, output = tl.arange(0, INPUTS)[None, :], tl.minimum(output, outputs - 1).to(tl.int64)
        x += row.to(tl.int64)[:, None] * inputs + channel
        for start in range(0, inputs, INPUTS):
            left = tl.load(x + start, (row < rows)[:, None] & (channel < inputs - start), 0.0)
            right = widen(weight, scales, offsets, output, start, inputs, KIND, GROUP, INPUTS)
            sums = tl.dot(left, right.to(left.dtype).T, sums, "ieee")
    elif DESCRIBED:
        for start in range(0, inputs, INPUTS):
            sums = tl.dot(x.load([first_row, start]), weight.load([first_output, start]).T, sums, "ieee")
    else:
        channel = tl.arange(0, INPUTS)[None, :]
        x += row.to(tl.int64)[:, None] * inputs + channel
        weight += tl.minimum(output, outputs - 1).to(tl.int64)[:, None] * inputs + channel
        for start in range(0, inputs, INPUTS):
            if RAGGED:
                left = tl.load(x + start, (row < rows)[:, None] & (channel < inputs - start), 0.0)
                right = tl.load(weight + start, channel < inputs - start, 0.0)
            else:
                left, right = tl.load(x + start, (row < rows)[:, None], 0.0), tl.load(weight + start)
            sums = tl.dot(left, right.T, sums, "ieee")

    finish(sums, bias, out, row, rows, first_output, outputs, ACTIVATION, GATED, ADDS)


@triton.jit
def finish(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    first_output: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """Applies the bias and the activation to a tile of sums, and stores those of its rows that are below `rows`."""
    ROWS: tl.constexpr = sums.shape[0]
    OUTPUTS: tl.constexpr = sums.shape[1]
    if bias is not None:
        output = first_output + tl.arange(0, OUTPUTS)
        sums += tl.load(bias + output, output < outputs)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (ROWS, OUTPUTS // 2, 2)))
        if ACTIVATION == "swigluoai":
            gate, up = tl.where(gate > 7, 7.0, gate), tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up)) + 1
        _store(out, _activate(gate, ACTIVATION) * up, row, rows, first_output // 2, outputs // 2, ADDS)
    else:
        _store(out, _activate(sums, ACTIVATION), row, rows, first_output, outputs, ADDS)


@triton.jit
def _store(
    out: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    ADDS: tl.constexpr,
) -> None:
    HALF: tl.constexpr = values.shape[1] // 2
    if values.shape[0] * HALF >= 8192:  # a half at a time, or the registers would spill
        left, right = tl.split(tl.permute(tl.reshape(values, (values.shape[0], 2, HALF)), (0, 2, 1)))
        _store(out, left, row, rows, first, width, ADDS)
        _store(out, right, row, rows, first + HALF, width, ADDS)
    else:
        column = first + tl.arange(0, 2 * HALF)
        at = out + row.to(tl.int64)[:, None] * width + column[None, :]
        inside = (row < rows)[:, None] & (column < width)[None, :]
        if ADDS:
            values += tl.load(at, inside)
        tl.store(at, values, inside)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "gelu_sigmoid" or ACTIVATION == "swigluoai":
        x = x / (1 + tl.exp(-1.702 * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "squared_relu":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    else:
        tl.static_assert(ACTIVATION == "none")
    return x
