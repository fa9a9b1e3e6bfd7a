"""Fits a conversation's tools, calls, results and thoughts to what the model's chat template can render."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import Any

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend import formats
from nemo_inference.frontend.events import ToolCallEvent
from nemo_inference.frontend.formats import JSON_OBJECT, PYTHON_LIST, CallFormat, ThoughtFormat
from nemo_inference.frontend.nemo_templates import Template
from nemo_inference.frontend.reasoning import Phase
from nemo_inference.frontend.request import FunctionSpec, Reasoning
from nemo_inference.frontend.tool_calls import CallReader, CallRules, call_ids
from nemo_inference.tokenization.chat import ChatTemplate, Content, Conversation, as_parts
from nemo_inference.tokenization.tokenizer import Tokenizer

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, reply with:
{call}"""
# Without it, SmolLM2-1.7B answers a result by making the same call again.
_AFTER_RESULTS = "Now answer in plain words, unless you need a different call."
_TAGGED = "<tool_call>\n{}\n</tool_call>"
_HELLO: dict[str, Any] = {"role": "user", "content": "Hello"}
_TAIL_TOKENS = 32  # enough for a marker and the whitespace after it

Messages = list[dict[str, Any]]


class ToolTemplate:
    """Any chat template, with function calling and reasoning. Trial conversations show what it can do itself."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template, self.tokenizer = template, tokenizer
        source = template.text if isinstance(template, ChatTemplate) else ""
        self.thought, self.thinks = _thought_format(source, tokenizer)
        self._takes_parts = f"'{self.thought.history_part}'" in source.replace('"', "'")
        special = {tokenizer.special_id(marker): symbol for marker, symbol in formats.SYMBOLS.items()}
        self.symbols = {id: symbol for id, symbol in special.items() if id is not None}
        self._switches = [name for name in ("enable_thinking", "thinking") if self._reads(name, True, False)]
        self._has_efforts = self._reads("reasoning_effort", "low", "high", **dict.fromkeys(self._switches, True))
        self._lists_tools, written, self._wants_text = self._try_tools()
        if not self._lists_tools and not (written and tokenizer.added_id(written.begin) is not None):
            written = None  # only DeepSeek's models know their format without being shown it
        self._lists_tools &= bool(written) or "<|tool_call|>" in source  # Granite 3 asks for a JSON list
        self._writes_calls = bool(written)
        self.calls = written if written and written is not PYTHON_LIST else JSON_OBJECT  # the format that is enforced

    def adapt(self, conversation: Conversation, reasoning: Reasoning | None = None) -> Conversation:
        messages, tools = [self._with_thought(it) for it in conversation.messages], conversation.tools
        if not self._writes_calls:
            messages = _with_calls_as_list(messages) if self._lists_tools else _with_calls_as_text(messages)
        elif self._wants_text:
            messages = _with_arguments_as_text(messages)
        if tools and not self._lists_tools:
            messages, tools = _with_tools_as_text(messages, tools, self.calls), None
        variables = {**self._variables(reasoning or Reasoning()), **conversation.variables}
        return replace(conversation, messages=messages, tools=tools, variables=variables)

    def encode(self, conversation: Conversation) -> list[int]:
        """Takes what `adapt` returned."""
        try:
            return self.template.encode(conversation)
        except InvalidRequestError:
            if not any("tool_calls" in message for message in conversation.messages):
                raise
            return self.template.encode(replace(conversation, messages=_with_plain_calls(conversation.messages)))

    def phase(self, conversation: Conversation, ids: list[int]) -> Phase:
        """Where a prompt leaves the reply: a template or a continued message may have opened the thought."""
        open, close = self.thought.open, self.thought.close
        tail = b"".join(map(self.tokenizer.visible_bytes, ids[-_TAIL_TOKENS:])).decode(errors="replace").rstrip()
        begun = conversation.messages[-1]["content"] if conversation.continue_final_message else ""
        if tail.endswith(open) or (isinstance(begun, str) and begun.lstrip().startswith(open) and close not in begun):
            return Phase.THOUGHT
        # Every prompt of harmony's ends as its thought does.
        return Phase.ANSWER if begun or (tail.endswith(close) and not self.thought.answer) else Phase.START

    def budget(self, reasoning: Reasoning) -> int | None:
        """A thought that is not wanted, and that the template cannot turn off, is closed at once."""
        is_off = reasoning.enabled is False or reasoning.effort == "none"
        return 0 if is_off and self.thinks and not self._switches else reasoning.budget

    def _variables(self, reasoning: Reasoning) -> dict[str, Any]:
        effort, known = reasoning.effort, self.thought.efforts
        enabled = effort != "none" if reasoning.enabled is None and effort else reasoning.enabled
        variables: dict[str, Any] = {} if enabled is None else dict.fromkeys(self._switches[:1], enabled)
        if effort in (None, "none"):
            return variables
        if not (self._has_efforts or self._switches):
            raise InvalidRequestError(reasoning.effort_field, "this model's chat template has no such setting")
        if known and effort not in known:
            raise InvalidRequestError(reasoning.effort_field, f"this model has only none, {', '.join(known)}")
        return variables | ({"reasoning_effort": effort} if self._has_efforts else {})

    def _with_thought(self, message: dict[str, Any]) -> dict[str, Any]:
        """Puts an earlier thought where the template looks for it. transformers copies it to the usual keys."""
        format, content, thought = self.thought, message["content"], message.get("reasoning_content")
        if message["role"] != "assistant" or not isinstance(content, str):
            return message
        if format.history_part and self._takes_parts:
            if content.startswith(format.open) and format.close in content:
                thought, _, content = content.removeprefix(format.open).partition(format.close)
            parts = [{"type": format.history_part, format.history_part: thought}, *as_parts(content)]
            return message | {"content": parts} if thought else message
        if thought and format.answer and "tool_calls" in message:  # harmony takes only one of the two beside a call
            return message | {"content": "", "reasoning_content": joined("\n", filter(None, [thought, content]))}
        return message

    def _render(self, conversation: Conversation) -> str:
        with suppress(InvalidRequestError):
            return self.template.render(replace(conversation, now=datetime(2000, 1, 1)))
        return ""

    def _reads(self, name: str, one: object, other: object, **variables: object) -> bool:
        texts = {self._render(Conversation([_HELLO], variables={name: it, **variables})) for it in (one, other)}
        return len(texts) > 1

    def _try_tools(self) -> tuple[bool, CallFormat | None, bool]:
        """Whether it lists tools, the format in which it writes a call, and whether it wants arguments as text."""
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "called", "arguments": {"a": 1}}}
        listed = {"name": "a_listed_tool", "description": "Hi", "parameters": {"type": "object", "properties": {}}}
        result = {"role": "tool", "content": "1", "tool_call_id": call["id"]}
        messages = [_HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
        lists = False
        for wants_text, tried in (False, messages), (True, _with_arguments_as_text(messages)):
            text = self._render(Conversation(tried, [{"type": "function", "function": listed}]))
            reader = CallReader(CallRules({"called": FunctionSpec("called", None, False)}, call_ids()))
            python = text.find("[called(")  # which is read only at the start
            events = reader.add(text[max(0, python) :], final=True)
            arguments = "".join(it.arguments for it in events if isinstance(it, ToolCallEvent))
            lists |= "a_listed_tool" in text
            if arguments.replace(" ", "") == '{"a":1}':
                return lists, reader.format, wants_text
        return lists, None, False


def _thought_format(source: str, tokenizer: Tokenizer) -> tuple[ThoughtFormat, bool]:
    """The format that the template or else the vocabulary shows, and whether either shows one."""
    named = [it for it in formats.THOUGHT_FORMATS if (it.sign or it.open) in source]
    for it in formats.THOUGHT_FORMATS:
        if not it.sign and tokenizer.added_id(formats.pieces(it.open)[0]) is not None:
            named.append(it)
    return (named[0], True) if named else (formats.THINK, formats.THINK.close in source)


def characters(conversation: Conversation) -> int:
    """About how much text a template is given, to refuse an enormous one before it is tokenised."""
    return sum(len(str(value)) for message in conversation.messages for value in message.values()) + sum(
        len(str(part)) for part in (conversation.tools, conversation.variables) if part
    )


def joined(separator: str, contents: Iterable[Content]) -> Content:
    """The separator goes between two texts. With no images, the result is a string."""
    parts: list[dict[str, str]] = []
    for kind, run in groupby((part for it in contents for part in as_parts(it)), lambda part: part["type"]):
        alike = list(run)
        parts += as_parts(separator.join(part["text"] for part in alike)) if kind == "text" else alike
    return parts if any(part["type"] != "text" for part in parts) else "".join(part["text"] for part in parts)


def _with_plain_calls(messages: Messages) -> Messages:
    """For the strictest templates: Llama's takes one call in a message, and Mistral's ids of nine characters."""
    plain: list[dict[str, Any]] = []
    later_calls: dict[str, dict[str, Any]] = {}  # each goes just before its result
    for message in messages:
        if calls := [call | {"id": _short(call["id"])} for call in message.get("tool_calls", [])]:
            later_calls = {call["id"]: {"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]}
            message = message | {"tool_calls": calls[:1]}
        elif "tool_call_id" in message:
            message = message | {"tool_call_id": (id := _short(message["tool_call_id"]))}
            plain += [later_calls.pop(id)] if id in later_calls else []
        plain.append(message)
    return plain


def _short(id: str) -> str:
    return hashlib.sha256(id.encode()).hexdigest()[:9]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_arguments_as_text(messages: Messages) -> Messages:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else _json(arguments)
        return call | {"function": {"name": name, "arguments": text}}

    return [it | {"tool_calls": [*map(as_text, it["tool_calls"])]} if "tool_calls" in it else it for it in messages]


def _with_calls_as_list(messages: Messages) -> Messages:
    """For a template that lists tools and takes results, but does not write calls."""
    messages = [*map(dict, messages)]
    for message in messages:
        if calls := [call["function"] for call in message.pop("tool_calls", [])]:
            message["content"] = joined("\n", filter(None, [message["content"], _json(calls)]))
    return messages


def _with_calls_as_text(originals: Messages) -> Messages:
    """For a template that knows no tools, the calls and results are written into ordinary messages."""
    messages: Messages = []
    for after, message in enumerate(map(dict, originals), 1):
        if calls := [_TAGGED.format(_json(call["function"])) for call in message.pop("tool_calls", [])]:
            message["content"] = joined("\n", filter(None, [message["content"], *calls]))
        if message["role"] != "tool":
            messages.append(message)
            continue
        result = joined("\n", ["<tool_response>", message["content"], "</tool_response>"])
        if after == len(originals) or originals[after]["role"] == "assistant":
            result = joined("\n", [result, _AFTER_RESULTS])
        if messages and messages[-1]["role"] == "user":  # templates may insist that turns alternate
            messages[-1]["content"] = joined("\n", [messages[-1]["content"], result])
        else:
            messages.append({"role": "user", "content": result})
    return messages


def _with_tools_as_text(messages: Messages, tools: Messages, format: CallFormat) -> Messages:
    """Into the first message, whatever its role: not every template has a system turn."""
    call = _TAGGED.format('{"name": <its name>, "arguments": <a JSON object>}')
    text = _INSTRUCTIONS.format(
        tools="\n".join(_json(tool["function"]) for tool in tools),
        call=call if format is JSON_OBJECT else format.text("<its name>", "<a JSON object>"),
    )
    return [messages[0] | {"content": joined("\n\n", [text, messages[0]["content"]])}, *messages[1:]]
