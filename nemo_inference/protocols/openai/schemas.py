"""The request bodies. A field that is not here is refused by name, but for those that `leniency` lets through."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, Tag
from pydantic_core import from_json

from nemo_inference.frontend.constraints import JsonSchema
from nemo_inference.frontend.request import MAX_BIASES
from nemo_inference.protocols.openai.leniency import IGNORED_IN_REQUEST, OpenAIBody
from nemo_inference.protocols.openai.message_schemas import AllowedToolsChoice, Message, Tool
from nemo_inference.protocols.validation import UNSUPPORTED, Text, Timeout, TokenIds, forms, refusal, text_or_list

MAX_TOP_LOGPROBS = 20

_SchemaOrText = Annotated[
    JsonSchema, BeforeValidator(lambda value: from_json(value) if isinstance(value, str) else value)
]


class StreamOptions(OpenAIBody):
    include_usage: bool = False
    include_obfuscation: bool = False  # changes no output
    continuous_usage_stats: bool = False


class NamedSchema(OpenAIBody):
    json_schema: JsonSchema = Field({}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = False  # refuses a keyword that cannot be enforced, which is otherwise skipped


class ResponseFormat(OpenAIBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]
_Grammar = Annotated[str, Field(max_length=1 << 16)]  # it is converted in Python, which holds the GIL


class StructuredOutputs(OpenAIBody):
    json_schema: _SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: _Grammar | None = None


_Stop = Annotated[str, Field(max_length=1024)]
_Stops = Annotated[
    Annotated[_Stop, Tag("<text>")] | Annotated[list[_Stop], Field(max_length=256, fail_fast=True), Tag("<list>")],
    forms("a string or a list of strings", text_or_list),
]


def _from_whole_float(value: object) -> object:
    """NeMo's clients may send a slider's 5.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _not_zero(count: int) -> int:
    if not count:
        raise ValueError("Input should be at least 1, or -1")
    return count


def _few_biases(biases: object) -> object:
    """Runs before the entries are validated, which is slow for millions of them."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"it has {len(biases)} entries; the limit is {MAX_BIASES}")
    return biases


_Biases = Annotated[
    dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
    BeforeValidator(_few_biases),
]


class GenerationBody(OpenAIBody):
    """What completions and chat have in common."""

    ignored = IGNORED_IN_REQUEST

    model: str | None = None
    n: int = Field(1, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: Annotated[int, BeforeValidator(_from_whole_float)] = Field(0, ge=-1)  # 0 and -1 are both off
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    logit_bias: _Biases = {}
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, gt=0)
    stop: _Stops = []
    end_strings: list[_Stop] = Field([], max_length=256, fail_fast=True)  # NeMo's, which stay in the text
    stop_token_ids: TokenIds = Field([], max_length=256)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1, max_length=MAX_BIASES)] | None = None
    bad_words: list[Annotated[str, Field(pattern=r"\S", max_length=256)]] = Field([], max_length=1024, fail_fast=True)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    return_token_ids: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), AfterValidator(_not_zero)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str = Field("", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)  # cheaper than a copy
    guided_json: _SchemaOrText | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: _Grammar | None = None
    timeout: Timeout = None
    user: str | None = None  # the client, where there is no API key
    # vLLM's clients send these at their defaults, which ask for nothing.
    use_beam_search: Literal[False] = False
    length_penalty: float = Field(1, ge=1, le=1)


def _prompts_form(value: object) -> str | None:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        return "<texts>" if isinstance(value[0], str) else "<lists>"
    return text_or_list(value)


_Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None


def _from_flag(logprobs: object) -> object:
    """NeMo's clients send true or false."""
    return 0 if logprobs is True else None if logprobs is False else logprobs


class CompletionBody(GenerationBody):
    prompt: Annotated[
        Text
        | Annotated[TokenIds, Tag("<list>")]
        | Annotated[list[str], Field(fail_fast=True), Tag("<texts>")]
        | Annotated[list[TokenIds], Field(fail_fast=True), Tag("<lists>")],
        forms("a string, a list of token ids, or a list of either", _prompts_form),
    ]
    max_tokens: int = Field(16, ge=0)
    best_of: int | None = Field(None, ge=1)
    echo: bool = False
    logprobs: Annotated[_Alternatives, BeforeValidator(_from_flag, _Alternatives | bool)] = None
    add_special_tokens: bool = True
    suffix: Literal[""] = ""


class ConversationBody(OpenAIBody):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[Tool] = Field([], max_length=512, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    sanitize_control_tokens: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


def _tool_choice_form(value: object) -> str | None:
    if isinstance(value, dict):
        return "<allowed>" if value.get("type") == "allowed_tools" else "<tool>"
    return "<text>" if isinstance(value, str) else None


class ChatBody(ConversationBody, GenerationBody):
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: Annotated[
        Annotated[Literal["auto", "none", "required"], Tag("<text>")]
        | Annotated[Tool, Tag("<tool>")]
        | Annotated[AllowedToolsChoice, Tag("<allowed>")],
        forms("'auto', 'none', 'required', a function or allowed_tools", _tool_choice_form),
    ] = "auto"
    parallel_tool_calls: bool | None = None
    separate_reasoning: bool | None = None  # SGLang's
    include_reasoning: bool | None = None  # these two are vLLM's
    thinking_token_budget: int | None = Field(None, ge=-1)  # -1 is no limit
    modalities: list[Literal["text"]] = Field(["text"], fail_fast=True)
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False


_Unsupported = Annotated[None, refusal(UNSUPPORTED)]


class NemoCompletionBody(CompletionBody):
    """NeMo ignored the keys that it did not know, and its clients may send some."""

    model_config = ConfigDict(extra="allow")


class NemoMessage(Message):
    """NeMo read only the role and the content, and rows of its chat data hold more, such as `label`."""

    model_config = ConfigDict(extra="allow")

    audio: _Unsupported = None
    function_call: _Unsupported = None


class NemoChatBody(ChatBody):
    """NeMo ignored the keys that it did not know, but those that OpenAI's API defines must not be."""

    model_config = ConfigDict(extra="allow")

    messages: list[NemoMessage] = Field(min_length=1, fail_fast=True)  # type: ignore[assignment]
    audio: _Unsupported = None
    function_call: _Unsupported = None
    functions: _Unsupported = None
    verbosity: _Unsupported = None
    web_search_options: _Unsupported = None


class TokenizeBody(ConversationBody):
    """Takes `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], fail_fast=True)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(OpenAIBody):
    model: str | None = None
    tokens: TokenIds
