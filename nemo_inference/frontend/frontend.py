"""The one way into the engine: checks a request, and makes its queries."""

import secrets
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nemo_inference.architecture import Architecture
from nemo_inference.description import Description
from nemo_inference.engine.call import Caller
from nemo_inference.engine.grammar import GrammarCompiler
from nemo_inference.engine.loop import Engine
from nemo_inference.engine.text import EndStrings, TextRules, TextStream, TokenBytes
from nemo_inference.errors import InvalidRequestError, UnknownModelError
from nemo_inference.frontend.constraints import Constraint
from nemo_inference.frontend.generation import Choice, Generation
from nemo_inference.frontend.prompts import EncodedPrompt, PromptEncoder
from nemo_inference.frontend.request import MAX_BIASES, NEMO_EOS, GenerationRequest
from nemo_inference.frontend.sampling_defaults import with_model_defaults
from nemo_inference.frontend.tool_calls import CallReader, call_ids
from nemo_inference.frontend.tool_grammars import with_tools
from nemo_inference.query import LogitBias, Query, Sampling, StopRule
from nemo_inference.tokenization.tokenizer import Tokenizer

_NEMO_NAME = "nemo model"  # what NeMo's server called every model
_PROBE = "<extra_id_1>"


@dataclass(frozen=True)
class Frontend:
    name: str
    architecture: Architecture
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    prompts: PromptEncoder
    grammars: GrammarCompiler
    engine: Engine
    description: Description
    for_nemo_clients: bool  # `/v1` then ignores unknown keys, and its choices have `tokens`
    takes_any_name: bool  # as NeMo's server did, whose clients had no way to learn one
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)

    def check_name(self, model: str | None) -> None:
        if model not in (None, self.name, _NEMO_NAME) and not self.takes_any_name:
            raise UnknownModelError("model", f"this server has only {self.name}")

    def prepare(self, request: GenerationRequest, caller: Caller, waits_for_room: bool = False) -> Generation:
        """Runs in the caller's thread. Cheap checks come first, and the slow grammar and vision tower last."""
        request = with_model_defaults(request, self.sampling_defaults)
        if request.count_field:
            self._check_count(request.count_field, len(request.prompts) * request.candidates, caller, waits_for_room)
        prompts = []
        for index in range(len(request.prompts)):
            if error := caller.lapse(time.monotonic()):
                raise error
            prompts.append(self.prompts.encode(request, index, caller, self.engine))
        constraint = with_tools(request.tool_choice, request.constraint, self.tokenizer)
        max_tokens = self.prompts.longest_prompt if request.max_tokens is None else request.max_tokens
        self._check(request, prompts, max_tokens, constraint)
        return Generation(self.engine.buffer, caller, request, self._choices(request, prompts, max_tokens, constraint))

    def _check_count(self, field: str, queries: int, caller: Caller, waits_for_room: bool) -> None:
        buffer = self.engine.buffer
        limits = (buffer.capacity, "--max-batch-size plus --max-queue"), (caller.most_queries, "--max-per-client")
        most, name = min(limits)
        if queries > most:
            raise InvalidRequestError(field, f"the request needs {queries} sequences; at most {most} fit ({name})")
        if not waits_for_room:
            buffer.check_room(queries, caller)

    def _check(
        self, request: GenerationRequest, prompts: list[EncodedPrompt], max_tokens: int, constraint: Constraint | None
    ) -> None:
        if request.min_tokens > max_tokens:
            raise InvalidRequestError("min_tokens", f"it is more than the most tokens, {max_tokens}")
        self.prompts.check_ids("stop_token_ids", request.stop_token_ids)
        self.prompts.check_ids("logit_bias", (id for id, _ in request.logit_bias))
        if (count := len(request.logit_bias) * len(prompts) * request.candidates) > MAX_BIASES:
            problem = f"the sequences have {count} entries in all; the limit is {MAX_BIASES}"
            raise InvalidRequestError("logit_bias", problem)
        for option in "min_tokens", "ignore_eos", "stop_token_ids":  # a grammar alone decides where its text may end
            if constraint and getattr(request, option):
                raise InvalidRequestError(option, f"it cannot be used together with {constraint.field}")
        if scoring := request.scoring:
            positions = sum(self.prompts.final_length(prompt.ids, max_tokens) for prompt in prompts)
            positions -= 0 if scoring.prompt else sum(len(prompt.ids) for prompt in prompts)
            if (count := positions * request.candidates * (1 + scoring.top)) > request.max_logprobs:
                problem = f"the request could need {count} of them; the limit is {request.max_logprobs}"
                raise InvalidRequestError("logprobs", problem)

    def _choices(
        self, request: GenerationRequest, prompts: list[EncodedPrompt], max_tokens: int, constraint: Constraint | None
    ) -> list[Choice]:
        compiled = self.grammars.compile(constraint.field, constraint.lark()) if constraint else None
        stop_ids = frozenset(request.stop_token_ids).union(() if request.ignore_eos else self.eos_ids)
        end_ids, end_texts = _split_end_strings(self.tokenizer, request.end_strings)
        end_texts += request.end_texts
        functions, ids = {it.name for it in request.tool_choice.functions}, call_ids(request.tool_call_seed)
        samplings = iter(_samplings(request, [prompt.ids for prompt in prompts for _ in range(request.candidates)]))
        choices = []
        for prompt in prompts:
            stops = [stop for stop in (*request.stop, *prompt.answer_ends) if stop]
            token_bytes = _with_markers(self.tokenizer, prompt.answer_ends)
            rules = TextRules(token_bytes, stops, request.min_tokens, stop_ids, prompt.drops_leading_space)
            images, text_rules = prompt.embed_images(), rules if request.detokenize else None
            for _ in range(request.candidates):
                grammar = compiled.fork() if compiled else None
                stop_rules: list[StopRule] = [grammar.is_complete] if grammar else []
                stop_rules += [TextStream(rules).has_stopped] if stops else []
                if end_ids or end_texts:
                    stop_rules.append(EndStrings(self.tokenizer.token_bytes, end_ids, end_texts))
                limits = request.min_tokens, stop_ids, stop_rules, grammar.allowed if grammar else None
                query = Query(prompt.ids, max(1, max_tokens), next(samplings), request.scoring, *limits, images)
                reader = CallReader(functions, ids) if functions else None
                choices.append(Choice(query, text_rules, prompt.echo, max_tokens == 0, reader))
        return choices


