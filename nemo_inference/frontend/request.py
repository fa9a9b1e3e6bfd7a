"""What every protocol translates its body into. A `field` is the name that an error gives that part of the body."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nemo_inference.frontend.constraints import Constraint, JsonSchema
from nemo_inference.query import Sampling, Scoring
from nemo_inference.tokenization.chat import Conversation

MAX_BIASES = 1 << 18  # for all of a request's sequences together, since each step applies them all
NEMO_EOS = "<|endoftext|>"  # among `end_strings` it means the EOS id, for every tokenizer
DEFAULTABLE = frozenset({"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_tokens"})


class ImageInput(NamedTuple):
    field: str  # of the message's part
    url_field: str
    url: str
    one_tile: bool


class ChatPrompt(NamedTuple):
    """An assistant's message may hold its thought as `reasoning_content`, whatever the template calls that."""

    conversation: Conversation
    images: Sequence[ImageInput] = ()


class NemoChatPrompt(NamedTuple):
    """A conversation in `/generate`'s `sentences`, for which a NeMo checkpoint may have a separate template."""

    messages: list[dict[str, Any]]


Prompt = str | list[int] | ChatPrompt | NemoChatPrompt


class FunctionSpec(NamedTuple):
    name: str
    parameters: JsonSchema | None
    strict: bool


class ToolChoice(NamedTuple):
    functions: Sequence[FunctionSpec] = ()  # those that the reply may call
    required: bool = False
    parallel: bool | None = None  # None allows several calls only where no grammar forces a call


class Reasoning(NamedTuple):
    """How a chat model thinks before it answers."""

    separate: bool = False  # the thought comes as `ReasoningEvent`s; otherwise it is text, with its markers
    enabled: bool | None = None  # sets the template's switch, if it has one
    effort: str | None = None  # as OpenAI names them; refused if the template has neither efforts nor a switch
    effort_field: str = "reasoning_effort"
    budget: int | None = None  # after this many tokens of thought, the model is made to close it


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    prompts: Sequence[Prompt]
    prompt_field: Callable[[int], str]  # given a prompt's index
    count_field: str | None  # blamed for too many sequences; None for no limit, with `Generation.run_in_parts`
    max_tokens: int | None  # None fills the context, and 0 only scores the prompt
    min_tokens: int = 0
    model: str | None = None  # which may name an adapter
    n: int = 1  # choices for each prompt
    best_of: int | None = None  # if more than `n`, the likeliest `n` are kept
    sampling: Sampling  # the front end fills in its seed, stream and logit bias
    unset: Collection[str] = ()  # those of `DEFAULTABLE` that the caller left out, and the model's defaults may fill
    logit_bias: Sequence[tuple[int, float]] = ()  # of two entries for one token id, the later counts
    seed: int | None = None
    scoring: Scoring | None = None
    prompt_logprobs: int | None = None  # asks for a `PromptScoresEvent`, with this many alternatives
    max_logprobs: float = math.inf  # in the whole reply, alternatives included
    add_special_tokens: bool = False
    truncate_prompt: int | None = None  # to this many tokens; -1 is as many as leave room for `max_tokens`
    truncation_side: str = "left"  # where tokens are dropped
    cache_salt: str = ""
    add_bos: bool = False
    stop: Sequence[str] = ()  # cut from the text
    include_stop: bool = False  # the stop string or token stays in the text
    skip_special_tokens: bool = True
    allowed_token_ids: Collection[int] = ()  # if any
    bad_words: Sequence[str] = ()
    stop_token_ids: Collection[int] = ()
    ignore_eos: bool = False
    end_strings: Sequence[str] = ()  # NeMo's: they stay in the text, and one that is a single token matches by id
    end_texts: Sequence[str] = ()  # like `end_strings`, but always matched as text
    constraint: Constraint | None = None  # on a reply that calls no tool
    tool_choice: ToolChoice = ToolChoice()  # noqa: RUF009 (immutable)
    tool_call_seed: int | None = None  # makes the calls' ids reproducible
    reasoning: Reasoning = Reasoning()  # noqa: RUF009 (immutable)
    echo: bool = False  # the prompt's tokens and text come before the new ones
    detokenize: bool = True  # if false, a choice has only a `ScoresEvent` and a `FinishEvent`

    @property
    def candidates(self) -> int:
        """How many sequences are generated for each prompt."""
        return self.best_of or self.n
