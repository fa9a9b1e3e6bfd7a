"""Logit bias, penalties and token masks, gathered from all of a step's rows and applied to their logits at once.

Each works on single elements, so a row's result does not depend on its batch.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from nemo_inference.step import Row

_LARGEST = torch.finfo(torch.float32).max


class LogitsProcessor(IntEnum):
    """They apply in this order. Each has indices into the flattened logits and a value for each index,
    except `GRAMMAR`, which has indices of rows and a mask of the allowed tokens for each."""

    LOGIT_BIAS = 0
    REPETITION_PENALTY = 1
    FREQUENCY_PENALTY = 2  # with the presence penalty
    MIN_TOKENS = 3
    GRAMMAR = 4


class LogitsProcessorBuilder:
    """Collects, on the host, the indices and values of the processors that a step's rows use."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.indices: defaultdict[int, list[NDArray[Any]]] = defaultdict(list)
        self.values: defaultdict[int, list[NDArray[Any]]] = defaultdict(list)

    def add(self, row: Row, index: int) -> None:
        """`index` is the row's among the sampled logits. A grammar may raise a `QueryError`."""
        query, sampling = row.query, row.query.sampling
        if bias := sampling.logit_bias:
            self._add(LogitsProcessor.LOGIT_BIAS, index, bias.ids, bias.values)
        if sampling.repetition_penalty != 1:
            penalty = min(max(sampling.repetition_penalty, 1 / _LARGEST), _LARGEST)
            self._add(LogitsProcessor.REPETITION_PENALTY, index, list(set(row.tokens)), penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = Counter(row.tokens[len(query.prompt) :])
            penalties = [count * sampling.frequency_penalty + sampling.presence_penalty for count in counts.values()]
            self._add(LogitsProcessor.FREQUENCY_PENALTY, index, list(counts), penalties)
        if row.stop - len(query.prompt) < query.min_tokens:
            self._add(LogitsProcessor.MIN_TOKENS, index, list(query.stop_ids), -math.inf)
        if query.allowed:
            allowed = query.allowed()  # first, so that its error leaves no empty list to concatenate
            self.indices[LogitsProcessor.GRAMMAR].append(np.array([index]))
            self.values[LogitsProcessor.GRAMMAR].append(allowed[None, : self._vocab_size])

    def _add(self, processor: LogitsProcessor, index: int, ids: ArrayLike, values: ArrayLike) -> None:
        flat_indices = np.asarray(ids, np.int64) + index * self._vocab_size
        if len(flat_indices):
            self.indices[processor].append(flat_indices)
            self.values[processor].append(np.full(len(flat_indices), values, np.float32))


def process_logits(logits: Tensor, indices: Mapping[int, Tensor], values: Mapping[int, Tensor]) -> None:
    """Apply, in place, each `LogitsProcessor` that is a key of the two mappings."""
    for processor in sorted(indices):
        flat, at, value = logits.view(-1), indices[processor], values[processor]
        match processor:
            case LogitsProcessor.LOGIT_BIAS:
                flat[at] += value
            case LogitsProcessor.REPETITION_PENALTY:
                old = flat[at]
                flat[at] = torch.where(old < 0, old * value, old / value).clamp(-_LARGEST, _LARGEST)
            case LogitsProcessor.FREQUENCY_PENALTY:
                flat[at] -= value
            case LogitsProcessor.MIN_TOKENS:
                flat[at] = value
            case LogitsProcessor.GRAMMAR:
                logits[at] = logits[at].masked_fill_(~value, -math.inf)
