"""Logit bias, penalties and token masks, gathered from all of a step's rows and applied to their logits at once.

Each works on single elements, so a row's result does not depend on its batch.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from nemo_inference.errors import QueryError
from nemo_inference.history import TokenHistory
from nemo_inference.query import TokenFilter
from nemo_inference.step import Row

_LARGEST = torch.finfo(torch.float32).max


class LogitsProcessor(IntEnum):
    """They apply in this order. Each has indices into the flattened logits and a value for each index,
    except `GRAMMAR`, which has indices of rows and a `TokenFilter`'s bits for each."""

    LOGIT_BIAS = 0
    REPETITION_PENALTY = 1
    FREQUENCY_PENALTY = 2  # with the presence penalty
    MIN_TOKENS = 3
    GRAMMAR = 4


class LogitsProcessorBuilder:
    """Collects, on the host, the indices and values of the processors that a step's rows use."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._parts: defaultdict[int, list[tuple[NDArray[np.int64], ArrayLike]]] = defaultdict(list)
        self._grammars: dict[int, TokenFilter] = {}

    def add(self, row: Row, index: int) -> None:
        """`index` is the row's among the sampled logits."""
        query, sampling = row.query, row.query.sampling
        if bias := sampling.logit_bias:
            self._add(LogitsProcessor.LOGIT_BIAS, index, bias.ids, bias.values)
        if sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty:
            self._add_penalties(row, index)
        if row.stop - len(query.prompt) < query.min_tokens:
            self._add(LogitsProcessor.MIN_TOKENS, index, list(query.stop_ids), -math.inf)
        if query.grammar:
            self._grammars[index] = query.grammar

    def build(self) -> tuple[dict[int, NDArray[Any]], dict[int, NDArray[Any]], dict[int, QueryError]]:
        """The indices and the values by processor, and the errors of grammars by row."""
        indices, values, errors = dict[int, NDArray[Any]](), dict[int, NDArray[Any]](), {}
        for processor, parts in self._parts.items():
            indices[processor] = np.concatenate([flat_indices for flat_indices, _ in parts])
            values[processor], end = np.empty(len(indices[processor]), np.float32), 0
            for flat_indices, value in parts:
                values[processor][end : (end := end + len(flat_indices))] = value
        if grammars := list(self._grammars.values()):
            indices[LogitsProcessor.GRAMMAR] = np.array(list(self._grammars))
            values[LogitsProcessor.GRAMMAR], found = grammars[0].masks(grammars)
            errors = {index: error for index, error in zip(self._grammars, found, strict=True) if error}
        return indices, values, errors

    def _add_penalties(self, row: Row, index: int) -> None:
        sampling, history = row.query.sampling, row.history or TokenHistory()
        history.update(row.query.prompt, row.tokens)
        if sampling.repetition_penalty != 1:
            penalty = min(max(sampling.repetition_penalty, 1 / _LARGEST), _LARGEST)
            self._add(LogitsProcessor.REPETITION_PENALTY, index, history.ids(), penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            ids, counts = history.output_counts()
            penalties = counts * sampling.frequency_penalty + sampling.presence_penalty
            self._add(LogitsProcessor.FREQUENCY_PENALTY, index, ids, penalties)

    def _add(self, processor: LogitsProcessor, index: int, ids: ArrayLike, values: ArrayLike) -> None:
        flat_indices = np.asarray(ids, np.int64) + index * self._vocab_size
        if len(flat_indices):
            self._parts[processor].append((flat_indices, values))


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
                bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
                barred = ((value[:, :, None] & bits) == 0).flatten(1)[:, : logits.shape[1]]
                logits[at] = logits[at].masked_fill_(barred, -math.inf)
