"""Logits in, each row's token and log-probabilities out.

Torch is used here only for arithmetic on single elements, whose result no batch can change.
"""

import hashlib
import math
from collections import Counter
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from nemo_inference.errors import QueryError, StepError
from nemo_inference.kernels.interface import NO_TOKEN, Draw, Kernels
from nemo_inference.query import Output, Sampling
from nemo_inference.step import Row, Step

_LARGEST = torch.finfo(torch.float32).max


def uniform(sampling: Sampling, position: int) -> float:
    """A counter-based draw from [0, 1): it depends on the seed, the stream and the position alone."""
    key = b"%d,%d,%d" % (sampling.seed, sampling.stream, position)
    return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48


def choose(kernels: Kernels[Any, Any], step: Step, logits: Tensor) -> list[Output]:
    """`logits` holds each row's in turn, and is overwritten."""
    ends = list(accumulate(row.logits for row in step))
    # Log-probabilities are the model's own, so they come before any adjustment.
    scores = {
        n: kernels.log_softmax(logits[ends[n] - row.logits : ends[n]])
        for n, row in enumerate(step)
        if row.logits and row.query.scoring
    }
    sampled = [n for n, row in enumerate(step) if row.samples]
    if len(sampled) < len(logits):
        logits = logits[[ends[n] - 1 for n in sampled]]
    errors = {}
    for place, n in enumerate(sampled):
        try:
            _adjust(step[n], logits, place)
        except QueryError as error:
            errors[n] = Output(step[n].ticket, error=error)
    draws = [_draw(step[n], logits.shape[1]) for n in sampled]
    tokens = dict(zip(sampled, kernels.sample(logits, draws), strict=True))
    return [errors.get(n) or _output(row, tokens.get(n), scores.get(n)) for n, row in enumerate(step)]


def _adjust(row: Row, logits: Tensor, place: int) -> None:
    query, sampling = row.query, row.query.sampling
    if bias := sampling.logit_bias:
        logits[place, torch.from_numpy(bias.ids)] += torch.from_numpy(bias.values).to(logits.device)
    if sampling.repetition_penalty != 1:
        seen = torch.tensor(list(set(row.tokens)))
        values, penalty = logits[place, seen], min(max(sampling.repetition_penalty, 1 / _LARGEST), _LARGEST)
        logits[place, seen] = torch.where(values < 0, values * penalty, values / penalty).clamp(-_LARGEST, _LARGEST)
    if sampling.frequency_penalty or sampling.presence_penalty:
        counts = Counter(row.tokens[len(query.prompt) :])
        penalties = [count * sampling.frequency_penalty + sampling.presence_penalty for count in counts.values()]
        logits[place, list(counts)] -= logits.new_tensor(penalties)
    if len(row.tokens) - len(query.prompt) < query.min_tokens:
        logits[place, list(query.stop_ids)] = -math.inf
    if query.allowed:
        barred = torch.from_numpy(~query.allowed()[: logits.shape[1]])
        logits[place].masked_fill_(barred.to(logits.device), -math.inf)


def _draw(row: Row, vocab_size: int) -> Draw:
    sampling = row.query.sampling
    top_k = min(sampling.top_k, vocab_size)
    return Draw(sampling.temperature, top_k, sampling.top_p, sampling.min_p, uniform(sampling, row.stop))


def _output(row: Row, token: int | None, scores: Tensor | None) -> Output:
    output, scoring = Output(row.ticket, token), row.query.scoring
    if scoring and scores is not None and token != NO_TOKEN:
        following = [*row.tokens[row.stop - row.logits + 1 : row.stop + 1], *([] if token is None else [token])]
        output.logprobs = scores[range(row.logits), following].tolist()
        values, ids = (part.tolist() for part in scores.topk(min(scoring.top, scores.shape[1])))
        output.top_logprobs = [dict(zip(*position, strict=True)) for position in zip(ids, values, strict=True)]
        if scoring.vocabulary:
            output.vocabulary_logprobs = scores.cpu().numpy()
    if token == NO_TOKEN or not all(map(math.isfinite, output.logprobs)):
        return Output(row.ticket, error=StepError("the model's logits for this prompt are not finite"))
    return output
