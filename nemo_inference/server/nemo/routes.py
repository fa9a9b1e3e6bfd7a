"""NeMo's `/generate`, and Megatron-LM's `/api` as a dialect of it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import orjson
from flask import Blueprint, Response

from nemo_inference.engine.text import EndStrings
from nemo_inference.errors import InvalidRequestError
from nemo_inference.query import Output, Query
from nemo_inference.server import visits
from nemo_inference.server.allowance import Allowance
from nemo_inference.server.nemo import generation
from nemo_inference.server.nemo.schemas import MAX_PROMPTS, CollatedTurn, GenerateBody, GenerateOptions, MegatronBody
from nemo_inference.server.service import Service
from nemo_inference.server.wire import reply, takes

MAX_FULL_LOGPROBS = 1 << 27  # numbers in one reply; 512 MiB while they wait to be sent


def blueprint(service: Service) -> Blueprint:
    routes = Blueprint("nemo", __name__)
    full_logprobs = Allowance(4 * MAX_FULL_LOGPROBS, "numbers for all_probs")

    @routes.route("/generate", methods=["PUT", "POST"])
    @takes(GenerateBody)
    def generate(body: GenerateBody) -> Response:
        """Continue each of `sentences`, as NeMo's server did."""
        queries = _queries(service, "sentences", body.sentences, body)
        if not body.all_probs:
            return reply(_fields(service, queries, service.submit(queries).results()))
        count = _count_full_logprobs(service, queries)
        full_logprobs.take(count)
        visits.current().held.callback(full_logprobs.give_back, count)
        results = service.submit(queries).results()
        return Response(_with_full_logprob(_fields(service, queries, results), results), mimetype="application/json")

    @routes.route("/api", methods=["PUT", "POST"])
    @takes(MegatronBody)
    def api(body: MegatronBody) -> Response:
        """Continue or score each of `prompts`, as Megatron-LM's server did."""
        queries = _queries(service, "prompts", body.prompts, _megatron_options(body))
        if ending := "\n\n" if body.stop_on_double_eol else "\n" if body.stop_on_eol else None:
            text = service.tokenizer.token_bytes
            queries = [replace(query, stop_rules=[EndStrings(text, (), [ending])]) for query in queries]
        results = service.submit(queries).results()
        rows, logprobs = generation.token_ids(queries, results), generation.logprobs(results)
        if body.tokens_to_generate == 0:  # a query makes one token at least
            rows, logprobs = [row[:-1] for row in rows], [row[:-1] for row in logprobs]
        fields = generation.fields(service.tokenizer, rows, logprobs if body.logprobs else None)
        return reply({"text": fields["sentences"], "segments": fields["tokens"], "logprobs": fields["logprob"]})

    return routes


def _queries(service: Service, field: str, sentences: list[Any], options: GenerateOptions) -> list[Query]:
    if isinstance(sentences[0], CollatedTurn) and (count := len(sentences[0].role)) > MAX_PROMPTS:
        raise InvalidRequestError(field, f"it holds {count} conversations; at most {MAX_PROMPTS} are taken")
    prompts = generation.named(field, sentences)
    service.check_count(field, len(prompts))
    return generation.queries(service, prompts, options)


def _megatron_options(body: MegatronBody) -> GenerateOptions:
    if body.tokens_to_generate == 0 and not body.logprobs:
        raise InvalidRequestError("tokens_to_generate", "0 scores the prompts, so it needs logprobs to be true")
    if body.top_k and body.top_p:
        raise InvalidRequestError("top_p", "it cannot be used together with top_k")
    return GenerateOptions(
        tokens_to_generate=max(1, body.tokens_to_generate),
        compute_logprob=body.logprobs,
        **body.model_dump(include={"temperature", "top_k", "top_p", "add_BOS", "random_seed"}),
    )


def _count_full_logprobs(service: Service, queries: list[Query]) -> int:
    rows = sum(service.most_tokens(query.prompt, query.max_tokens) - 1 for query in queries)
    if (count := rows * service.architecture.vocab_size) > MAX_FULL_LOGPROBS:
        raise InvalidRequestError(
            "all_probs", f"the reply could hold {count} numbers; the limit is {MAX_FULL_LOGPROBS}"
        )
    return count


def _fields(service: Service, queries: list[Query], results: list[list[Output]]) -> dict[str, Any]:
    logprob = generation.logprobs(results) if queries[0].scoring else None
    return generation.fields(service.tokenizer, generation.token_ids(queries, results), logprob)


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
