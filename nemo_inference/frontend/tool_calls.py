"""Finds tool calls in a model's answer. Every format is read from every model, since their markers differ."""

import hashlib
import json
import secrets
import string
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import count

import regex

from nemo_inference.frontend import arguments, formats
from nemo_inference.frontend.events import TextEvent, ToolCallEvent
from nemo_inference.frontend.formats import GAP, JSON_OBJECT, PYTHON_LIST, TOOL_NAME, CallFormat, Syntax, pattern
from nemo_inference.frontend.request import FunctionSpec

_Parts = list[str | ToolCallEvent]

_FORMATS = JSON_OBJECT, PYTHON_LIST, *formats.CALL_FORMATS
_MEMBERS = "(?:" + GAP.join(['"(?:id|type)"', ":", '"[a-zA-Z0-9_-]{0,64}"', ",", ""]) + "){0,2}"
_ARGUMENTS = f'"(?:arguments|parameters)"{GAP}:'
_FIRST = {Syntax.JSON: r"\{", Syntax.GEMMA: r"\{", Syntax.XML: "[<" + formats.SYMBOLS["</function>"] + "]"}
_ENDS = {  # of arguments that are not in brackets; the group is where they end
    Syntax.XML: regex.compile(rf"(?:\A|</parameter>){GAP}()" + pattern("</function>")),
    Syntax.GEMMA: regex.compile(r"\}" + GAP + "()" + pattern("<tool_call|>")),
}
_LONGEST_END = 64


def call_header(name: str) -> str:
    """A JSON object's start, up to its arguments, if its name comes before them. llguidance reads it too."""
    return GAP.join([r"\{", _MEMBERS + '"name"', ":", f'"{name}"', ",", _MEMBERS + _ARGUMENTS])


def _opening(format: CallFormat) -> str:
    """Its group `body` is where the arguments begin. `whole` is where a call that is parsed in one piece does."""
    begin = f"(?:{pattern(format.begin)})?"
    if format is PYTHON_LIST:
        return rf"{begin}{GAP}(?P<whole>\[){GAP}(?P<name>{TOOL_NAME})\("
    if format is not JSON_OBJECT:
        return rf"{begin}{formats.any_of((format.header, *format.variants))}{GAP}(?P<body>{_FIRST[format.syntax]})"
    tag, listed, name = formats.any_of(formats.JSON_OPENERS) + GAP, rf"(?:\[{GAP})?", f"(?P<name>{TOOL_NAME})"
    named = rf'(?P<whole>){call_header(name)}{GAP}(?:(?P<body>\{{)|")'
    reordered = rf"(?P<whole>)\{{{GAP}{_MEMBERS}{_ARGUMENTS}"
    bare = GAP.join([r"(?P<whole>)\{", '"name"', ":", f'"{name}"', r"\}"])  # outside tags, that is any JSON
    return f"(?:{tag})?{listed}(?:{named}|{reordered})|{tag}{listed}{bare}"


@cache
def _openings(at_start: bool) -> "regex.Pattern[str]":
    each = [f"(?P<format{n}>{_opening(it)})" for n, it in enumerate(_FORMATS)]
    python = each.pop(_FORMATS.index(PYTHON_LIST))
    return regex.compile(rf"\A{GAP}{python}|" * at_start + f"{GAP}(?:{'|'.join(each)})")


@cache
def _closing(format: CallFormat, is_whole: bool) -> "regex.Pattern[str]":
    if format is not JSON_OBJECT:
        parts = [pattern(format.footer.strip()), pattern(format.end.strip())]
    else:
        members = "(?:" + GAP.join([",", '"(?:id|type)"', ":", r'"[\w-]{0,64}"', ""]) + "){0,2}"
        parts = [*([] if is_whole else [members, r"\}"]), r"[,;\]]", formats.any_of(formats.JSON_CLOSERS)]
    return regex.compile(GAP + "".join(f"(?:{part}{GAP})?" for part in parts))


def call_ids(seed: int | None = None) -> Iterator[str]:
    """Nine letters and digits, because Mistral's template refuses any other id. They are random without a seed."""
    for n in count():
        if seed is None:
            yield "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        else:
            yield hashlib.sha256(b"%d,%d" % (seed, n)).hexdigest()[:9]


@dataclass(frozen=True)
class CallRules:
    functions: Mapping[str, FunctionSpec]
    ids: Iterator[str]
    only_one: bool = False
    enforced: CallFormat | None = None  # the format that a grammar holds to the schemas
    fits: Callable[[FunctionSpec, arguments.Arguments], bool] = lambda *_: True  # for a strict call in any other


class _Brackets:
    """Finds where a bracket closes, in a text that comes in parts."""

    def __init__(self, pair: str, quotes: str) -> None:
        self._pair, self._quotes = pair, quotes
        self._depth, self._quote, self._escaped = 0, "", False

    def end(self, text: str, start: int = 0) -> int | None:
        for index in range(start, len(text)):
            character = text[index]
            if self._escaped:
                self._escaped = False
            elif self._quote:
                self._escaped, self._quote = character == "\\", "" if character == self._quote else self._quote
            elif character in self._quotes:
                self._quote = character
            elif character in self._pair:
                self._depth += 1 if character == self._pair[0] else -1
                if not self._depth:
                    return index + 1
        return None


