"""What the routes share: the served model, and the checks that a prompt passes before the engine."""

import secrets
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from nemo_inference.architecture import Architecture
from nemo_inference.description import Description
from nemo_inference.engine.call import Call, Caller
from nemo_inference.engine.grammar import GrammarCompiler
from nemo_inference.engine.loop import Engine
from nemo_inference.errors import InvalidRequestError, PromptTooLongError, UnknownModelError
from nemo_inference.query import Query, Sampling
from nemo_inference.server import visits
from nemo_inference.server.images import Images
from nemo_inference.server.nemo.chat import Template
from nemo_inference.server.policy import Policy
from nemo_inference.tokenization.chat import Conversation
from nemo_inference.tokenization.tokenizer import Tokenizer

Prompt = str | list[int]
T = TypeVar("T")

_CUT_TOKENS = 1024  # far more than cutting a text can add to its count
_NEMO_NAME = "nemo model"  # what NeMo's server called every model


@dataclass(frozen=True)
class Service:
    name: str
    architecture: Architecture
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    chat_template: Template
    sentence_template: Template  # for the chat forms of `sentences`
    grammars: GrammarCompiler
    engine: Engine
    policy: Policy
    description: Description | None = None
    images: Images | None = None  # if the model takes them
    for_nemo_clients: bool = False  # `/v1` then ignores unknown keys, and its choices have `tokens`
    takes_any_name: bool = False  # as NeMo's server did, whose clients had no way to learn one
    job: Caller | None = None  # who asks, if not the HTTP request that this thread is serving

    @property
    def caller(self) -> Caller:
        return self.job or visits.current().caller(self.policy)

    @property
    def longest_prompt(self) -> int:
        return self.engine.schedulers[0].longest_prompt

    @property
    def longest_text(self) -> int:
        """No text of more characters can be a prompt, so none needs to be tokenised to find out."""
        return self.longest_prompt * self.tokenizer.longest_piece

    @property
    def usual_text(self) -> int:
        """Few texts of more characters can be a prompt."""
        return 6 * (self.longest_prompt + _CUT_TOKENS)

    def submit(self, queries: Sequence[Query], streaming: bool = False) -> Call:
        """For the request that this thread is serving."""
        visit = visits.current()
        visit.call = call = self.engine.buffer.put(queries, streaming, visit.caller(self.policy))
        visit.held.callback(call.cancel)
        return call

    def while_awaited(self, items: Iterable[T]) -> Iterator[T]:
        """For long work before the queue, which also ends when the caller leaves or its time runs out."""
        caller = self.caller
        for item in items:
            if error := caller.lapse(time.monotonic()):
                raise error
            yield item

    def check_name(self, model: str | None) -> None:
        if model not in (None, self.name, _NEMO_NAME) and not self.takes_any_name:
            raise UnknownModelError("model", f"this server has only {self.name}")

    def encode(
        self, field: str, prompt: Prompt, prefix: Sequence[int] = (), add_special_tokens: bool = False
    ) -> list[int]:
        """A prompt's ids, if the model can take them."""
        if isinstance(prompt, str):
            self.check_text(field, prompt)
            prompt = self.tokenizer.encode(prompt, add_special_tokens)
        ids = [*prefix, *prompt]
        if not ids:
            raise InvalidRequestError(field, "a prompt needs at least 1 token")
        if len(ids) > self.longest_prompt:
            raise self._too_long(field, f"{len(ids)} tokens")
        self.check_ids(field, ids)
        return ids

    def _check_characters(self, field: str, count: int) -> None:
        if count > self.longest_text:
            raise self._too_long(field, f"{count} characters")

    def check_text(self, field: str, text: str) -> None:
        """Of a text that is likely to be too long, tokenise only a beginning that shows it."""
        self._check_characters(field, len(text))
        end = self.usual_text
        while 2 * end < len(text):
            if len(self.tokenizer.encode(text[:end])) > self.longest_prompt + _CUT_TOKENS:
                raise self._too_long(field, f"{len(text)} characters")
            end *= 2

    def check_ids(self, field: str, ids: Iterable[int]) -> None:
        size = self.architecture.vocab_size
        if (outside := next((id for id in ids if not 0 <= id < size), None)) is not None:
            raise InvalidRequestError(field, f"the token id {outside} is outside the vocabulary, 0 to {size - 1}")

    def check_count(self, field: str, queries: int) -> None:
        """Also refuses a request for which there is no room now, before any work is spent on it."""
        buffer, caller = self.engine.buffer, self.caller
        limits = (buffer.capacity, "--max-batch-size plus --max-queue"), (caller.most_queries, "--max-per-client")
        most, name = min(limits)
        if queries > most:
            raise InvalidRequestError(field, f"the request needs {queries} sequences; at most {most} fit ({name})")
        if not self.job:  # which waits for room
            buffer.check_room(queries, caller)

    def check_conversation(self, field: str, template: Template, conversation: Conversation, size: int) -> None:
        """`size` is about how many characters it has. A template may leave much of that out."""
        self._check_characters(field, size)
        if size > self.usual_text:
            try:
                text = template.render(conversation)
            except InvalidRequestError:  # which encoding it will report, or get round
                return
            self.check_text(field, text)

    def most_tokens(self, prompt: Sequence[int], max_tokens: int) -> int:
        """The length that a prompt and its output can reach."""
        return min(len(prompt) + max_tokens, self.longest_prompt + 1)

    def _too_long(self, field: str, size: str) -> InvalidRequestError:
        by_model = self.longest_prompt == self.architecture.context_length
        limit = "the model's context" if by_model else "the KV cache (--kv-cache-tokens)"
        return PromptTooLongError(field, f"the prompt has {size}, but {limit} holds {self.longest_prompt} tokens")


def seeded(sampling: Sampling, seed: int | None, prompts: Sequence[Sequence[int]]) -> list[Sampling]:
    """Settings for each prompt of a request. A prompt draws as it would alone, and its repeats differ."""
    if seed is None:
        return [replace(sampling, seed=secrets.randbits(64)) for _ in prompts]
    repeats: Counter[tuple[int, ...]] = Counter()
    settings = []
    for prompt in map(tuple, prompts):
        settings.append(replace(sampling, seed=seed, stream=repeats[prompt]))
        repeats[prompt] += 1
    return settings
