"""A rotary embedding as configs describe it. Every format gets its frequencies here, so they agree to the bit."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch


class Llama3Scaling(NamedTuple):
    factor: float
    low: float
    high: float
    original_context: int


@dataclass(frozen=True)
class Rope:
    base: float
    share: float = 1.0  # of a head's channels
    stretch: float | None = None  # divides the positions
    llama3: Llama3Scaling | None = None
    other_scaling: str = ""  # the name of one that only Hugging Face configs have; `frequencies` leaves it out

    @cache  # noqa: B019 (a few small records, which every layer asks for)
    def frequencies(self, head_size: int) -> tuple[float, ...]:
        """In float32, as the models were trained."""
        channels = int(head_size * self.share)
        frequencies = 1.0 / self.base ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
        if self.llama3:
            factor, low, high, original_context = self.llama3
            turns = original_context * frequencies / (2 * math.pi)
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies *= kept + (1 - kept) / factor
        if self.stretch:
            frequencies /= self.stretch
        return tuple(frequencies.tolist())
