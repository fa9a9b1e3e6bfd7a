"""Logits in, each row's token and log-probabilities out.

Rank 0 builds the `SamplingMetadata` of a whole step. The device that has the logits runs `sample`, which never
waits for the host, and rank 0 splits the `SamplerOutput` among the rows.
"""

import hashlib
import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_inference.errors import NotFiniteError
from nemo_inference.kernels.interface import NO_TOKEN, Draw, Kernels
from nemo_inference.query import Output, Sampling, Scoring, Ticket
from nemo_inference.runner.logits_processors import LogitsProcessorBuilder, process_logits
from nemo_inference.runner.transfer import ArrayRecord
from nemo_inference.step import Step

A = TypeVar("A")  # a NumPy array on the host, or a tensor on the device


@dataclass
class SamplingMetadata(ArrayRecord, Generic[A]):
    """What to compute from a step's logits. A field that no row needs stays None or empty."""

    draws: A | None = None  # [sampled, 5]: each sampled row's `Draw`
    sampled_rows: A | None = None  # [sampled], into the logits; None if all their rows are sampled
    processor_indices: dict[int, A] = field(default_factory=dict)  # these two by `LogitsProcessor`
    processor_values: dict[int, A] = field(default_factory=dict)
    scored_rows: A | None = None  # [scored], into the logits: the positions whose log-probabilities are wanted
    target_ids: A | None = None  # [scored]: the token after each of them, or 0 if it is yet to be sampled
    sampled_targets: A | None = None  # [n, 2]: for each such 0, its index and the index of its sampled token
    top_rows: dict[int, A] = field(default_factory=dict)  # into the scored rows, by the number of top tokens wanted
    vocabulary_rows: A | None = None  # into the scored rows: those that want every token's log-probability


@dataclass
class SamplerOutput(ArrayRecord, Generic[A]):
    tokens: A | None = None  # [sampled]
    logprobs: A | None = None  # [scored]
    top_ids: dict[int, A] = field(default_factory=dict)  # these two as `top_rows`: [rows, number of top tokens]
    top_logprobs: dict[int, A] = field(default_factory=dict)
    vocabulary_logprobs: A | None = None  # [vocabulary rows, vocab_size]


class _LogprobSlices(NamedTuple):
    """Where one row's log-probabilities are in a `SamplerOutput`."""

    scored: slice
    top_count: int
    top: slice | None
    vocabulary: slice | None


def uniform(sampling: Sampling, position: int) -> float:
    """A counter-based draw from [0, 1): it depends on the seed, the stream and the position alone."""
    key = b"%d,%d,%d" % (sampling.seed, sampling.stream, position)
    return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48


