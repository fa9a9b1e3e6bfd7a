"""NeMo's `/generate` and Python calls, and Megatron-LM's `/api`: bodies to requests, and results to replies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.events import Event, GenerationResult, ScoresEvent, finish_of
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.generation import Generation
from nemo_inference.frontend.request import DEFAULTABLE, GenerationRequest, NemoChatPrompt, Prompt
from nemo_inference.protocols.nemo import schemas
from nemo_inference.protocols.nemo.schemas import ChatMessage, CollatedTurn, GenerateBody, GenerateOptions, Sentence
from nemo_inference.protocols.openai.leniency import OTHERS_CONSTRAINTS
from nemo_inference.protocols.validation import UNSUPPORTED, log_refusal
from nemo_inference.tokenization.tokenizer import Tokenizer

MAX_FULL_LOGPROBS = 1 << 27  # numbers in one reply; 512 MiB while they wait to be sent
_COMPLETION_CONSTRAINTS = {  # the fields of /v1/completions
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("bad_words", "allowed_token_ids", "logit_bias"),
}


def translate(body: GenerateBody) -> GenerationRequest:
    _refuse_constraints(body)
    if isinstance(first := body.sentences[0], CollatedTurn) and (count := len(first.role)) > (
        most := schemas.MAX_PROMPTS
    ):
        raise InvalidRequestError("sentences", f"it holds {count} conversations; at most {most} are taken")
    return to_request(named("sentences", body.sentences), body, "sentences")


def _refuse_constraints(body: GenerateBody | schemas.MegatronBody) -> None:
    """An unknown key is ignored, but a caller would take the output for one that meets its constraint."""
    for key, value in (body.model_extra or {}).items():
        if value and value != {"type": "text"}:
            if key in _COMPLETION_CONSTRAINTS:
                raise InvalidRequestError(key, "this route takes no constraints; /v1/completions has this field")
            if key in OTHERS_CONSTRAINTS:
                raise log_refusal(InvalidRequestError(key, UNSUPPORTED))


def named(field: str, sentences: Sequence[Any]) -> dict[str, Sentence]:
    """Each prompt, by the name that an error gives it."""
    if isinstance(sentences[0], CollatedTurn):
        return {f"{field}, conversation {n}": one for n, one in enumerate(_conversations(field, sentences))}
    return {f"{field}[{n}]": one for n, one in enumerate(sentences)}


def _conversations(field: str, turns: Sequence[CollatedTurn]) -> list[list[ChatMessage]]:
    count = len(turns[0].role)
    for n, turn in enumerate(turns):
        if not len(turn.role) == len(turn.content) == count:
            raise InvalidRequestError(f"{field}[{n}]", f"role and content need {count} entries each, as the first role")
    return [[ChatMessage(role=turn.role[n], content=turn.content[n]) for turn in turns] for n in range(count)]


def _unset(body: GenerateOptions | schemas.MegatronBody) -> frozenset[str]:
    """A greedy query takes no sampling parameter, not even a repetition penalty."""
    given = {name.replace("tokens_to_generate", "max_tokens") for name in body.model_fields_set}
    is_greedy = body.temperature == 0 or getattr(body, "greedy", False)
    return (frozenset({"max_tokens"}) if is_greedy else DEFAULTABLE) - given


def to_request(
    sentences: Mapping[str, Sentence], options: GenerateOptions, count_field: str | None = None
) -> GenerationRequest:
    if options.task_ids is not None:
        raise InvalidRequestError("task_ids", "prompt-tuned models are not supported")
    return GenerationRequest(
        prompts=[_prompt(sentence) for sentence in sentences.values()],
        prompt_field=list(sentences).__getitem__,
        count_field=count_field,
        max_tokens=options.tokens_to_generate,
        min_tokens=min(options.min_tokens_to_generate, options.tokens_to_generate),  # NeMo allows a larger one
        sampling=options.sampling,
        unset=_unset(options),
        seed=options.random_seed,
        scoring=options.scoring,
        add_bos=options.add_BOS,
        end_strings=options.end_strings,
        detokenize=False,  # NeMo decodes each prompt together with its continuation
    )


def _prompt(sentence: Any) -> Prompt:
    is_chat = sentence and isinstance(sentence[0], ChatMessage)
    return NemoChatPrompt([message.model_dump() for message in sentence]) if is_chat else sentence


def count_full_logprobs(frontend: Frontend, generation: Generation) -> int:
    """The most numbers that `all_probs` can put in the reply."""
    rows = sum(frontend.prompts.final_length(query.prompt, query.max_tokens) - 1 for query in generation.queries)
    if (count := rows * frontend.architecture.vocab_size) > MAX_FULL_LOGPROBS:
        problem = f"the reply could hold {count} numbers; the limit is {MAX_FULL_LOGPROBS}"
        raise InvalidRequestError("all_probs", problem)
    return count


def token_ids(result: GenerationResult) -> list[list[int]]:
    """Each prompt and its continuation."""
    return [[*finish.prompt_ids, *finish.token_ids] for finish in filter(None, map(finish_of, result.choices))]


def logprobs(result: GenerationResult) -> list[list[float]]:
    return [[value for it in row if isinstance(it, ScoresEvent) for value in it.logprobs] for row in result.choices]


def full_logprobs(events: list[Event]) -> list[NDArray[np.float32]]:
    return [table for it in events if isinstance(it, ScoresEvent) for table in it.vocabulary_logprobs]


def reply(tokenizer: Tokenizer, body: GenerateBody, result: GenerationResult) -> bytes | Iterator[bytes]:
    data = orjson.dumps(fields(tokenizer, token_ids(result), logprobs(result) if body.scoring else None))
    return _with_full_logprob(data, result) if body.all_probs else data


def _with_full_logprob(data: bytes, result: GenerationResult) -> Iterator[bytes]:
    """Written a row at a time: the whole can be gigabytes of text, and writing it holds the GIL."""
    yield data[:-1] + b',"full_logprob":['
    for n, events in enumerate(result.choices):
        yield b",[" if n else b"["
        for position, row in enumerate(row for table in full_logprobs(events) for row in table):
            # As doubles, which is how `logprob` spells the same numbers.
            yield b"," * bool(position) + orjson.dumps(row.astype(float), option=orjson.OPT_SERIALIZE_NUMPY)
        yield b"]"
    yield b"]}"


def fields(tokenizer: Tokenizer, rows: list[list[int]], logprob: object) -> dict[str, Any]:
    """The reply for these rows of ids, without `full_logprob`."""
    tokens = [[tokenizer.piece(id) for id in ids] for ids in rows]
    lengths = [
        [0 if id in tokenizer.named_special_ids else len(piece) for id, piece in zip(ids, pieces, strict=True)]
        for ids, pieces in zip(rows, tokens, strict=True)
    ]
    return {
        "sentences": [tokenizer.decode(ids) for ids in rows],
        "tokens": tokens,
        "logprob": logprob,
        "token_ids": rows,
        "offsets": [list(accumulate(row[:-1], initial=0)) for row in lengths],
    }


def translate_megatron(body: schemas.MegatronBody) -> GenerationRequest:
    _refuse_constraints(body)
    if body.tokens_to_generate == 0 and not body.logprobs:
        raise InvalidRequestError("tokens_to_generate", "0 scores the prompts, so it needs logprobs to be true")
    if body.top_k and body.top_p:
        raise InvalidRequestError("top_p", "it cannot be used together with top_k")
    options = GenerateOptions(
        tokens_to_generate=max(1, body.tokens_to_generate),
        compute_logprob=body.logprobs,
        **body.model_dump(include={"temperature", "top_k", "top_p", "add_BOS", "random_seed"}),
    )
    request = to_request(named("prompts", body.prompts), options, "prompts")
    end_texts = ["\n\n"] if body.stop_on_double_eol else ["\n"] if body.stop_on_eol else []
    return replace(request, end_texts=end_texts, unset=_unset(body))


def megatron_reply(tokenizer: Tokenizer, body: schemas.MegatronBody, result: GenerationResult) -> dict[str, Any]:
    rows, scores = token_ids(result), logprobs(result)
    if body.tokens_to_generate == 0:  # a query makes one token at least
        rows, scores = [row[:-1] for row in rows], [row[:-1] for row in scores]
    reply = fields(tokenizer, rows, scores if body.logprobs else None)
    return {"text": reply["sentences"], "segments": reply["tokens"], "logprobs": reply["logprob"]}
