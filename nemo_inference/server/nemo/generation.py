"""NeMo's prompts and settings become queries, and their outputs NeMo's reply. HTTP and Python share this."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from nemo_inference.engine.text import EndStrings
from nemo_inference.errors import InvalidRequestError
from nemo_inference.query import Output, Query
from nemo_inference.server.nemo.schemas import EOS, ChatMessage, CollatedTurn, GenerateOptions, Sentence
from nemo_inference.server.service import Service, seeded
from nemo_inference.tokenization.chat import Conversation
from nemo_inference.tokenization.tokenizer import Tokenizer

_PROBE = "<extra_id_1>"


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


def queries(service: Service, sentences: Mapping[str, Sentence], options: GenerateOptions) -> list[Query]:
    if options.task_ids is not None:
        raise InvalidRequestError("task_ids", "prompt-tuned models are not supported")
    prompts = [_encode(service, field, sentence, options.add_BOS) for field, sentence in sentences.items()]
    ids, strings = split_end_strings(service.tokenizer, options.end_strings)
    return [
        Query(
            prompt,
            options.tokens_to_generate,
            sampling,
            options.scoring,
            options.min_tokens_to_generate,
            service.eos_ids,
            [EndStrings(service.tokenizer.token_bytes, ids, strings)] if ids or strings else [],
        )
        for prompt, sampling in zip(prompts, seeded(options.sampling, options.random_seed, prompts), strict=True)
    ]


def _encode(service: Service, field: str, sentence: Any, add_bos: bool) -> list[int]:
    if sentence and isinstance(sentence[0], ChatMessage):  # its template writes the special tokens
        conversation = Conversation([message.model_dump() for message in sentence])
        size = sum(len(message.role) + len(message.content) for message in sentence)
        service.check_conversation(field, service.sentence_template, conversation, size)
        try:
            ids = service.sentence_template.encode(conversation)
        except InvalidRequestError as error:
            raise InvalidRequestError(field, str(error).removeprefix(f"{error.field}: ")) from None
        return service.encode(field, ids)
    if not add_bos:
        return service.encode(field, sentence)
    if service.tokenizer.bos_id is None:
        raise InvalidRequestError("add_BOS", "this model's tokenizer has no BOS token")
    return service.encode(field, sentence, [service.tokenizer.bos_id])


def split_end_strings(tokenizer: Tokenizer, end_strings: Sequence[str]) -> tuple[set[int], list[str]]:
    """NeMo matches a string by id if it adds exactly one token to a probe, and otherwise as text."""
    ids, strings = set(), []
    for string in set(end_strings) - {EOS}:
        *before, last = tokenizer.encode(_PROBE + string) or [0]
        if before == tokenizer.encode(_PROBE):
            ids.add(last)
        else:
            strings.append(string)
    return ids, strings


def token_ids(queries: Sequence[Query], results: Sequence[Sequence[Output]]) -> list[list[int]]:
    """Each prompt and its continuation."""
    return [
        [*query.prompt, *(output.token for output in outputs if output.token is not None)]
        for query, outputs in zip(queries, results, strict=True)
    ]


def logprobs(results: Sequence[Sequence[Output]]) -> list[list[float]]:
    return [[value for output in outputs for value in output.logprobs] for outputs in results]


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
