"""Biases, penalties and bans, gathered from all of a step's rows and applied to their logits at once.

This is arithmetic on single elements, whose result no batch can change.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from nemo_inference.runner.transfer import Arrays
from nemo_inference.step import Row

_LARGEST = torch.finfo(torch.float32).max


class Adjustments:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._parts: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)

    def add(self, row: Row, place: int) -> None:
        """For row `place` of the logits. A grammar may raise a `QueryError`."""
        query, sampling = row.query, row.query.sampling
        if bias := sampling.logit_bias:
            self._add("bias", place, bias.ids, bias.values)
        if sampling.repetition_penalty != 1:
            penalty = min(max(sampling.repetition_penalty, 1 / _LARGEST), _LARGEST)
            self._add("repetition", place, list(set(row.tokens)), penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = Counter(row.tokens[len(query.prompt) :])
            penalties = [count * sampling.frequency_penalty + sampling.presence_penalty for count in counts.values()]
            self._add("frequency", place, list(counts), penalties)
        if row.stop - len(query.prompt) < query.min_tokens:
            self._add("ban", place, list(query.stop_ids), -math.inf)
        if query.allowed:
            allowed = query.allowed()  # first, so that its error leaves no empty part
            self._parts["allowed"].append(allowed[None, : self._vocab_size])
            self._parts["allowed at"].append(np.array([place]))

    def arrays(self) -> Arrays:
        return {name: np.concatenate(parts) for name, parts in self._parts.items()}

    def _add(self, name: str, place: int, ids: ArrayLike, values: ArrayLike) -> None:
        at = np.asarray(ids, np.int64) + place * self._vocab_size
        if len(at):
            self._parts[name + " at"].append(at)
            self._parts[name].append(np.full(len(at), values, np.float32))


def adjust(logits: Tensor, arrays: Mapping[str, Tensor]) -> None:
    """Apply what `Adjustments.arrays` gave, in place."""
    flat = logits.view(-1)
    if "bias" in arrays:
        flat[arrays["bias at"]] += arrays["bias"]
    if "repetition" in arrays:
        values, penalty = flat[at := arrays["repetition at"]], arrays["repetition"]
        flat[at] = torch.where(values < 0, values * penalty, values / penalty).clamp(-_LARGEST, _LARGEST)
    if "frequency" in arrays:
        flat[arrays["frequency at"]] -= arrays["frequency"]
    if "ban" in arrays:
        flat[arrays["ban at"]] = arrays["ban"]
    if "allowed" in arrays:
        at = arrays["allowed at"]
        logits[at] = logits[at].masked_fill_(~arrays["allowed"], -math.inf)
