"""A recurrence op's small weights, as every back end takes them: in float32."""

from typing import NamedTuple

import torch
from torch import Tensor

from nemo_inference.kernels.ops import Recurrence
from nemo_inference.kernels.weights import WeightStore


class RecurrentWeights(NamedTuple):
    taps: Tensor  # [taps, channels], the oldest first
    conv_bias: Tensor | None
    dt_bias: Tensor
    a_log: Tensor
    skip: Tensor | None
    norm: Tensor

    @classmethod
    def load(cls, op: Recurrence, weights: WeightStore, device: torch.device) -> "RecurrentWeights":
        convolution = weights.table(op.convolution, device, torch.float32)
        dt_bias, a_log, norm = (weights.vector(name, device) for name in (op.dt_bias, op.a_log, op.norm))
        skip = weights.vector(op.skip, device) if op.skip else None
        taps = weights.derived(lambda: convolution.data[:, 0].T.clone(memory_format=torch.contiguous_format))
        return cls(taps, convolution.bias, dt_bias, a_log, skip, norm)
