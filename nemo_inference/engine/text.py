"""Incremental detokenization and stop strings, at a cost in proportion to the tokens."""

import codecs
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

TokenBytes = Callable[[int], bytes]
"""What a token adds to a text, in UTF-8. It may be part of a character, or nothing."""


@dataclass(frozen=True)
class TextRules:
    token_bytes: TokenBytes
    stop_strings: Sequence[str] = ()
    min_tokens: int = 0  # a stop string that ends within this many tokens is ordinary text
    silent_ids: Collection[int] = ()
    drops_leading_space: bool = False
    hidden: Mapping[int, str] = field(default_factory=dict)  # tokens with no text, as stop strings spell them
    kept_stops: Collection[str] = ()  # stop strings that stay in the text

    @cached_property
    def stand_ins(self) -> dict[int, str]:
        """A hidden token is matched as one private-use character, so that no stop string ends inside it."""
        return {id: chr(0x100000 + n) for n, id in enumerate(self.hidden)}

    @cached_property
    def stop_forms(self) -> dict[str, str]:
        """Each stop string, by the texts that match it."""
        forms = {stop: stop for stop in self.stop_strings}
        for stop in self.stop_strings if self.hidden else ():
            form = stop
            for id, spelling in self.hidden.items():
                form = form.replace(spelling, self.stand_ins[id])
            forms[form] = stop
        return forms


class TextStream:
    """Gives each token its own part of the text, so that the parts joined are the whole.

    A character split between tokens belongs to the last of them. A token is held back while a stop
    string could begin in it; the text ends before that string.
    """

    def __init__(self, rules: TextRules) -> None:
        self.stop_string: str | None = None  # the one that ended the text
        self._rules, self._stops = rules, rules.stop_forms
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drops_space = rules.drops_leading_space
        self._tokens = 0
        self._held: deque[tuple[str, str]] = deque()  # each token's part, and the stand-in that it ends with
        self._held_length = 0
        self._partial_stop = ""  # the longest end of the text that a stop string begins with

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def add(self, token: int, final: bool) -> list[str]:
        """The parts of the tokens that are now settled, oldest first. At the end, that is all of them."""
        if not self._stops:
            return [self._decode(token, final)]
        stand_in = self._rules.stand_ins.get(token, "")
        part = self._decode(token, final) + stand_in
        self._held.append((part, stand_in))
        self._held_length += len(part)
        unsettled = self._match(part)
        settled, parts = self._held_length - (unsettled if self.stopped or not final else 0), []
        while self._held and (self.stopped or len(self._held[0][0]) <= settled):
            part, stand_in = self._held.popleft()
            parts.append(part[: max(0, settled)].removesuffix(stand_in))
            settled -= len(part)
            self._held_length -= len(part)
        return parts

    def has_stopped(self, tokens: Sequence[int]) -> bool:
        """The engine's `StopRule`, on a stream of its own."""
        self.add(tokens[-1], final=False)
        return self.stopped

    def _decode(self, token: int, final: bool) -> str:
        self._tokens += 1
        part = self._decoder.decode(b"" if token in self._rules.silent_ids else self._rules.token_bytes(token), final)
        if part and self._drops_space:
            part, self._drops_space = part.removeprefix(" "), False
        return part

    def _match(self, part: str) -> int:
        """How many characters at the end of the text do, or yet may, lie at or past a stop string."""
        stops, known, text = self._stops, len(self._partial_stop), self._partial_stop + part
        if self._tokens > self._rules.min_tokens:
            starts = ((text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in stops)
            if found := [(start, stop) for start, stop in starts if start >= 0]:
                start, form = min(found)
                self.stop_string = stops[form]
                return len(text) - start - len(form) * (self.stop_string in self._rules.kept_stops)
        while not any(stop.startswith(text) for stop in stops):
            text = text[1:]
        self._partial_stop = text
        return len(text)


class EndStrings:
    """NeMo's rule: stop on one of some ids, or when the whole text, prompt included, ends with a string.

    It follows one sequence as it grows.
    """

    def __init__(self, token_bytes: TokenBytes, ids: Collection[int], strings: Iterable[str]) -> None:
        self._token_bytes, self._ids = token_bytes, ids
        self._endings = tuple(string.encode() for string in strings)
        self._longest = max(map(len, self._endings), default=0)
        self._tail, self._seen = b"", 0

    def __call__(self, tokens: Sequence[int]) -> bool:
        text = self._tail + b"".join(map(self._token_bytes, tokens[self._seen :]))
        self._tail, self._seen = text[max(0, len(text) - self._longest) :], len(tokens)
        return tokens[-1] in self._ids or self._tail.endswith(self._endings)
