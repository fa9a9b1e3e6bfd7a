"""Opens a GGUF model, by its path or its name on the hub."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.generation import sampling_defaults
from nemo_inference.checkpoints.gguf.blocks import PLAIN, QUANTIZED
from nemo_inference.checkpoints.gguf.config import ROTARY_TENSORS, config_values
from nemo_inference.checkpoints.gguf.files import Contents, locate, read_contents
from nemo_inference.checkpoints.gguf.tokenizer import chat_templates, end_ids, read_tokenizer
from nemo_inference.checkpoints.gguf.weights import find_tensors
from nemo_inference.checkpoints.huggingface import reader as huggingface
from nemo_inference.checkpoints.huggingface.config import model_config
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.storage.files import explained
from nemo_inference.storage.tensor import FirstRows, StoredTensor
from nemo_inference.tokenization.chat import ChatTemplate

_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
}  # the keys that transformers names otherwise


def open_checkpoint(
    model: str,
    tokenizer_name: str | None = None,
    chat_template: str | None = None,
    *,
    revision: str | None = None,
    max_model_len: int | None = None,
    check: Callable[[Architecture], object] = lambda shape: None,
) -> Checkpoint:
    metadata, stored = contents = read_contents(locate(model, revision))
    with explained(f"cannot use {model}"):
        gguf_family, values = config_values(contents)
        family, config, shape, rope = model_config(values, max_model_len)
        weights = {name: tensor for name, tensor in stored.items() if name not in ROTARY_TENSORS}
        tensors: dict[str, StoredTensor] = {**find_tensors(weights, shape, gguf_family.interleaved)}
    check(shape)
    named = huggingface.read_tokenizer(tokenizer_name, None, config) if tokenizer_name else None
    with explained(f"cannot use the tokenizer in {model}"):
        tokenizer = named or read_tokenizer(metadata)
        tokenizer.source.chat_template = tokenizer.source.chat_template or chat_templates(metadata)
    shape = replace(shape, vocab_size=min(shape.vocab_size, tokenizer.size))
    for name in tensors.keys() & {names.WORDS + ".weight", names.OUTPUT + ".weight"}:
        tensors[name] = FirstRows(tensors[name], shape.vocab_size)
    types = _types(contents)
    return Checkpoint(
        shape,
        tokenizer,
        ChatTemplate(tokenizer, chat_template),
        frozenset(id for id in end_ids(metadata, tokenizer) if 0 <= id < shape.vocab_size),
        _dtype(contents),
        tensors,
        rope=rope,
        format=f"GGUF {metadata['general.architecture']}: "
        + ", ".join(f"{count / types.total():.1%} {type}" for type, count in types.most_common()),
        family=family,
        generation_config=_sampling_defaults(metadata),
        quantization="/".join(type for type, _ in types.most_common() if type in QUANTIZED),
    )


def read_shape(model: str) -> tuple[Architecture, Rope | None, torch.dtype]:
    contents = read_contents(locate(model, None))
    with explained(f"cannot use {model}"):
        _, _, shape, rope = model_config(config_values(contents)[1])
    return shape, rope, _dtype(contents)


def _types(contents: Contents) -> Counter[str]:
    """How many values each has."""
    counts = Counter[str]()
    for tensor in contents.tensors.values():
        counts[tensor.type] += math.prod(tensor.shape)
    return counts


def _dtype(contents: Contents) -> torch.dtype:
    """A file that is mostly quantised does not say in which dtype the model was trained."""
    return PLAIN.get(_types(contents).most_common(1)[0][0], torch.bfloat16)


def _sampling_defaults(metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys = {
        key.removeprefix("general.sampling."): it for key, it in metadata.items() if key.startswith("general.sampling.")
    }
    return sampling_defaults({_SAMPLING.get(key, key): value for key, value in keys.items()})
