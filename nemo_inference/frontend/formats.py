"""How each model family writes a thought and a tool call. The readers and the grammars are built from these.

A declaration is the text as the family's template writes it. NAME stands for the function's name and ID for a call's
id. When a reply is read, whitespace in a declaration matches any whitespace, or none.
"""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import regex

from nemo_inference.frontend.constraints import MOST_WHITESPACE, WHITESPACE

TOOL_NAME = "[a-zA-Z0-9_.-]{1,128}"
GAP = f"{WHITESPACE}{{0,{MOST_WHITESPACE}}}"


class ThoughtFormat(NamedTuple):
    open: str
    close: str
    sign: str = ""  # by which a template is known to be of this format, if not by `open`
    answer: str = ""  # the header that an answer must have
    wrappers: tuple[str, ...] = ()  # other markup in an answer, which is left out where the thought is separate
    always_separate: bool = False  # the template could not take the markup back as content
    efforts: tuple[str, ...] = ()  # the only ones that the model knows
    history_part: str = ""  # the type of the content's part that holds an earlier thought, if no key does


THINK = ThoughtFormat("<think>", "</think>")  # Qwen, DeepSeek, SmolLM3, Nemotron, Phi, and any unknown template
THOUGHT_FORMATS = (
    ThoughtFormat(  # gpt-oss's harmony
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        wrappers=(
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|end|><|start|>assistant",
        ),
        always_separate=True,
        efforts=("low", "medium", "high"),
    ),
    ThoughtFormat("<|channel>thought", "<channel|>", always_separate=True),  # Gemma 4
    ThoughtFormat("[THINK]", "[/THINK]", history_part="thinking"),  # Mistral
    THINK._replace(sign="<response></response>", wrappers=("<response>", "</response>")),  # Granite 3.3
    THINK,
)


class Syntax(Enum):
    """Of a call's arguments."""

    JSON = "json"
    XML = "xml"
    GEMMA = "gemma"
    PYTHON = "python"


class CallFormat(NamedTuple):
    """Calls are written as: begin, header, arguments, footer, separator, header, arguments, footer, ..., end."""

    header: str
    syntax: Syntax = Syntax.JSON
    footer: str = ""
    begin: str = ""
    separator: str | None = ""  # None if a reply holds only one call
    end: str = ""
    variants: tuple[str, ...] = ()  # other headers that are read

    def text(self, name: str, arguments: str) -> str:
        return self.begin + self.header.replace("NAME", name) + arguments + self.footer + self.end


# A call as one JSON object, which has a reader of its own: its keys come in any order, and it may be in a list or tags.
JSON_OBJECT = CallFormat('{"name": "NAME", "arguments": ', footer="}", separator="\n")
JSON_OPENERS = "<tool_call>", "<TOOLCALL>", "<toolcall>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>"
JSON_CLOSERS = "</tool_call>", "</TOOLCALL>", "</toolcall>", "<|/tool_call|>"
PYTHON_LIST = CallFormat("[NAME(", Syntax.PYTHON, begin="<|python_tag|>")  # Llama's; read only at an answer's start
GEMMA_QUOTE = '<|"|>'

_QWEN_XML = CallFormat(
    "<function=NAME>\n", Syntax.XML, "</function>", "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
)
_DEEPSEEK = CallFormat(
    "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
    footer="<｜tool▁call▁end｜>",
    begin="<｜tool▁calls▁begin｜>",
    end="<｜tool▁calls▁end｜>",
)
CALL_FORMATS = (
    _QWEN_XML,
    _QWEN_XML._replace(syntax=Syntax.JSON),  # Llama 3.1's function tag
    CallFormat("[TOOL_CALLS]NAME[ARGS]"),
    CallFormat("[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]"),
    _DEEPSEEK,  # V3.1
    _DEEPSEEK._replace(  # V3 and R1
        header="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
        footer="\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    CallFormat("<|tool_call>call:NAME", Syntax.GEMMA, "<tool_call|>"),
    CallFormat(  # harmony
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
        separator=None,
        end="<|call|>",
        variants=tuple(
            f"{route}{kind}<|message|>"
            for channel in ("<|channel|>commentary", "<|channel|>analysis")
            for route in (f"{channel} to=functions.NAME", f"to=functions.NAME{channel}")
            for kind in (" <|constrain|>json", " json", " code", "")
        ),
    ),
)

_MARKER = r"<[^<>=]+>|\[/?[A-Z_]+\]"


def pieces(declaration: str) -> list[str]:
    """Its markers, its placeholders, and the texts between them."""
    return [piece for piece in regex.split(f"({_MARKER}|NAME|ID)", declaration) if piece]


def _markers(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from regex.findall(_MARKER, value)
    elif isinstance(value, tuple):
        for part in value:
            yield from _markers(part)


_ALL = THOUGHT_FORMATS, CALL_FORMATS, JSON_OPENERS, JSON_CLOSERS, GEMMA_QUOTE
# A marker that is a special token reaches a reader as a lone surrogate, which no decoded text can hold.
SYMBOLS = {marker: chr(0xDC00 + n) for n, marker in enumerate(sorted(set(_markers(_ALL))))}
SPELLED = {ord(symbol): marker for marker, symbol in SYMBOLS.items()}  # these two are for `str.translate`
HIDDEN = dict.fromkeys(SPELLED, "")


def pattern(declaration: str, spelled: bool = True) -> str:
    """A regular expression for it. Its markers may be special tokens, or, with `spelled`, ordinary text too."""

    def of(piece: str) -> str:
        if piece in SYMBOLS:
            return f"(?:{SYMBOLS[piece]}|{regex.escape(piece)})" if spelled else SYMBOLS[piece]
        placeholders = {"NAME": f"(?P<name>{TOOL_NAME}+)", "ID": r"[\w-]{0,64}"}
        return placeholders.get(piece) or GAP.join(map(regex.escape, regex.split(r"\s+", piece)))

    return "".join(map(of, pieces(declaration)))


def any_of(declarations: tuple[str, ...]) -> str:
    return f"(?:{'|'.join(map(pattern, declarations))})"


def earliest(expression: "regex.Pattern[str]", text: str, final: bool) -> "regex.Match[str] | None":
    """Its first match, or else the end of a text that may yet become one.
    The GIL is kept, because getting it back would take far longer than the search."""
    found = expression.search(text, concurrent=False)
    return found or (None if final else expression.search(text, partial=True, concurrent=False))
