"""Finds tool calls in a model's text.

The families write a call in nearly one way, as {"name": ..., "arguments": {...}}. Qwen wraps it in
<tool_call> tags, Mistral in a list, and Llama says "parameters". One reader takes all of these.
"""

import hashlib
import secrets
import string
from collections.abc import Collection, Iterator
from itertools import count

import regex

from nemo_inference.frontend.constraints import MOST_WHITESPACE, WHITESPACE
from nemo_inference.frontend.events import TextEvent, ToolCallEvent

TOOL_NAME = "[a-zA-Z0-9_.-]{1,128}"
_GAP = f"{WHITESPACE}{{0,{MOST_WHITESPACE}}}"
THINK, END_THINK = "<think>", "</think>"


def call_header(name: str) -> str:
    kind = _GAP.join(['"type"', ":", '"function"', ",", ""])
    return _GAP.join([r"\{", f'(?:{kind})?"name"', ":", f'"{name}"', ",", '"(?:arguments|parameters)"', ":"])


_OPENING = regex.compile(rf"{_GAP}(?:<tool_call>{_GAP})?(?:\[{_GAP})?{call_header(f'({TOOL_NAME})')}{_GAP}\{{")
_CLOSING = regex.compile(
    rf'{_GAP}(?:,{_GAP}"id"{_GAP}:{_GAP}"\w{{0,64}}"{_GAP})?(?:\}}{_GAP})?(?:</tool_call>|[,;\]])?{_GAP}'
)


def call_ids(seed: int | None = None) -> Iterator[str]:
    """Nine letters and digits, because Mistral's template refuses any other id. They are random without a seed."""
    for n in count():
        if seed is None:
            yield "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        else:
            yield hashlib.sha256(b"%d,%d" % (seed, n)).hexdigest()[:9]


class CallReader:
    """Sorts a reply into content and calls, as its text arrives. A call drafted in an opening <think> is content."""

    def __init__(self, names: Collection[str], ids: Iterator[str]) -> None:
        self.calls = 0
        self._names, self._ids = names, ids
        self._text = ""
        self._read = self._start  # what the text is expected to be
        self._depth = 0  # of braces, inside a call's arguments
        self._in_string = self._escaped = False

    @property
    def has_whole_calls(self) -> bool:
        return self.calls > 0 and not self._depth

    def add(self, text: str, final: bool) -> list[TextEvent | ToolCallEvent]:
        self._text += text
        parts: list[str | ToolCallEvent] = []
        while self._text:
            before = len(self._text), self._read
            parts += self._read(final)
            if (len(self._text), self._read) == before:
                break  # only more text can tell
        return [TextEvent(part) if isinstance(part, str) else part for part in parts if part]

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _start(self, final: bool) -> list[str | ToolCallEvent]:
        if final or not THINK.startswith(self._text):
            self._read = self._thought if self._text.startswith(THINK) else self._content
        return []

    def _thought(self, final: bool) -> list[str | ToolCallEvent]:
        if (end := self._text.find(END_THINK)) < 0:
            return [self._take(len(self._text) if final else max(0, len(self._text) - len(END_THINK)))]
        self._read = self._content
        return [self._take(end + len(END_THINK))]

    def _content(self, final: bool) -> list[str | ToolCallEvent]:
        found = _OPENING.search(self._text) or (None if final else _OPENING.search(self._text, partial=True))
        if found is None or found.partial:
            return [self._take(found.start() if found else len(self._text))]
        if found[1] not in self._names:
            return [self._take(found.end() - 1)]
        self.calls, self._depth, self._read = self.calls + 1, 1, self._arguments
        return [self._take(found.end())[: found.start()], ToolCallEvent(self.calls - 1, found[1], "{", next(self._ids))]

    def _arguments(self, final: bool) -> list[str | ToolCallEvent]:
        count = 0
        while self._depth and count < len(self._text):
            character, count = self._text[count], count + 1
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            else:
                self._depth += (character == "{") - (character == "}")
        if not self._depth:
            self._read = self._closing
        return [ToolCallEvent(self.calls - 1, None, self._take(count))]

    def _closing(self, final: bool) -> list[str | ToolCallEvent]:
        if final or not _CLOSING.fullmatch(self._text, partial=True):
            closing = _CLOSING.match(self._text)
            self._take(closing.end() if closing else 0)
            self._read = self._content
        return []
