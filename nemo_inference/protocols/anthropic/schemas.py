"""The bodies of requests to the Messages API, and their content blocks."""

from typing import Annotated, Any, Literal

from pydantic import Field, Tag

from nemo_inference.frontend.constraints import JsonSchema
from nemo_inference.protocols.openai.leniency import OpenAIBody
from nemo_inference.protocols.turns import (
    SamplingOptions,
    StopStrings,
    TemplateOptions,
    ToolName,
    by_type,
    only_tools_of,
)
from nemo_inference.protocols.validation import Text, forms, refusal, text_or_list

_TEXT_OR_BLOCKS = forms("a string or a list of blocks", text_or_list)


class _Cacheable(OpenAIBody):
    cache_control: Any = None  # every prefix is cached anyway


class TextBlock(_Cacheable):
    type: Literal["text"]
    text: str
    # The anthropic package adds these to replies that callers send back.
    citations: Any = None
    parsed_output: Any = None


class Base64Source(OpenAIBody):
    type: Literal["base64"]
    data: str
    media_type: str | None = None  # the file itself says what format it has


class UrlSource(OpenAIBody):
    type: Literal["url"]
    url: str


class ImageBlock(_Cacheable):
    type: Literal["image"]
    source: Annotated[
        Annotated[Base64Source, Tag("<base64>")] | Annotated[UrlSource, Tag("<url>")], by_type("base64", "url")
    ]


class ToolUseBlock(_Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: Any = None


_ResultBlock = Annotated[
    Annotated[TextBlock, Tag("<text>")] | Annotated[ImageBlock, Tag("<image>")], by_type("text", "image")
]


class ToolResultBlock(_Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Text | Annotated[list[_ResultBlock], Field(fail_fast=True), Tag("<list>")], _TEXT_OR_BLOCKS] = ""
    is_error: bool = False


class ThinkingBlock(OpenAIBody):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class RedactedThinkingBlock(OpenAIBody):
    """Another provider's, which only that provider can read."""

    type: Literal["redacted_thinking"]
    data: str


ContentBlock = Annotated[
    Annotated[TextBlock, Tag("<text>")]
    | Annotated[ImageBlock, Tag("<image>")]
    | Annotated[ToolUseBlock, Tag("<tool_use>")]
    | Annotated[ToolResultBlock, Tag("<tool_result>")]
    | Annotated[ThinkingBlock, Tag("<thinking>")]
    | Annotated[RedactedThinkingBlock, Tag("<redacted_thinking>")],
    by_type("text", "image", "tool_use", "tool_result", "thinking", "redacted_thinking"),
]


class AnthropicMessage(OpenAIBody):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Text | Annotated[list[ContentBlock], Field(fail_fast=True), Tag("<list>")], _TEXT_OR_BLOCKS]


class AnthropicTool(_Cacheable):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonSchema
    strict: bool = False
    eager_input_streaming: bool = True  # arguments always stream as they are written
    defer_loading: Literal[False] = False


class AnthropicToolChoice(OpenAIBody):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(OpenAIBody):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"  # the summary is the whole thought


class OutputFormat(OpenAIBody):
    type: Literal["json_schema"]
    json_schema: JsonSchema = Field(alias="schema")


class OutputConfig(OpenAIBody):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class RequestMetadata(OpenAIBody):
    user_id: str | None = None


class CountTokensBody(TemplateOptions, _Cacheable):
    messages: list[AnthropicMessage] = Field(min_length=1, fail_fast=True)
    system: Annotated[Text | Annotated[list[TextBlock], Field(fail_fast=True), Tag("<list>")], _TEXT_OR_BLOCKS] = ""
    tools: list[Annotated[AnthropicTool, only_tools_of("custom")]] = Field([], max_length=512, fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    speed: str | None = None  # changes no output


class MessagesBody(CountTokensBody, SamplingOptions):
    max_tokens: int = Field(ge=0)  # 0 only fills the prefix cache
    stop_sequences: StopStrings = []
    metadata: RequestMetadata = RequestMetadata()
    thread: Annotated[None, refusal("this server keeps no threads; send the whole conversation")] = None
    # These change no output.
    service_tier: str | None = None
    inference_geo: str | None = None

    @property
    def user(self) -> str | None:
        """The client, where there is no API key."""
        return self.metadata.user_id