class Sampler:
    """Rank 0's side of one step's sampling. Penalties and grammars need the previous step's tokens, so it is
    made only after that step has been applied."""

    def __init__(self, step: Step, vocab_size: int) -> None:
        self.metadata: SamplingMetadata[NDArray[Any]] = SamplingMetadata()
        self.token_indices: dict[Ticket, int] = {}  # into the sampled tokens
        self._rows = [part for row in step for part in row.expand_drafts()]
        self._slices: dict[int, _LogprobSlices] = {}  # by index into `_rows`
        processors, draws, sampled = LogitsProcessorBuilder(vocab_size), array("d"), array("q")
        scored, end = [], 0
        for index, row in enumerate(self._rows):
            end += row.logits
            if row.samples:
                self.token_indices[row.ticket] = len(sampled)
                processors.add(row, len(sampled))
                sampled.append(end - 1)
                sampling = row.query.sampling
                top_k, number = min(sampling.top_k, vocab_size), uniform(sampling, row.stop)
                draws.extend((sampling.temperature, top_k, sampling.top_p, sampling.min_p, number))  # a `Draw`
            if row.logits and row.query.scoring:
                scored.append((index, row.query.scoring, end - row.logits, len(sampled) - 1))
        if sampled:
            self.metadata.draws = np.ndarray((len(sampled), len(Draw._fields)), np.float64, draws)
            self.metadata.sampled_rows = np.asarray(sampled) if len(sampled) < end else None
        self.metadata.processor_indices, self.metadata.processor_values, self._errors = processors.build()
        if scored:
            self._request_logprobs(scored, vocab_size)

    def outputs(self, result: SamplerOutput[NDArray[Any]]) -> list[Output]:
        tokens = iter([] if result.tokens is None else result.tokens.tolist())
        outputs = []
        for index, row in enumerate(self._rows):
            output = Output(row.ticket, next(tokens) if row.samples else None)
            if slices := self._slices.get(index):
                _fill_logprobs(output, slices, result)
            if self._errors and row.samples and (error := self._errors.get(self.token_indices[row.ticket])):
                output = Output(row.ticket, error=error)
            elif output.token == NO_TOKEN or (slices and not all(map(math.isfinite, output.logprobs))):
                output = Output(row.ticket, error=NotFiniteError("the model's logits for this prompt are not finite"))
            outputs.append(output)
        return outputs

    def _request_logprobs(self, requests: list[tuple[int, Scoring, int, int]], vocab_size: int) -> None:
        """A request has a row's index, its settings, its first row of logits, and the index of its sampled token."""
        scored, targets, sampled_targets, vocabulary = array("q"), array("q"), array("q"), array("q")
        top_rows: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))
        for index, scoring, first_logit, token_index in requests:
            row = self._rows[index]
            own = _extend(scored, first_logit, row.logits)
            targets.extend(row.tokens[row.stop - row.logits + 1 : row.stop + (not row.samples)])
            if row.samples:
                sampled_targets.extend((len(targets), token_index))
                targets.append(0)
            top_count = min(scoring.top, vocab_size)
            top = _extend(top_rows[top_count], own.start, row.logits) if top_count else None
            whole = _extend(vocabulary, own.start, row.logits) if scoring.vocabulary else None
            self._slices[index] = _LogprobSlices(own, top_count, top, whole)
        self.metadata.scored_rows, self.metadata.target_ids = np.asarray(scored), np.asarray(targets)
        self.metadata.sampled_targets = np.asarray(sampled_targets).reshape(-1, 2) if sampled_targets else None
        self.metadata.top_rows = {count: np.asarray(rows) for count, rows in top_rows.items()}
        self.metadata.vocabulary_rows = np.asarray(vocabulary) if vocabulary else None


def sample(kernels: Kernels, logits: Tensor, metadata: SamplingMetadata[Tensor]) -> SamplerOutput[Tensor]:
    """`logits` holds each row's logits in turn, and is overwritten."""
    result: SamplerOutput[Tensor] = SamplerOutput()
    # Log-probabilities are the model's own, so they are taken before the logits processors run.
    logprobs = None if metadata.scored_rows is None else kernels.log_softmax(_select(logits, metadata.scored_rows))
    if metadata.draws is not None:
        logits = logits if metadata.sampled_rows is None else logits[metadata.sampled_rows]
        process_logits(logits, metadata.processor_indices, metadata.processor_values)
        result.tokens = kernels.sample(logits, metadata.draws)
    if logprobs is not None and (targets := metadata.target_ids) is not None:
        if result.tokens is not None and (pairs := metadata.sampled_targets) is not None:
            targets[pairs[:, 0]] = result.tokens[pairs[:, 1]].clamp(min=0).long()
        result.logprobs = logprobs.gather(1, targets[:, None])[:, 0]
        for count, rows in metadata.top_rows.items():  # one `topk` for each count, which may decide how ties fall
            result.top_logprobs[count], ids = kernels.top(_select(logprobs, rows), count)
            result.top_ids[count] = ids.to(torch.int32)
        if metadata.vocabulary_rows is not None:
            result.vocabulary_logprobs = _select(logprobs, metadata.vocabulary_rows)
    return result


def _extend(indices: "array[int]", first: int, count: int) -> slice:
    """Append a run of indices, and return where it went."""
    indices.extend(range(first, first + count))
    return slice(len(indices) - count, len(indices))


def _select(matrix: Tensor, ascending: Tensor) -> Tensor:
    return matrix if len(ascending) == len(matrix) else matrix[ascending]


def _fill_logprobs(output: Output, slices: _LogprobSlices, result: SamplerOutput[NDArray[Any]]) -> None:
    assert result.logprobs is not None
    output.logprobs = result.logprobs[slices.scored].tolist()
    output.top_logprobs = [{} for _ in output.logprobs]
    if slices.top:
        ids, values = (top[slices.top_count][slices.top].tolist() for top in (result.top_ids, result.top_logprobs))
        output.top_logprobs = [
            dict(sorted(zip(*position, strict=True), key=lambda pair: (-pair[1], pair[0])))
            for position in zip(ids, values, strict=True)
        ]
    if slices.vocabulary and result.vocabulary_logprobs is not None:
        output.vocabulary_logprobs = result.vocabulary_logprobs[slices.vocabulary].copy()
