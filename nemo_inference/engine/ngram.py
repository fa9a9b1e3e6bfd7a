"""N-gram speculative decoding: the draft tokens are what followed a sequence's last tokens earlier in its text."""

from collections.abc import Sequence

_CODE_POINTS = 0x110000
_MATCHES = (12, 11), (6, 5), (3, 2)  # the length of an n-gram that matches, and the draft tokens that it earns
_LONGEST_BACKOFF = 32


class NgramProposer:
    """After a draft that was wholly rejected it backs off, for twice as many tokens each time."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, because strings can be searched quickly
        self._backoff = self._resumes_at = 0
        self._last_draft: tuple[int, int] | None = None  # the position and token that began the last draft

    def finds_match(self, tokens: Sequence[int]) -> bool:
        """Whether it would propose now, so that it is likely to after one more token."""
        return self._match(tokens) is not None

    def propose(self, tokens: Sequence[int], most: int) -> list[int]:
        if most < 1 or not (match := self._match(tokens)):
            return []
        start, count = match
        following = tokens[start : start + count]  # shorter if the text is a loop
        self._last_draft = len(tokens), following[0]
        return [following[n % len(following)] for n in range(min(count, most))]

    def _match(self, tokens: Sequence[int]) -> tuple[int, int] | None:
        """Where the draft tokens begin in `tokens`, and how many the match earns."""
        if self._last_draft and self._last_draft[0] < len(tokens):
            (position, token), self._last_draft = self._last_draft, None
            self._backoff = 0 if tokens[position] == token else min(2 * self._backoff or 1, _LONGEST_BACKOFF)
            self._resumes_at = position + self._backoff
        if len(tokens) < self._resumes_at:
            return None
        self._text += "".join([chr(token % _CODE_POINTS) for token in tokens[len(self._text) :]])
        for length, count in _MATCHES:
            if (found := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                return found + length, count
        return None
