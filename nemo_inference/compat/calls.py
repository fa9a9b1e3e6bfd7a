"""The arguments and the replies of NeMo's Python calls."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, cast

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_inference.compat.keys import KERNEL_KEYWORDS
from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.request import NEMO_EOS, GenerationRequest
from nemo_inference.protocols.nemo import generation
from nemo_inference.protocols.nemo.schemas import GenerateOptions, Sentences
from nemo_inference.protocols.validation import first_problem
from nemo_inference.tokenization.tokenizer import Tokenizer


class LengthParam(TypedDict):
    """Both count new tokens."""

    max_length: int
    min_length: int


class SamplingParam(TypedDict):
    use_greedy: bool
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    add_BOS: bool
    all_probs: bool
    compute_logprob: bool
    end_strings: list[str]


class OutputType(TypedDict):
    """Each field has one entry for each prompt."""

    sentences: list[str]
    tokens: list[list[str]]
    logprob: Tensor | list[Tensor] | None
    full_logprob: Tensor | list[Tensor] | None
    token_ids: list[list[int]]
    offsets: list[list[int]]


class Results(NamedTuple):
    """What the engine gave each prompt."""

    token_ids: list[list[int]]
    logprobs: list[list[float]] | None
    full_logprobs: Tensor | None  # [all the prompts' positions, vocabulary]


SCORING = {"tokens_to_generate": 1, "all_probs": True, "add_BOS": False}  # what `compute_logprob` forces

_LENGTH = LengthParam(max_length=30, min_length=0)
_SAMPLING = SamplingParam(
    use_greedy=True,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    repetition_penalty=1.0,
    add_BOS=True,
    all_probs=False,
    compute_logprob=False,
    end_strings=[NEMO_EOS, "<extra_id_1>"],
)
_KEYWORDS = {"max_length": "tokens_to_generate", "min_length": "min_tokens_to_generate", "use_greedy": "greedy"}
_SCORE_KEYS = "sentences", "tokens", "token_ids", "logprob", "full_logprob", "offsets"  # in NeMo's order
_FUNCTION_DEFAULTS = {"tokens_to_generate": 0, "top_p": 0.0}
_SENTENCES: TypeAdapter[list[Any]] = TypeAdapter(Sentences)


def keywords(length: Mapping[str, Any] | None, sampling: Mapping[str, Any] | None) -> dict[str, Any]:
    """`model.generate`'s two dicts, as keywords for the function `generate`."""
    given = {**_LENGTH, **_SAMPLING, **(length or {}), **(sampling or {})}
    return {_KEYWORDS.get(key, key): value for key, value in given.items()}


def plain(inputs: Any) -> Any:
    """The inputs as JSON values. A pair of padded ids and their lengths becomes a list of ids for each prompt."""
    if not _is_padded(inputs):
        return _as_lists(inputs)
    ids, lengths = _as_lists(inputs)
    if len(ids) != len(lengths) or not all(0 <= length <= len(ids[0]) for length in lengths):
        raise InvalidRequestError("inputs", "each row of ids needs a length, of at most the row's width")
    return [row[:length] for row, length in zip(ids, lengths, strict=True)]


def _is_padded(inputs: Any) -> bool:
    return isinstance(inputs, tuple | list) and [getattr(part, "ndim", None) for part in inputs] == [2, 1]


def _as_lists(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _as_lists(part) for key, part in value.items()}
    return [*map(_as_lists, value)] if isinstance(value, Sequence) and not isinstance(value, str) else value


def to_request(inputs: Any, settings: Mapping[str, Any]) -> GenerationRequest:
    given = _FUNCTION_DEFAULTS | {key: value for key, value in settings.items() if key not in KERNEL_KEYWORDS}
    if given.pop("strategy", None) is not None:
        raise InvalidRequestError("strategy", "inference strategies are not supported")
    if _is_padded(inputs):
        given["add_BOS"] = False
    try:
        options = GenerateOptions.model_validate(_as_lists(given), strict=False)
    except ValidationError as error:
        raise first_problem(error) from None
    try:
        sentences = _SENTENCES.validate_python(plain(inputs))
    except ValidationError as error:
        raise first_problem(error, within="inputs") from None
    return generation.to_request(generation.named("inputs", sentences), options)


def reply(tokenizer: Tokenizer, results: Results) -> OutputType:
    """Shorter rows of the tensors are filled with 0 on the right."""
    logprob, full_logprob = (pad_sequence(rows, batch_first=True) if rows else None for rows in _tensors(results))
    fields = generation.fields(tokenizer, results.token_ids, logprob) | {"full_logprob": full_logprob}
    return cast(OutputType, {key: fields[key] for key in OutputType.__annotations__})


def scores(tokenizer: Tokenizer, results: Results, inputs: Any) -> OutputType:
    """The reply when scoring: the one generated token is left out, but its log-probabilities stay."""
    logprob, full_logprob = _tensors(results)
    fields = generation.fields(tokenizer, [ids[:-1] for ids in results.token_ids], logprob)
    texts = [text for text in plain(inputs) or [] if isinstance(text, str)]  # as they came, not as they decode
    fields |= {"full_logprob": full_logprob} | ({"sentences": texts} if len(texts) == len(results.token_ids) else {})
    return cast(OutputType, {key: fields[key] for key in _SCORE_KEYS})


def _tensors(results: Results) -> tuple[list[Tensor] | None, list[Tensor] | None]:
    if results.logprobs is None:
        return None, None
    full, lengths = results.full_logprobs, [*map(len, results.logprobs)]
    return [*map(torch.tensor, results.logprobs)], None if full is None else [*full.split(lengths)]
