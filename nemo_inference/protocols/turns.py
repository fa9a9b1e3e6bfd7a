"""Gathers the items or blocks of the Responses and Messages APIs into the request that chat completions would make."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Field

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.constraints import JsonSchema
from nemo_inference.frontend.conversations import joined
from nemo_inference.frontend.formats import TOOL_NAME
from nemo_inference.frontend.request import (
    DEFAULTABLE,
    ChatPrompt,
    FunctionSpec,
    GenerationRequest,
    ImageInput,
    ToolChoice,
)
from nemo_inference.protocols.openai.leniency import IGNORED_IN_REQUEST, OpenAIBody
from nemo_inference.protocols.validation import Timeout, forms
from nemo_inference.query import Sampling
from nemo_inference.tokenization.chat import Content, Conversation

_SAMPLING_FIELDS = "repetition_penalty", "frequency_penalty", "presence_penalty", "temperature", "top_p", "min_p"

Part = str | ImageInput
ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]
StopString = Annotated[str, Field(max_length=1024)]
StopStrings = Annotated[list[StopString], Field(max_length=256, fail_fast=True)]


def by_type(*types: str, default: str | None = None) -> Discriminator:
    """For objects that are told apart by their `type`, and tagged with it in angle brackets."""

    def choose(value: object) -> str | None:
        kind = value.get("type") or default if isinstance(value, dict) else getattr(value, "type", None)
        return f"<{kind}>" if kind in types else None

    return forms(f"an object whose type is {' or '.join(map(repr, types))}", choose)


def only_tools_of(own: str) -> BeforeValidator:
    """Refuses a hosted tool by its type, before any of its other fields."""

    def check(tool: object) -> object:
        if isinstance(tool, dict) and (kind := tool.get("type") or own) != own:
            raise ValueError(f"{kind!s:.60} is not supported; this server hosts no tools, and takes the type {own!r}")
        return tool

    return BeforeValidator(check)


class TemplateOptions(OpenAIBody):
    ignored = IGNORED_IN_REQUEST

    model: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class SamplingOptions(TemplateOptions):
    """The fields of chat completions that both APIs take, most of them beyond their makers' own."""

    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, gt=0)
    seed: int | None = None
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    stream: bool = False
    timeout: Timeout = None

    def request(self, field: str, max_tokens: int | None) -> "partial[GenerationRequest]":
        """Call it with the API's own fields. `field` holds the conversation."""
        return partial(
            GenerationRequest,
            prompt_field=lambda _: field,
            count_field=field,
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            sampling=Sampling(top_k=max(0, self.top_k), **{name: getattr(self, name) for name in _SAMPLING_FIELDS}),
            unset=DEFAULTABLE - self.model_fields_set - (set() if max_tokens is None else {"max_tokens"}),
            model=self.model,
            seed=self.seed,
            ignore_eos=self.ignore_eos,
        )


class Turns:
    """A conversation, in the order in which its parts are added."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []  # each `content` is a list of parts

    @property
    def ends_with_answer(self) -> bool:
        """Whether the last message is the assistant's, with text and no call."""
        last = self._last("assistant")
        return bool(last and any(last["content"]) and "tool_calls" not in last)

    def add_message(self, role: str, parts: Iterable[Part], merge: bool = False) -> None:
        """System messages in a row are always merged, as many templates take only one. So is the text around calls."""
        last = self._last(role)
        if last is None or not (merge or role == "system" or "tool_calls" in last or not last["content"]):
            self._messages.append(last := {"role": role, "content": []})
        last["content"] += parts

    def add_thought(self, text: str) -> None:
        if text:
            self._assistant().setdefault("reasoning_content", []).append(text)

    def add_call(self, id: str, name: str, arguments: object) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: Iterable[Part]) -> None:
        self._messages.append({"role": "tool", "content": [*parts], "tool_call_id": call_id})

    def prompt(
        self, field: str, tools: list[dict[str, Any]], options: TemplateOptions, continues: bool = False
    ) -> ChatPrompt:
        if not self._messages:
            raise InvalidRequestError(field, "it must hold a message")
        messages: list[dict[str, Any]] = [
            message | {"content": joined("\n", map(_content, message["content"]))} for message in self._messages
        ]
        for message in messages:
            if "reasoning_content" in message:
                message["reasoning_content"] = "\n".join(message["reasoning_content"])
        images = [part for message in self._messages for part in message["content"] if isinstance(part, ImageInput)]
        conversation = Conversation(messages, tools or None, not continues, continues, options.chat_template_kwargs)
        return ChatPrompt(conversation, images)

    def _last(self, role: str) -> dict[str, Any] | None:
        return self._messages[-1] if self._messages and self._messages[-1]["role"] == role else None

    def _assistant(self) -> dict[str, Any]:
        self.add_message("assistant", [], merge=True)
        return self._messages[-1]


def _content(part: Part) -> Content:
    return part if isinstance(part, str) else [{"type": "image"}]


def listed_tool(name: str, description: str | None, parameters: JsonSchema | None) -> dict[str, Any]:
    """A function as chat templates expect it."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def choose_tools(
    functions: Sequence[FunctionSpec], mode: str, names: Sequence[str] | None, parallel: bool | None
) -> ToolChoice:
    """`mode` is auto, none or required. `names`, if given, are the only functions that may be called."""
    by_name = {function.name: function for function in functions}
    if len(by_name) < len(functions):
        raise InvalidRequestError("tools", "two have the same name")
    if unknown := [name for name in names or () if name not in by_name]:
        raise InvalidRequestError("tool_choice", f"{unknown[0]} is not in tools")
    callable = functions if names is None else [by_name[name] for name in dict.fromkeys(names)]
    if mode == "required" and not callable:
        raise InvalidRequestError("tool_choice", "it asks for a call, and so needs tools")
    return ToolChoice([] if mode == "none" else callable, mode == "required", parallel)
