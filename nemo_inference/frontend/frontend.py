"""The one way into the engine: checks a request, and makes its queries."""

import secrets
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np

from nemo_inference.architecture import Architecture
from nemo_inference.description import Description
from nemo_inference.engine.call import Caller
from nemo_inference.engine.grammar import GrammarCompiler
from nemo_inference.engine.loop import Engine
from nemo_inference.errors import InvalidRequestError, UnknownModelError
from nemo_inference.frontend.constraints import Constraint
from nemo_inference.frontend.generation import Choice, Generation
from nemo_inference.frontend.prompts import EncodedPrompt, PromptEncoder
from nemo_inference.frontend.reasoning import ReplyReader
from nemo_inference.frontend.replies import ReplyPlan, plan_reply
from nemo_inference.frontend.request import MAX_BIASES, NEMO_EOS, GenerationRequest
from nemo_inference.frontend.rules import RequestRecipe, RuleMaker, TextRecipe
from nemo_inference.frontend.sampling_defaults import with_model_defaults
from nemo_inference.query import LogitBias, Query, Sampling, Scoring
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
    separate_reasoning: bool = False  # for a chat completion that does not say
    own_adapter: str = ""  # the id of the one that `name` stands for, if any
    first_adapters: Mapping[str, str] = field(default_factory=dict)  # the ids of those that were named at the start

    def at(self, now: datetime) -> "Frontend":
        """With the clock stopped for chat templates, so that all of a job's prompts have one date."""
        return replace(self, prompts=replace(self.prompts, now=now))

    @property
    def adapters(self) -> dict[str, str]:
        """The ids of the adapters that `model` can choose now, by name."""
        changed = {**self.first_adapters, **self.engine.buffer.model_state.adapters}
        return {name: id for name, id in changed.items() if id}

    def check_name(self, model: str | None) -> str:
        """Gives the id of its adapter, or else an empty one."""
        if model is None or model == self.name:
            return self.own_adapter
        if model in (adapters := self.adapters):
            return adapters[model]
        if model != _NEMO_NAME and not self.takes_any_name:
            others = " and the adapters that /v1/models lists" * bool(adapters)
            raise UnknownModelError("model", f"this server has only {self.name}{others}")
        return self.own_adapter

    def prepare(self, request: GenerationRequest, caller: Caller, waits_for_room: bool = False) -> Generation:
        """Runs in the caller's thread. Cheap checks come first, and the slow grammar and vision tower last."""
        request = with_model_defaults(request, self.sampling_defaults)
        if request.count_field:
            self._check_count(request.count_field, len(request.prompts) * request.candidates, caller, waits_for_room)
        # The salt also keeps apart the images that the vision tower has cached.
        salted = replace(caller, tenant=f"{caller.tenant}\0{request.cache_salt}") if request.cache_salt else caller
        prompts = []
        for index in range(len(request.prompts)):
            if error := caller.lapse(time.monotonic()):
                raise error
            prompts.append(self.prompts.encode(request, index, salted, self.engine))
        plan = ReplyPlan(request.constraint)
        if phase := prompts[0].phase:  # a chat has one prompt
            plan = plan_reply(request, self.prompts.chat, self.grammars, phase)
        max_tokens = self.prompts.longest_prompt if request.max_tokens is None else request.max_tokens
        self._check(request, prompts, max_tokens, plan.constraint)
        return Generation(self.engine.buffer, caller, request, self._choices(request, prompts, max_tokens, plan))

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
        self.prompts.check_ids("allowed_token_ids", request.allowed_token_ids)
        if (
            request.min_tokens
            and (ids := {*request.allowed_token_ids})
            and ids <= {*request.stop_token_ids, *self.eos_ids}
        ):
            raise InvalidRequestError("allowed_token_ids", "min_tokens bars all of them")
        self.prompts.check_ids("logit_bias", (id for id, _ in request.logit_bias))
        if (count := len(request.logit_bias) * len(prompts) * request.candidates) > MAX_BIASES:
            problem = f"the sequences have {count} entries in all; the limit is {MAX_BIASES}"
            raise InvalidRequestError("logit_bias", problem)
        for option in "min_tokens", "ignore_eos", "stop_token_ids":  # a grammar alone decides where its text may end
            if constraint and getattr(request, option):
                raise InvalidRequestError(option, f"it cannot be used together with {constraint.field}")
        if scoring := _scoring(request):
            positions = sum(self.prompts.final_length(prompt.ids, max_tokens) for prompt in prompts)
            positions -= 0 if scoring.prompt else sum(len(prompt.ids) for prompt in prompts)
            if (count := positions * request.candidates * (1 + scoring.top)) > request.max_logprobs:
                problem = f"the request could need {count} of them; the limit is {request.max_logprobs}"
                raise InvalidRequestError("logprobs" if request.scoring else "prompt_logprobs", problem)

    def _choices(
        self, request: GenerationRequest, prompts: list[EncodedPrompt], max_tokens: int, plan: ReplyPlan
    ) -> list[Choice]:
        stop_ids = frozenset(request.stop_token_ids).union(() if request.ignore_eos else self.eos_ids)
        end_ids, end_texts = _split_end_strings(self.tokenizer, request.end_strings)
        bans, ends = (list(request.allowed_token_ids), request.bad_words), (end_ids, [*end_texts, *request.end_texts])
        shared = RequestRecipe(stop_ids, request.min_tokens, plan.constraint, plan.thought, plan.budget, *bans, *ends)
        maker, scoring = (
            RuleMaker(shared, self.tokenizer, self.grammars, self.architecture.vocab_size),
            _scoring(request),
        )
        samplings = iter(_samplings(request, [prompt.ids for prompt in prompts for _ in range(request.candidates)]))
        choices, adapter = [], self.check_name(request.model)
        for prompt in prompts:
            text, images = _text_recipe(self.tokenizer, request, prompt, stop_ids), prompt.embed_images()
            rules, recipe = text.rules(self.tokenizer), (shared, text)
            for _ in range(request.candidates):
                stop_rules, filter = maker.make(rules)
                limits = request.min_tokens, stop_ids, stop_rules, filter
                inputs = images, request.cache_salt, adapter
                query = Query(prompt.ids, max(1, max_tokens), next(samplings), scoring, *limits, *inputs)
                query = replace(query, recipe=recipe) if stop_rules else query
                reader = ReplyReader(plan.thought, plan.calls, request.skip_special_tokens) if plan.thought else None
                choices.append(Choice(query, request, rules, prompt.echo, reader))
        return choices


