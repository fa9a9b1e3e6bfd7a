"""Fits a conversation's tools, calls and results to what the model's chat template can render."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.nemo_templates import Template
from nemo_inference.frontend.tool_calls import CallReader, call_ids
from nemo_inference.tokenization.chat import Content, Conversation, as_parts

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, reply with:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>"""


class ToolTemplate:
    """Any chat template, with function calling."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._has_tools = _has_tools(template)

    def adapt(self, conversation: Conversation) -> Conversation:
        return conversation if self._has_tools else _with_tools_as_text(conversation)

    def encode(self, conversation: Conversation) -> list[int]:
        """Takes what `adapt` returned."""
        try:
            return self.template.encode(conversation)
        except InvalidRequestError:
            if not any("tool_calls" in message for message in conversation.messages):
                raise
            return self.template.encode(replace(conversation, messages=_with_plain_calls(conversation.messages)))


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


def _has_tools(template: Template) -> bool:
    """Whether the template lists tools, and writes a call in a way that we can read."""
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "called", "arguments": {"a": 1}}}
    listed = {"name": "a_listed_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": call["id"]},
    ]
    try:
        text = template.render(Conversation(messages, [{"type": "function", "function": listed}]))
    except InvalidRequestError:
        return False
    reader = CallReader(["called"], call_ids())
    reader.add(text, final=True)
    return reader.calls == 1 and "a_listed_tool" in text


def _with_plain_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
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


def _with_tools_as_text(conversation: Conversation) -> Conversation:
    """For any other template, the tools, calls and results are written into ordinary messages."""
    messages: list[dict[str, Any]] = []
    for message in map(dict, conversation.messages):
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", [])]
        lines = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        message["content"] = joined("\n", filter(None, lines))
        if message["role"] != "tool":
            messages.append(message)
            continue
        result = joined("\n", ["<tool_response>", message["content"], "</tool_response>"])
        if messages and messages[-1]["role"] == "user":  # templates may insist that turns alternate
            messages[-1]["content"] = joined("\n", [messages[-1]["content"], result])
        else:
            messages.append({"role": "user", "content": result})
    if conversation.tools:
        tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools)
        # Into the first message, whatever its role: not every template has a system turn.
        messages[0]["content"] = joined("\n\n", [_INSTRUCTIONS.format(tools=tools), messages[0]["content"]])
    return replace(conversation, messages=messages, tools=None)
