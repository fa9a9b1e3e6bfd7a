"""What a model's generation config, in transformers' format, says about sampling and about the end of a text."""

from collections.abc import Mapping
from typing import Any

# The keys that change which token is chosen, each with the value at which it does nothing.
_NEUTRAL: dict[str, object] = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "max_new_tokens": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    **{key: [] for key in ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")},
}


def sampling_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that are set to some effect. A file that leaves `do_sample` out asks for nothing by that."""
    defaults = {key: values[key] for key, neutral in _NEUTRAL.items() if values.get(key) not in (None, neutral)}
    return defaults | ({"do_sample": False} if values.get("do_sample") is False else {})


def listed_eos_ids(values: Mapping[str, Any]) -> list[Any]:
    ids = values.get("eos_token_id")
    return [id for id in (ids if isinstance(ids, list) else [ids]) if id is not None]
