"""What a LoRA adapter adds to one matrix."""

from typing import NamedTuple

from torch import Tensor


class LowRank(NamedTuple):
    """The matrix gains `up @ down`. Both are float32, and `up` includes the adapter's scale."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
