"""What a caller asks of the engine, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from nemo_inference.errors import QueryError


class LogitBias(NamedTuple):
    ids: NDArray[np.int64]  # each at most once
    values: NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Sampling:
    """Sampling parameters. They apply in this order, and each default is off."""

    logit_bias: LogitBias | None = None
    repetition_penalty: float = 1.0  # on the tokens of the prompt and the output
    frequency_penalty: float = 0.0  # these two count only the output's tokens
    presence_penalty: float = 0.0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    stream: int = 0  # separates queries that share a seed and a prompt


@dataclass(frozen=True, slots=True)
class Scoring:
    """Asks for each new token's log-probability, and says what else comes back."""

    prompt: bool = False  # the prompt's tokens too, after the first
    top: int = 0  # this many of the likeliest tokens at each position
    vocabulary: bool = False  # all of them


StopRule = Callable[[Sequence[int]], bool]
"""Called once after each new token, with all the tokens so far. Returns whether the query has ended."""


class TokenFilter(Protocol):
    """Says which ids may come next, as a grammar does."""

    @classmethod
    def masks(cls, filters: Sequence[Self]) -> tuple[NDArray[np.uint8], list[QueryError | None]]:
        """For all of a step's at once: a row with a bit for each id, lowest bit first, and each one's error."""


class Owner(NamedTuple):
    """Whose query it is, for fair scheduling and for the prefix cache."""

    client: str
    request: int
    tenant: str = ""  # only one tenant's queries share cached blocks
    background: bool = False  # gets only the capacity that live queries leave unused
    streaming: bool = False  # its caller waits for each token


_NOBODY = Owner("", 0)


class PromptImage(NamedTuple):
    """Embeddings that stand in for a run of a prompt's tokens."""

    start: int
    embeddings: NDArray[np.float32]  # [tokens, hidden_size]
    digest: bytes  # equal only for equal embeddings


class Progress(NamedTuple):
    """How far a query came on a replica that it has left."""

    tokens: Sequence[int] = ()
    scored: int = 0  # log-probabilities that its caller has
    is_suspect: bool = False  # it was running when a replica was lost, and has made no token since


_FROM_THE_START = Progress()


@dataclass(frozen=True, slots=True)
class Query:
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    scoring: Scoring | None = None
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()  # end the query, and are barred before `min_tokens`
    stop_rules: Sequence[StopRule] = ()
    grammar: TokenFilter | None = None
    images: Sequence[PromptImage] = ()  # in order
    cache_salt: str = ""  # only queries with the same one share cached blocks
    adapter: str = ""  # the id of its LoRA adapter, if it has one
    recipe: Any = field(default=None, compare=False)  # plain data, from which its stop rules and grammar were made
    progress: Progress = _FROM_THE_START
    owner: Owner = field(default=_NOBODY, compare=False)  # the buffer fills it in


class Ticket(NamedTuple):
    """Names a query. Ids are reused at once, so only the batch generation tells two holders of an id apart."""

    generation: int
    id: int


class Finish(Enum):
    STOP = "stop"
    LENGTH = "length"


@dataclass(slots=True)
class Output:
    """What one step gave one query."""

    ticket: Ticket
    token: int | None = None  # None for a prefill chunk before the last
    logprobs: list[float] = field(default_factory=list)  # of the next tokens not yet scored
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # for each of those, likeliest first
    vocabulary_logprobs: NDArray[np.float32] | None = None  # [len(logprobs), vocabulary]
    cached_tokens: int = 0  # with the first token: how many of the prompt's were prefix cache hits
    finish: Finish | None = None
    error: QueryError | None = None

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.error is not None