def _scoring(request: GenerationRequest) -> Scoring | None:
    if (count := request.prompt_logprobs) is None:
        return request.scoring
    return Scoring(prompt=True, top=max(count, request.scoring.top if request.scoring else 0))


def _text_recipe(
    tokenizer: Tokenizer, request: GenerationRequest, prompt: EncodedPrompt, stop_ids: frozenset[int]
) -> TextRecipe:
    """A special token that is skipped has no text, but it does match where a stop string spells it out."""
    stops = [stop for stop in (*request.stop, *prompt.answer_ends) if stop]
    skips, includes, spelled = request.skip_special_tokens, request.include_stop, tokenizer.special_ids_in(stops)
    silent = frozenset[int]() if includes else stop_ids
    return TextRecipe(
        skips,
        stops,
        request.min_tokens,
        silent,
        prompt.drops_leading_space,
        hidden={id: tokenizer.spelling(id) for id in sorted(spelled) if skips or id in silent},
        kept_stops=request.stop if includes else (),
    )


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


def _split_end_strings(tokenizer: Tokenizer, end_strings: Sequence[str]) -> tuple[frozenset[int], list[str]]:
    """NeMo matches a string by id if it adds exactly one token to a probe, and otherwise as text."""
    ids, strings = set(), []
    for string in set(end_strings) - {NEMO_EOS}:
        *before, last = tokenizer.encode(_PROBE + string) or [0]
        if before == tokenizer.encode(_PROBE):
            ids.add(last)
        else:
            strings.append(string)
    return frozenset(ids), strings
