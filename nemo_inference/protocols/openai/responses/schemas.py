"""The body of a request to the Responses API, and its input items."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag

from nemo_inference.frontend.constraints import JsonSchema
from nemo_inference.protocols.openai.leniency import OpenAIBody
from nemo_inference.protocols.openai.schemas import NamedSchema
from nemo_inference.protocols.turns import SamplingOptions, StopString, StopStrings, ToolName, by_type, only_tools_of
from nemo_inference.protocols.validation import Text, forms, text_or_list

MAX_ITEMS = 1 << 16  # in a conversation, with those of earlier responses

_Ignored = Annotated[Any, Field(exclude=True)]  # comes back with earlier output, and is not shown to the model


class ResponseText(OpenAIBody):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: _Ignored = None
    logprobs: _Ignored = None
    parsed: _Ignored = None
    prompt_cache_breakpoint: _Ignored = None


class ResponseRefusal(OpenAIBody):
    type: Literal["refusal"]
    refusal: str


class ResponseImage(OpenAIBody):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"
    prompt_cache_breakpoint: _Ignored = None


ResponsePart = Annotated[
    Annotated[ResponseText, Tag("<input_text>")]
    | Annotated[ResponseText, Tag("<output_text>")]
    | Annotated[ResponseImage, Tag("<input_image>")]
    | Annotated[ResponseRefusal, Tag("<refusal>")],
    by_type("input_text", "output_text", "input_image", "refusal"),
]
_Parts = Annotated[
    Text | Annotated[list[ResponsePart], Field(fail_fast=True), Tag("<list>")],
    forms("a string or a list of parts", text_or_list),
]


class _Item(OpenAIBody):
    id: _Ignored = None
    status: _Ignored = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts
    phase: _Ignored = None


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: list[ResponseText] = Field([], fail_fast=True)
    summary: list[ResponseText] = Field([], fail_fast=True)
    encrypted_content: _Ignored = None


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: _Ignored = None
    caller: _Ignored = None


class CallOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Parts
    name: _Ignored = None
    caller: _Ignored = None


class ItemReference(OpenAIBody):
    type: Literal["item_reference"]
    id: str


def _typed(item: object) -> object:
    """A message and a reference may both come without their type."""
    if isinstance(item, dict) and not item.get("type") and item.keys() - {"type"} == {"id"}:
        return item | {"type": "item_reference"}
    return item


Item = MessageItem | ReasoningItem | CallItem | CallOutputItem
InputItem = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[CallItem, Tag("<function_call>")]
    | Annotated[CallOutputItem, Tag("<function_call_output>")]
    | Annotated[ItemReference, Tag("<item_reference>")],
    by_type("message", "reasoning", "function_call", "function_call_output", "item_reference", default="message"),
    BeforeValidator(_typed),
]


class FunctionName(OpenAIBody):
    type: Literal["function"] = "function"
    name: ToolName


class FunctionTool(FunctionName):
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool = False
    defer_loading: Literal[False] = Field(False, exclude=True)
    output_schema: _Ignored = None


class AllowedFunctions(OpenAIBody):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[FunctionName, only_tools_of("function")]] = Field(fail_fast=True)


def _tool_choice_form(value: object) -> str | None:
    if isinstance(value, dict):
        return "<allowed>" if value.get("type") == "allowed_tools" else "<function>"
    return "<text>" if isinstance(value, str) else None


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(OpenAIBody):
    format: TextFormat = TextFormat.model_validate({"type": "text"})
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(OpenAIBody):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # The whole thought is returned, in place of a summary.
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None


class ResponseStreamOptions(OpenAIBody):
    """These change nothing: the last event always has the usage."""

    include_obfuscation: bool = False
    include_usage: bool = False


def _no_logprobs(name: object) -> object:
    if name == "message.output_text.logprobs":
        raise ValueError("log-probabilities are not supported on this route; /v1/chat/completions has them")
    return name


class ResponseBody(SamplingOptions):
    input: Annotated[
        Text | Annotated[list[InputItem], Field(fail_fast=True), Tag("<list>")],
        forms("a string or a list of items", text_or_list),
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    stop: Annotated[
        Annotated[StopString, Tag("<text>")] | Annotated[StopStrings, Tag("<list>")],
        forms("a string or a list of strings", text_or_list),
    ] = []
    tools: list[Annotated[FunctionTool, only_tools_of("function")]] = Field([], max_length=512, fail_fast=True)
    tool_choice: Annotated[
        Annotated[Literal["auto", "none", "required"], Tag("<text>")]
        | Annotated[FunctionName, only_tools_of("function"), Tag("<function>")]
        | Annotated[AllowedFunctions, Tag("<allowed>")],
        forms("'auto', 'none', 'required', a function or allowed_tools", _tool_choice_form),
    ] = "auto"
    parallel_tool_calls: bool | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: dict[str, str] = {}
    user: str | None = None  # the client, where there is no API key
    # These change no output. `include` and `max_tool_calls` are about hosted tools and encrypted reasoning.
    include: list[Annotated[str, BeforeValidator(_no_logprobs)]] = Field([], fail_fast=True)
    max_tool_calls: int | None = None
    stream_options: ResponseStreamOptions | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    # Only their defaults, which ask for nothing.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
