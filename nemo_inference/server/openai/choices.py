"""One choice of a reply: a query's outputs become tokens with their text and log-probabilities."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nemo_inference.engine.text import TextRules, TextStream
from nemo_inference.query import Finish, Output, Query


class Token(NamedTuple):
    id: int
    text: str  # its part of the choice's text
    logprob: float | None  # None if not asked for, and for a prompt's first token
    top: dict[int, float]


class Choice:
    """Streamed and unstreamed replies both come from here, so they cannot differ."""

    def __init__(self, query: Query, rules: TextRules, echo: Sequence[str] | None, scores_only: bool) -> None:
        """`echo` is the text of each prompt token. With `scores_only`, the query's one new token is dropped."""
        self.query = query
        self.finish: Finish | None = None
        self.new_tokens = 0
        self._logprob_sum = 0.0
        self._text = TextStream(rules)
        self._echo = echo
        self._scores_only = scores_only
        self._scores: deque[tuple[float | None, dict[int, float]]] = deque([(None, {})] if echo else [])
        self._unsettled: deque[int] = deque()

    @property
    def mean_logprob(self) -> float:
        return self._logprob_sum / max(1, self.new_tokens)

    def add(self, outputs: list[Output]) -> list[Token]:
        """The tokens whose text is now settled."""
        tokens: list[Token] = []
        for output in outputs:
            self._scores += zip(output.logprobs, output.top_logprobs, strict=True)
            if output.token is None:
                continue
            if self._echo:
                tokens += map(self._token, self.query.prompt, self._echo)
                self._echo = None
            if self._scores_only:
                self.finish = Finish.LENGTH
                break
            self.new_tokens += 1
            self._logprob_sum += sum(output.logprobs[-1:])
            self._unsettled.append(output.token)
            parts = self._text.add(output.token, final=output.is_last)
            tokens += (self._token(self._unsettled.popleft(), part) for part in parts)
            self.finish = Finish.STOP if self._text.stopped else output.finish
        return tokens

    def _token(self, id: int, text: str) -> Token:
        return Token(id, text, *(self._scores.popleft() if self.query.scoring else (None, {})))


def alternative_text(visible_bytes: Callable[[int], bytes], id: int) -> str:
    """How a token that was not chosen is shown. One that is part of a character shows its bytes."""
    data = visible_bytes(id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
