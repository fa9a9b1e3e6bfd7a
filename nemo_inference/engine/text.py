"""Tokens to text, at a cost in proportion to the tokens."""

import codecs
from collections.abc import Callable, Collection, Iterable, Sequence

TokenBytes = Callable[[int], bytes]
"""What a token adds to a text, in UTF-8. It may be part of a character, or nothing."""


class TextStream:
    """A continuation's text, piece by piece. A character split between tokens comes with its last byte."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, tokens: Iterable[int], final: bool) -> str:
        return self._decoder.decode(b"".join(map(self._token_bytes, tokens)), final)


class EndStrings:
    """NeMo's rule: stop on one of some ids, or when the whole text, prompt included, ends with a string.

    It follows one sequence as it grows.
    """

    def __init__(self, token_bytes: TokenBytes, ids: Collection[int], strings: Iterable[str]) -> None:
        self._token_bytes = token_bytes
        self._ids = ids
        self._endings = tuple(string.encode() for string in strings)
        self._longest = max(map(len, self._endings), default=0)
        self._tail = b""
        self._seen = 0

    def __call__(self, tokens: Sequence[int]) -> bool:
        text = self._tail + b"".join(map(self._token_bytes, tokens[self._seen :]))
        self._tail, self._seen = text[max(0, len(text) - self._longest) :], len(tokens)
        return tokens[-1] in self._ids or self._tail.endswith(self._endings)
