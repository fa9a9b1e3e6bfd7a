"""Which tokens a query may sample next: its grammar, its thought's budget, `allowed_token_ids` and `bad_words`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from nemo_inference.engine.grammar import Grammar
from nemo_inference.errors import InvalidRequestError, QueryError
from nemo_inference.frontend import formats
from nemo_inference.frontend.reasoning import Phase, ThoughtReader, ThoughtRules
from nemo_inference.tokenization.tokenizer import Tokenizer


class Bans:
    """As in vLLM, a bad word is a sequence of tokens, whose last is barred after the others."""

    def __init__(self, tokenizer: Tokenizer, size: int, allowed_ids: Collection[int], words: Iterable[str]) -> None:
        self.field = "allowed_token_ids" if allowed_ids else "bad_words"
        self._always = np.full(size, not allowed_ids)
        self._always[list(allowed_ids)] = True
        self._after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in map(str.lstrip, words):
            special = tokenizer.special_id(word)
            for ids in [[special]] if special is not None else map(tokenizer.encode, (word, " " + word)):
                if ids and ids[-1] < size:
                    self._after[tuple(ids[:-1])].append(ids[-1])
        self._always[self._after.pop((), [])] = False
        self._lengths = set(map(len, self._after))

    def allowed(self, output: list[int]) -> NDArray[np.bool_]:
        mask = self._always.copy()
        for length in self._lengths:
            mask[self._after.get(tuple(output[-length:]), [])] = False
        return mask


@dataclass(frozen=True)
class FilterRules:
    tokenizer: Tokenizer
    size: int  # of the model's vocabulary
    stop_ids: Collection[int]
    min_tokens: int
    bans: Bans | None
    thought: ThoughtRules | None
    budget: int | None


class OutputFilter:
    """One query's state. The grammar is given a thought's opening marker, and then nothing until the thought ends."""

    def __init__(self, rules: FilterRules, grammar: Grammar | None) -> None:
        self._rules, self._grammar = rules, grammar
        self._thought = rules.thought and ThoughtReader(rules.thought)
        self._close = _ids(rules.tokenizer, rules.thought.format.close) if rules.thought else []
        if max(self._close, default=0) >= rules.size:
            raise InvalidRequestError(None, "the token that closes a thought is outside the model's vocabulary")
        self._forced: list[int] = []  # what is left of the closing marker
        self._output: list[int] = []
        self._spent = 0  # of the budget
        self._overshoots: dict[Phase, Mapping[str, list[int]]] = {}
        if rules.thought and grammar:
            markers = {Phase.START: rules.thought.format.open, Phase.THOUGHT: rules.thought.format.close}
            self._overshoots = {phase: _overshoots(rules.tokenizer, marker) for phase, marker in markers.items()}
        self._check_budget()

    @property
    def _is_thinking(self) -> bool:
        return self._thought is not None and self._thought.phase is Phase.THOUGHT

    @classmethod
    def masks(cls, filters: Sequence["OutputFilter"]) -> tuple[NDArray[np.uint8], list[QueryError | None]]:
        """The engine's `TokenFilter`. The grammars fill their rows together, and most rows need no more than that."""
        size = filters[0]._rules.size
        bits = np.full((len(filters), (size + 7) // 8), 0xFF, np.uint8)
        errors: list[QueryError | None] = [None] * len(filters)
        if grammars := {row: it._grammar for row, it in enumerate(filters) if it._grammar and not it._is_thinking}:
            filled, found = Grammar.masks([*grammars.values()])
            bits[[*grammars]] = filled[:, : bits.shape[1]]
            for row, error in zip(grammars, found, strict=True):
                errors[row] = error
        for row, it in enumerate(filters):
            if it._rules.bans or (it._thought and it._thought.phase is not Phase.ANSWER):
                mask = np.unpackbits(bits[row], count=size, bitorder="little").view(np.bool_)
                errors[row] = errors[row] or it._narrow(mask)
                bits[row] = 0xFF if errors[row] else np.packbits(mask, bitorder="little")
        return bits, errors

    def _narrow(self, mask: NDArray[np.bool_]) -> QueryError | None:
        rules = self._rules
        if self._forced:
            mask[:] = False
            mask[self._forced[0]] = True
            return None
        if self._grammar and self._is_thinking:
            mask[list(rules.stop_ids)] = False  # the answer is still to come
        if self._thought and (overshoots := self._overshoots.get(self._thought.phase)):
            mask[[id for id in overshoots.get(self._thought.held.lstrip(), []) if id < rules.size]] = False
        if rules.bans:
            mask &= rules.bans.allowed(self._output)
            if len(self._output) < rules.min_tokens:
                mask[list(rules.stop_ids)] = False
            if not mask.any():
                return InvalidRequestError(rules.bans.field, "it leaves no token that may come next")
        return None

    def is_complete(self, tokens: Sequence[int]) -> bool:
        """The engine's `StopRule`, which also moves the filter on."""
        token, was_thinking, tokenizer = tokens[-1], self._is_thinking, self._rules.tokenizer
        self._output.append(token)
        if self._thought:
            self._thought.add(token, tokenizer.token_bytes(token).decode(errors="replace"))
            self._spent += was_thinking
            if not self._is_thinking:
                self._forced = []
            elif self._forced:
                del self._forced[0]
            elif token == self._close[0] and not tokenizer.token_bytes(token):  # a special token can mean nothing else
                self._forced = self._close[1:]
            else:
                self._check_budget()
        return self._grammar is not None and not was_thinking and self._grammar.is_complete(tokens)

    def _check_budget(self) -> None:
        if self._is_thinking and self._rules.budget is not None and self._spent >= self._rules.budget:
            self._forced = [*self._close]


def _ids(tokenizer: Tokenizer, declaration: str) -> list[int]:
    whole = ((piece, tokenizer.added_id(piece)) for piece in formats.pieces(declaration))
    return [it for piece, id in whole for it in (tokenizer.encode(piece) if id is None else [id])]


@lru_cache(4)
def _overshoots(tokenizer: Tokenizer, marker: str) -> dict[str, list[int]]:
    """For each start of a marker that is ordinary text, the tokens that would end it and go on.
    Such a token would lie partly inside the grammar, and partly outside."""
    found: defaultdict[str, list[int]] = defaultdict(list)
    if all(tokenizer.added_id(piece) is None for piece in formats.pieces(marker)):
        rests = tuple(marker[cut:].encode() for cut in range(len(marker)))
        for id in range(tokenizer.size):
            if (data := tokenizer.token_bytes(id)).startswith(rests):
                for cut in (cut for cut, rest in enumerate(rests) if data.startswith(rest) and data != rest):
                    found[marker[:cut]].append(id)
    return dict(found)