class CallReader:
    """Sorts an answer into content and calls, as its text arrives.

    JSON arguments that follow their function's name are passed on as they come. Any other call is held until it is
    whole, and is content after all if it cannot be parsed.
    """

    def __init__(self, rules: CallRules, specials: Mapping[int, str] = formats.HIDDEN) -> None:
        """`specials` gives the text of a special token that turns out to be no markup."""
        self.calls = 0
        self.format = JSON_OBJECT  # of the last call
        self._rules, self._specials = rules, specials
        self._text, self._at_start = "", True
        self._read: Callable[[bool], _Parts] = self._content  # what the text is expected to be
        self._brackets = _Brackets("{}", '"')
        self._name, self._header, self._is_whole, self._scanned = "", "", False, 0  # of the call that is being read

    @property
    def has_whole_calls(self) -> bool:
        return self.calls > 0 and self._read != self._streamed

    def add(self, text: str, final: bool) -> list[TextEvent | ToolCallEvent]:
        self._text += text
        parts: _Parts = []
        while self._text:
            before = len(self._text), self._read
            parts += self._read(final)
            if (len(self._text), self._read) == before:
                break  # only more text can tell
        shown = (part.translate(self._specials) if isinstance(part, str) else part for part in parts)
        return [TextEvent(part) if isinstance(part, str) else part for part in shown if part]

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        self._at_start &= not taken
        return taken

    def _content(self, final: bool) -> _Parts:
        found = formats.earliest(_openings(self._at_start), self._text, final)
        if found is None or found.partial:
            return [self._take(found.start() if found else len(self._text))]
        if found["name"] and found["name"] not in self._rules.functions:
            return [self._take(found.end() - 1)]
        groups = found.groupdict()
        self.format = next(it for n, it in enumerate(_FORMATS) if groups.get(f"format{n}"))
        self._name, self._is_whole, self._scanned = found["name"], not found["body"], 0
        self._brackets = _Brackets("[]", "\"'") if self.format is PYTHON_LIST else _Brackets("{}", '"')
        taken = self._take(found.start("whole" if self._is_whole else "body"))
        content, self._header = taken[: found.start()], taken[found.start() :]
        if self._is_whole or self.format.syntax is not Syntax.JSON or self._is_unchecked(self._name) or self._is_full:
            self._read = self._held
            return [content]
        self._read = self._streamed
        return [content, self._call(self._name, "")]

    @property
    def _is_full(self) -> bool:
        return self._rules.only_one and self.calls > 0

    def _is_unchecked(self, name: str) -> bool:
        return self._rules.functions[name].strict and (self._is_whole or self.format != self._rules.enforced)

    def _call(self, name: str, arguments: str) -> ToolCallEvent:
        self.calls += 1
        return ToolCallEvent(self.calls - 1, name, arguments, next(self._rules.ids))

    def _streamed(self, final: bool) -> _Parts:
        if (end := self._brackets.end(self._text)) is not None:
            self._read = self._closing
        return [ToolCallEvent(self.calls - 1, None, self._take(end or len(self._text)).translate(self._specials))]

    def _held(self, final: bool) -> _Parts:
        if ending := _ENDS.get(self.format.syntax):
            found = ending.search(self._text, max(0, self._scanned - _LONGEST_END))
            end = found.start(1) if found else None
        else:
            end = self._brackets.end(self._text, self._scanned)
        self._scanned = len(self._text)
        if end is None and not final:
            return []
        body = self._take(len(self._text) if end is None else end)
        calls = [] if end is None else self._checked(body.translate(formats.SPELLED))
        self._read = self._closing if calls else self._content
        return [self._call(*call) for call in calls if not self._is_full] if calls else [self._header + body]

    def _checked(self, body: str) -> list[tuple[str, str]]:
        """Each call's name and arguments, or none if one of them is wrong."""
        functions = self._rules.functions
        try:
            calls = self._parsed(body)
            written = [(name, json.dumps(values, ensure_ascii=False, allow_nan=False)) for name, values in calls]
            "".join(text for _, text in written).encode()  # an escape may have made a lone surrogate
        except (ValueError, TypeError, RecursionError):
            return []
        for name, values in calls:
            if name not in functions or (self._is_unchecked(name) and not self._rules.fits(functions[name], values)):
                return []
        return written

    def _parsed(self, body: str) -> list[tuple[str, arguments.Arguments]]:
        match self.format.syntax:
            case Syntax.PYTHON:
                return arguments.from_python(body)
            case Syntax.XML:
                return [(self._name, arguments.from_xml(body, self._rules.functions[self._name].parameters or {}))]
            case Syntax.GEMMA:
                return [(self._name, arguments.from_gemma(body))]
            case Syntax.JSON:
                return [arguments.from_json_object(body) if self._is_whole else (self._name, json.loads(body))]

    def _closing(self, final: bool) -> _Parts:
        closing = _closing(self.format, self._is_whole)
        if final or not closing.fullmatch(self._text, partial=True):
            found = closing.match(self._text)
            self._take(found.end() if found else 0)
            self._read = self._content
        return []
