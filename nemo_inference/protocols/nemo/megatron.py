"""Megatron-LM's `/api`, as a dialect of NeMo's `/generate`."""

from dataclasses import replace
from typing import Any

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.events import GenerationResult
from nemo_inference.frontend.request import GenerationRequest
from nemo_inference.protocols.nemo import generation
from nemo_inference.protocols.nemo.schemas import GenerateOptions, MegatronBody
from nemo_inference.tokenization.tokenizer import Tokenizer


def translate(body: MegatronBody) -> GenerationRequest:
    if body.tokens_to_generate == 0 and not body.logprobs:
        raise InvalidRequestError("tokens_to_generate", "0 scores the prompts, so it needs logprobs to be true")
    if body.top_k and body.top_p:
        raise InvalidRequestError("top_p", "it cannot be used together with top_k")
    options = GenerateOptions(
        tokens_to_generate=max(1, body.tokens_to_generate),
        compute_logprob=body.logprobs,
        **body.model_dump(include={"temperature", "top_k", "top_p", "add_BOS", "random_seed"}),
    )
    request = generation.to_request(generation.named("prompts", body.prompts), options, "prompts")
    return replace(request, end_texts=["\n\n"] if body.stop_on_double_eol else ["\n"] if body.stop_on_eol else [])


def reply(tokenizer: Tokenizer, body: MegatronBody, result: GenerationResult) -> dict[str, Any]:
    rows, logprobs = generation.token_ids(result), generation.logprobs(result)
    if body.tokens_to_generate == 0:  # a query makes one token at least
        rows, logprobs = [row[:-1] for row in rows], [row[:-1] for row in logprobs]
    fields = generation.fields(tokenizer, rows, logprobs if body.logprobs else None)
    return {"text": fields["sentences"], "segments": fields["tokens"], "logprobs": fields["logprob"]}
