"""Tool calls in a model's text: finding them, and the grammars that force them.

The families write a call in nearly one way, as {"name": ..., "arguments": {...}}. Qwen wraps it in
<tool_call> tags, Mistral in a list, and Llama says "parameters". One reader takes all of these.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import regex

from nemo_inference.checkpoints.tokenizer import Tokenizer
from nemo_inference.errors import InvalidRequestError
from nemo_inference.server.openai.constraints import MOST_WHITESPACE, WHITESPACE, Constraint, json_value, literal
from nemo_inference.server.openai.schemas import TOOL_NAME, ChatBody, Function, JsonSchema, Tool

MAX_FORCED_CALLS = 16
_GAP = f"{WHITESPACE}{{0,{MOST_WHITESPACE}}}"
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_SPECIAL_OPENERS = ("[TOOL_CALLS]", "<|python_tag|>", "<tool_call>")  # as special tokens, they leave no text


def _header(name: str) -> str:
    return _GAP.join([r"\{", '"name"', ":", f'"{name}"', ",", '"(?:arguments|parameters)"', ":"])


_OPENING = regex.compile(rf"{_GAP}(?:<tool_call>{_GAP})?(?:\[{_GAP})?{_header(f'({TOOL_NAME})')}{_GAP}\{{")
_CLOSING = regex.compile(
    rf'{_GAP}(?:,{_GAP}"id"{_GAP}:{_GAP}"\w{{0,64}}"{_GAP})?(?:\}}{_GAP})?(?:</tool_call>|[,;\]])?{_GAP}'
)


class CallPart(NamedTuple):
    """Some of a call's arguments. The first part of each call has its name."""

    call: int
    name: str | None
    arguments: str


class CallReader:
    """Sorts a reply into content and calls, as its text arrives."""

    def __init__(self, names: Collection[str]) -> None:
        self.calls = 0
        self._names = names
        self._text = ""
        self._depth = 0  # of braces, inside a call's arguments
        self._in_string = self._escaped = self._closing = False

    def add(self, text: str, final: bool) -> list[str | CallPart]:
        self._text += text
        parts: list[str | CallPart] = []
        while self._text:
            before = len(self._text), self._depth, self._closing
            if self._depth:
                parts.append(self._arguments())
            elif self._closing:
                self._skip_closing(final)
            else:
                parts += self._content(final)
            if (len(self._text), self._depth, self._closing) == before:
                break  # only more text can tell
        return parts

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _content(self, final: bool) -> list[str | CallPart]:
        found = _OPENING.search(self._text) or (None if final else _OPENING.search(self._text, partial=True))
        if found is None or found.partial or found[1] not in self._names:
            content = self._take(
                len(self._text) if found is None else found.start() if found.partial else found.end() - 1
            )
            return [content] if content else []
        content = self._take(found.end())[: found.start()]
        self.calls, self._depth = self.calls + 1, 1
        return [*([content] if content else []), CallPart(self.calls - 1, found[1], "{")]

    def _arguments(self) -> CallPart:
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
        self._closing = not self._depth
        return CallPart(self.calls - 1, None, self._take(count))

    def _skip_closing(self, final: bool) -> None:
        if final or not _CLOSING.fullmatch(self._text, partial=True):
            closing = _CLOSING.match(self._text)
            self._take(closing.end() if closing else 0)
            self._closing = False


def callable_functions(body: ChatBody) -> list[Function]:
    """Those that the reply may call."""
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise InvalidRequestError("tools", "two have the same name")
    if isinstance(body.tool_choice, Tool):
        if (name := body.tool_choice.function.name) not in functions:
            raise InvalidRequestError("tool_choice", f"{name} is not in tools")
        return [functions[name]]
    if body.tool_choice == "required" and not functions:
        raise InvalidRequestError("tool_choice", "'required' needs tools")
    return [] if body.tool_choice == "none" else list(functions.values())


def with_tools(
    body: ChatBody, functions: list[Function], answer: Constraint | None, tokenizer: Tokenizer
) -> Constraint | None:
    """The constraint on a reply that may call these functions. `answer` constrains one that calls none."""
    free, parallel = body.tool_choice == "auto", body.parallel_tool_calls is not False
    if not functions or (free and not answer and parallel and not any(f.strict for f in functions)):
        return answer
    rules = [
        f"arguments_{n}: {json_value(_parameters(f) if f.strict or not free else {'type': 'object'})}"
        for n, f in enumerate(functions)
    ]
    rules.append("call: " + " | ".join(f"opening_{n} arguments_{n}" for n in range(len(functions))))
    if free and not answer:  # any text, in which whatever opens like a call must go on as one
        headers = (_header(function.name.replace(".", r"\.")) for function in functions)
        rules += [
            f"header_{n}[lazy]: TEXT /{header}/\nopening_{n}: header_{n} GAP?" for n, header in enumerate(headers)
        ]
        rules += ["TEXT: /(?s:.*)/", f"GAP: /{WHITESPACE}{{1,{MOST_WHITESPACE}}}/"]
        openers = [f"<[{id}]>" for id in map(tokenizer.special_id, _SPECIAL_OPENERS) if id is not None]
        start = "call* TEXT" if parallel else "(call | TEXT)"
        return Constraint("tools", f"({' | '.join(openers)})? {start}" if openers else start, "\n".join(rules))
    openings = (f'{{"name": "{function.name}", "arguments": ' for function in functions)
    rules += [f"opening_{n}: {literal(opening)}" for n, opening in enumerate(openings)]
    # Where it may, a small model goes on calling until its tokens run out, so a caller has to ask for several.
    several = body.parallel_tool_calls is True and not isinstance(body.tool_choice, Tool)
    start = 'call "}"' + (rf' ("\n" call "}}"){{0,{MAX_FORCED_CALLS - 1}}}' if several else "")
    if free and answer:
        rules += [f"answer: {answer.start}", answer.rules]
        return Constraint(f"{answer.field} or tools", f"answer | {start}", "\n".join(rules))
    return Constraint("tools", start, "\n".join(rules))


def _parameters(function: Function) -> JsonSchema:
    """A function takes no argument that it does not list, unless its schema says more about that."""
    schema: JsonSchema = {"type": "object"} | (function.parameters or {"properties": {}})
    with suppress(KeyError, TypeError):  # llguidance will say what is wrong with such a schema
        if schema.keys() <= _PLAIN_KEYWORDS and set(schema.get("required", [])) <= set(schema["properties"]):
            schema["additionalProperties"] = False
    if schema["type"] != "object":
        raise InvalidRequestError("tools", f"the parameters of {function.name} must have the type object")
    return schema
