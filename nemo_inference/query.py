"""What a caller asks of the engine, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_inference.errors import QueryError


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a token is chosen. The settings apply in this order, and each default is off."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    stream: int = 0  # separates queries that share a seed and a prompt


class Scoring(Enum):
    """Which log-probabilities come back, for every token after the first."""

    NONE = auto()
    TOKENS = auto()
    VOCABULARY = auto()


@dataclass(frozen=True, slots=True)
class Query:
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    scoring: Scoring = Scoring.NONE
    min_tokens: int = 0
    eos_ids: frozenset[int] = frozenset()  # end the query, and are barred before `min_tokens`
    stops: Callable[[Sequence[int]], bool] | None = None  # sees all the tokens after each new one


class Ticket(NamedTuple):
    """Ids are reused as soon as they are free. Only the generation tells two owners of one apart."""

    generation: int
    id: int


class Finish(Enum):
    STOP = "stop"
    LENGTH = "length"


@dataclass(slots=True)
class Output:
    """What one step gave one query."""

    ticket: Ticket
    token: int | None = None  # None for a chunk of a prompt
    logprobs: list[float] = field(default_factory=list)  # of the next tokens not yet scored
    vocabulary_logprobs: NDArray[np.float32] | None = None  # [len(logprobs), vocabulary]
    finish: Finish | None = None
    error: QueryError | None = None

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.error is not None
