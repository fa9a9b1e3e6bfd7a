"""The parts of a chat's request body: its tools and its messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag

from nemo_inference.frontend.constraints import JsonSchema
from nemo_inference.frontend.formats import TOOL_NAME
from nemo_inference.protocols.openai.leniency import IGNORED_IN_HISTORY, OpenAIBody
from nemo_inference.protocols.validation import Text, forms, text_or_list


class Function(OpenAIBody):
    name: str = Field(pattern=f"^{TOOL_NAME}$")
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool = False


class Tool(OpenAIBody):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(OpenAIBody):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(max_length=512, fail_fast=True)


class AllowedToolsChoice(OpenAIBody):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class FunctionCall(OpenAIBody):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the openai package adds it to replies that callers send back


class ToolCall(OpenAIBody):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int | None = None


class TextPart(OpenAIBody):
    type: Literal["text"]
    text: str


class ImageUrl(OpenAIBody):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(OpenAIBody):
    type: Literal["image_url"]
    image_url: ImageUrl


def _part_form(value: object) -> str | None:
    return f"<{value['type']}>" if isinstance(value, dict) and value.get("type") in ("text", "image_url") else None


_Part = Annotated[
    Annotated[TextPart, Tag("<text>")] | Annotated[ImagePart, Tag("<image_url>")],
    forms("a part whose type is 'text' or 'image_url'", _part_form),
]


class Message(OpenAIBody):
    ignored = IGNORED_IN_HISTORY

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),  # NeMo took "User" too
    ]
    content: (
        Annotated[
            Text | Annotated[list[_Part], Field(fail_fast=True), Tag("<list>")],
            forms("a string or a list of parts", text_or_list),
        ]
        | None
    ) = None
    name: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    refusal: str | None = None
    # The openai package adds these to replies that callers send back.
    annotations: list[Any] = []
    parsed: Any = None