def _samplings(request: GenerationRequest, prompts: Sequence[Sequence[int]]) -> list[Sampling]:
    """Each prompt samples as it would alone, and each repeat of a prompt has a random stream of its own."""
    sampling = request.sampling
    if bias := dict(request.logit_bias):
        arrays = np.array([*bias], np.int64), np.array([*bias.values()], np.float32)
        sampling = replace(sampling, logit_bias=LogitBias(*arrays))
    if request.seed is None:
        return [replace(sampling, seed=secrets.randbits(64)) for _ in prompts]
    repeats: Counter[tuple[int, ...]] = Counter()
    settings = []
    for prompt in map(tuple, prompts):
        settings.append(replace(sampling, seed=request.seed, stream=repeats[prompt]))
        repeats[prompt] += 1
    return settings


def _split_end_strings(tokenizer: Tokenizer, end_strings: Sequence[str]) -> tuple[set[int], list[str]]:
    """NeMo matches a string by id if it adds exactly one token to a probe, and otherwise as text."""
    ids, strings = set(), []
    for string in set(end_strings) - {NEMO_EOS}:
        *before, last = tokenizer.encode(_PROBE + string) or [0]
        if before == tokenizer.encode(_PROBE):
            ids.add(last)
        else:
            strings.append(string)
    return ids, strings


def _with_markers(tokenizer: Tokenizer, markers: Sequence[str]) -> TokenBytes:
    """A special token has no text, but one that is a chat format's marker must match as a stop string."""
    if shown := {id: marker.encode() for marker in markers if (id := tokenizer.special_id(marker)) is not None}:
        return lambda id: shown.get(id) or tokenizer.token_bytes(id)
    return tokenizer.token_bytes
