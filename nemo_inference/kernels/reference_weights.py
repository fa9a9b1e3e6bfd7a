"""How the torch back end holds a matrix. A quantised one stays compressed, and is dequantised at each use."""

from typing import cast

import torch
from torch import Tensor

from nemo_inference.kernels.weights import Parameters, Weight, dense
from nemo_inference.storage.quantized import BITS, Kind, Quantized, pack_nibbles, unpack_nibbles


def hold(parameters: Parameters, device: torch.device, dtype: torch.dtype) -> Weight:
    weight, bias = parameters
    if not isinstance(weight, Quantized):
        return dense(parameters, device, dtype)
    weight = weight.to(device).map_rows(lambda part: part.clone(memory_format=torch.contiguous_format))
    data = pack_nibbles(weight.codes) if BITS[weight.kind] == 4 else weight.codes
    bias = None if bias is None else bias.to(device, torch.float32, copy=True)
    shape = tuple(weight.shape)
    return Weight(weight.kind, shape, data, weight.scales, bias, weight.group_size, weight.offsets, weight.order)


def rows_of(weight: Weight, rows: slice | Tensor) -> Tensor:
    """In float32."""
    if weight.scales is None:
        return weight.data[rows].float()
    kind, codes = cast(Kind, weight.format), weight.data[rows]
    if BITS[kind] == 4:
        codes = unpack_nibbles(codes)[:, : weight.shape[1]]
    if kind == "int4":
        codes = (codes ^ 8) - 8
    offsets = None if weight.offsets is None else weight.offsets[rows]
    return Quantized(kind, codes, weight.scales[rows], weight.group_size, offsets, weight.order).dequantize()
