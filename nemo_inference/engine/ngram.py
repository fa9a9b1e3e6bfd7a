"""Guesses at a sequence's next tokens: what followed its last few the last time that they occurred."""

from collections.abc import Sequence

_CODE_POINTS = 0x110000
_MATCHES = (12, 11), (6, 5), (3, 2)  # so many equal tokens earn so many guesses
_LONGEST_REST = 32


class NgramProposer:
    """After guesses that were all wrong it rests, for twice as many tokens each time."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, because strings can be searched quickly
        self._rest = 0
        self._guessed_at: tuple[int, int] | None = None  # the position and token of the last first guess
        self._resumes_at = 0

    def guess(self, tokens: Sequence[int], most: int) -> list[int]:
        if self._guessed_at and self._guessed_at[0] < len(tokens):
            (position, token), self._guessed_at = self._guessed_at, None
            self._rest = 0 if tokens[position] == token else min(2 * self._rest or 1, _LONGEST_REST)
            self._resumes_at = position + self._rest
        if most < 1 or len(tokens) < self._resumes_at:
            return []
        self._text += "".join([chr(token % _CODE_POINTS) for token in tokens[len(self._text) :]])
        for length, count in _MATCHES:
            if (found := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                following = tokens[found + length : found + length + count]  # shorter if the text is a loop
                self._guessed_at = len(tokens), following[0]
                return [following[n % len(following)] for n in range(min(count, most))]
        return []
