"""What the routes share: the served model, and the checks that a prompt passes before the engine."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.tokenizer import Tokenizer
from nemo_inference.engine.buffer import Call
from nemo_inference.engine.loop import Engine
from nemo_inference.errors import InvalidRequestError
from nemo_inference.query import Query, Sampling

Prompt = str | list[int]


@dataclass(frozen=True)
class Service:
    name: str
    architecture: Architecture
    tokenizer: Tokenizer
    engine: Engine

    @property
    def longest_prompt(self) -> int:
        return self.engine.scheduler.longest_prompt

    @property
    def eos_ids(self) -> frozenset[int]:
        eos = self.tokenizer.eos_id
        return frozenset([eos] if eos is not None and eos < self.architecture.vocab_size else [])

    def encode(
        self, field: str, prompt: Prompt, prefix: Sequence[int] = (), add_special_tokens: bool = False
    ) -> list[int]:
        """A prompt's ids, if the model can take them."""
        if isinstance(prompt, str):
            if len(prompt) > self.longest_prompt * self.tokenizer.longest_piece:  # not worth tokenising
                raise self._too_long(field, f"{len(prompt)} characters")
            prompt = self.tokenizer.encode(prompt, add_special_tokens)
        ids = [*prefix, *prompt]
        if not ids:
            raise InvalidRequestError(field, "a prompt needs at least 1 token")
        if len(ids) > self.longest_prompt:
            raise self._too_long(field, f"{len(ids)} tokens")
        size = self.architecture.vocab_size
        if (outside := next((id for id in ids if not 0 <= id < size), None)) is not None:
            raise InvalidRequestError(field, f"the token id {outside} is outside the vocabulary, 0 to {size - 1}")
        return ids

    def submit(self, field: str, queries: Sequence[Query], streaming: bool = False) -> Call:
        if len(queries) > (capacity := self.engine.buffer.capacity):
            raise InvalidRequestError(field, f"at most {capacity} prompts fit in --max-batch-size plus --max-queue")
        return self.engine.buffer.put(queries, streaming)

    def _too_long(self, field: str, size: str) -> InvalidRequestError:
        by_model = self.longest_prompt == self.architecture.context_length
        limit = "the model's context" if by_model else "the KV cache (--kv-cache-tokens)"
        return InvalidRequestError(field, f"the prompt has {size}, but {limit} holds {self.longest_prompt} tokens")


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
