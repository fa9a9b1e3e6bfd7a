"""NeMo's `/generate`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate, islice
from typing import Annotated, Any

import orjson
from flask import Blueprint, Response
from pydantic import ConfigDict, Field

from nemo_inference.checkpoints.tokenizer import Tokenizer
from nemo_inference.engine.text import EndStrings
from nemo_inference.errors import InvalidRequestError
from nemo_inference.query import Output, Query, Sampling, Scoring
from nemo_inference.server.allowance import Allowance
from nemo_inference.server.service import Service, seeded
from nemo_inference.server.wire import Body, PromptField, reply, takes

log = logging.getLogger(__name__)

MAX_FULL_LOGPROBS = 1 << 27  # numbers in one reply; 512 MiB while they wait to be sent
_EOS = "<|endoftext|>"  # means the EOS id, for every tokenizer
_PROBE = "<extra_id_1>"


class GenerateBody(Body):
    model_config = ConfigDict(extra="allow")

    sentences: list[PromptField] = Field(min_length=1, max_length=128, fail_fast=True)
    tokens_to_generate: int = Field(64, ge=1)
    min_tokens_to_generate: int = Field(0, ge=0)
    greedy: bool = False
    temperature: float = Field(1.0, ge=0, le=100)
    top_k: float = Field(0, ge=0)
    top_p: float = Field(0.9, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=1)
    add_BOS: bool = False
    end_strings: list[Annotated[str, Field(max_length=1024)]] = Field([_EOS], max_length=256, fail_fast=True)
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


def blueprint(service: Service) -> Blueprint:
    routes = Blueprint("nemo", __name__)
    full_logprobs = Allowance(4 * MAX_FULL_LOGPROBS, "numbers for all_probs")

    @routes.route("/generate", methods=["PUT", "POST"])
    @takes(GenerateBody)
    def generate(body: GenerateBody) -> Response:
        """Continue each of `sentences`, as NeMo's server did."""
        if body.model_extra:
            log.warning("/generate ignores the unknown keys %s", [key[:40] for key in islice(body.model_extra, 8)])
        queries = _queries(service, body)
        if not body.all_probs:
            return reply(_fields(service.tokenizer, queries, service.submit(queries).results()))
        count = _count_full_logprobs(service, queries)
        with ExitStack() as held:
            full_logprobs.take(count)
            held.callback(full_logprobs.give_back, count)
            results = service.submit(queries).results()
            text = _with_full_logprob(_fields(service.tokenizer, queries, results), results)
            response = Response(text, mimetype="application/json")
            response.call_on_close(held.pop_all().close)
            return response

    return routes


def _queries(service: Service, body: GenerateBody) -> list[Query]:
    tokenizer, prefix = service.tokenizer, []
    if body.task_ids is not None:
        raise InvalidRequestError("task_ids", "prompt-tuned models are not supported")
    if body.add_BOS:
        if tokenizer.bos_id is None:
            raise InvalidRequestError("add_BOS", "this model's tokenizer has no BOS token")
        prefix = [tokenizer.bos_id]
    service.check_count("sentences", len(body.sentences))
    prompts = [service.encode(f"sentences[{n}]", prompt, prefix) for n, prompt in enumerate(body.sentences)]
    ids, strings = _split_end_strings(tokenizer, body.end_strings)
    return [
        Query(
            prompt,
            body.tokens_to_generate,
            sampling,
            body.scoring,
            body.min_tokens_to_generate,
            service.eos_ids,
            [EndStrings(tokenizer.token_bytes, ids, strings)] if ids or strings else [],
        )
        for prompt, sampling in zip(prompts, seeded(body.sampling, body.random_seed, prompts), strict=True)
    ]


def _count_full_logprobs(service: Service, queries: list[Query]) -> int:
    rows = sum(service.most_tokens(query.prompt, query.max_tokens) - 1 for query in queries)
    if (count := rows * service.architecture.vocab_size) > MAX_FULL_LOGPROBS:
        raise InvalidRequestError(
            "all_probs", f"the reply could hold {count} numbers; the limit is {MAX_FULL_LOGPROBS}"
        )
    return count


def _split_end_strings(tokenizer: Tokenizer, end_strings: Sequence[str]) -> tuple[set[int], list[str]]:
    """NeMo matches a string by id if it adds exactly one token to a probe, and otherwise as text."""
    ids, strings, probe = set(), [], tokenizer.encode(_PROBE)
    for string in set(end_strings) - {_EOS}:
        *before, last = tokenizer.encode(_PROBE + string) or [0]
        if before == probe:
            ids.add(last)
        else:
            strings.append(string)
    return ids, strings


def _fields(tokenizer: Tokenizer, queries: list[Query], results: list[list[Output]]) -> dict[str, Any]:
    token_ids = [
        [*query.prompt, *(output.token for output in outputs if output.token is not None)]
        for query, outputs in zip(queries, results, strict=True)
    ]
    tokens = [[tokenizer.piece(id) for id in ids] for ids in token_ids]
    lengths = [
        [0 if id in tokenizer.named_special_ids else len(piece) for id, piece in zip(ids, pieces, strict=True)]
        for ids, pieces in zip(token_ids, tokens, strict=True)
    ]
    logprob = [[value for output in outputs for value in output.logprobs] for outputs in results]
    return {
        "sentences": [tokenizer.decode(ids) for ids in token_ids],
        "tokens": tokens,
        "logprob": logprob if queries[0].scoring else None,
        "token_ids": token_ids,
        "offsets": [list(accumulate(row[:-1], initial=0)) for row in lengths],
    }


def _with_full_logprob(fields: dict[str, Any], results: list[list[Output]]) -> Iterator[bytes]:
    """Written a row at a time: the whole can be gigabytes of text, and writing it holds the GIL."""
    yield orjson.dumps(fields)[:-1] + b',"full_logprob":['
    for n, outputs in enumerate(results):
        yield b",[" if n else b"["
        tables = (output.vocabulary_logprobs for output in outputs)
        for position, row in enumerate(row for table in tables if table is not None for row in table):
            # As doubles, which is how `logprob` spells the same numbers.
            yield b"," * bool(position) + orjson.dumps(row.astype(float), option=orjson.OPT_SERIALIZE_NUMPY)
        yield b"]"
    yield b"]}"
