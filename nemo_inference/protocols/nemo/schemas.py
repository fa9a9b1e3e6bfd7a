"""The request bodies. As in NeMo, a key that is not here is ignored, unless it constrains the output."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, Tag

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.request import NEMO_EOS
from nemo_inference.protocols.validation import Body, Text, Timeout, TokenIds, forms, refusal, text_or_list
from nemo_inference.query import Sampling, Scoring

MAX_PROMPTS = 128


class ChatMessage(Body):
    model_config = ConfigDict(extra="ignore")

    role: str
    content: str


class CollatedTurn(Body):
    """One turn of several conversations, as a DataLoader collates them."""

    model_config = ConfigDict(extra="ignore")

    role: list[str] = Field(min_length=1, fail_fast=True)
    content: list[str] = Field(fail_fast=True)


def _has_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


Sentence = Annotated[
    Text | Annotated[TokenIds, Tag("<list>")] | Annotated[list[ChatMessage], Field(fail_fast=True), Tag("<chat>")],
    forms(
        "a string or a list of token ids or of messages",
        lambda value: "<chat>" if _has_objects(value) else text_or_list(value),
    ),
]


def _sentences(most: int | None) -> Any:
    return Annotated[
        Annotated[list[Sentence], Field(min_length=1, max_length=most, fail_fast=True), Tag("<list>")]
        | Annotated[list[CollatedTurn], Field(fail_fast=True), Tag("<turns>")],
        forms("a list", lambda value: "<turns>" if _has_objects(value) else "<list>"),
    ]


Sentences: Any = _sentences(None)
_FewSentences: Any = _sentences(MAX_PROMPTS)


class GenerateOptions(Body):
    """What `/generate`, the Python calls and the script's `inference` keys have in common."""

    tokens_to_generate: int = Field(64, ge=1)
    min_tokens_to_generate: int = Field(0, ge=0)
    greedy: bool = False
    temperature: float = Field(1.0, ge=0, le=100)
    top_k: float = Field(0, ge=0)
    top_p: float = Field(0.9, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=1)
    add_BOS: bool = False
    end_strings: list[Annotated[str, Field(max_length=1024)]] = Field([NEMO_EOS], max_length=256, fail_fast=True)
    compute_logprob: bool = False
    all_probs: bool = False
    random_seed: int | None = Field(None, ge=0)
    neighbors: int | None = Field(None, ge=0)  # for retrieval models; GPT has no use for it
    task_ids: Any = None

    @property
    def sampling(self) -> Sampling:
        if self.greedy or self.temperature == 0:
            return Sampling(temperature=0)
        if self.top_k % 1:
            raise InvalidRequestError("top_k", "Input should be a whole number")
        return Sampling(
            repetition_penalty=self.repetition_penalty,
            temperature=self.temperature,
            top_k=int(self.top_k),
            top_p=self.top_p or 1.0,
        )

    @property
    def scoring(self) -> Scoring | None:
        return Scoring(prompt=True, vocabulary=self.all_probs) if self.compute_logprob or self.all_probs else None


class GenerateBody(GenerateOptions):
    model_config = ConfigDict(extra="allow")

    sentences: _FewSentences
    timeout: Timeout = None
    user: Any = None  # the client, if it is a string and there is no API key


class MegatronBody(Body):
    model_config = ConfigDict(extra="allow")

    # The first error is the one reported, and these say more than that `prompts` is missing.
    sentences: Annotated[None, refusal("this route takes prompts instead")] = None
    max_len: Annotated[None, refusal("this route takes tokens_to_generate instead")] = None
    beam_width: Annotated[None, refusal("beam search is not supported")] = None

    prompts: list[str] = Field(min_length=1, max_length=MAX_PROMPTS, fail_fast=True)
    tokens_to_generate: int = Field(64, ge=0)
    logprobs: bool = False
    temperature: float = Field(1.0, ge=0, le=100)
    top_k: int = Field(0, ge=0, le=1000)
    top_p: float = Field(0.0, ge=0, le=1)
    add_BOS: bool = False
    random_seed: int | None = Field(None, ge=0)
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False
    timeout: Timeout = None
    user: Any = None  # the client, if it is a string and there is no API key
    no_log: bool = False  # prompts are never logged
    # Only their defaults, which ask for nothing.
    top_p_decay: Literal[0] = 0
    top_p_bound: Literal[0] = 0
    prevent_newline_after_colon: Literal[False] = False
    stop_token: Literal[50256] = 50256
    length_penalty: Literal[1] = 1
