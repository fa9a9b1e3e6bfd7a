"""What tells one model from another. Ranks compare it with each other, and jobs store it.

The keys and the form of their values are a stored format. A resumed job compares only the keys that both sides have,
so a renamed key would silently stop being checked. Add keys; never rename one.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.huggingface.weights import first_rows
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.vision.family import Vision
from nemo_inference.storage.quantized import plain

_SAMPLE_ROWS = 4
_SAMPLE_TEXT = " Two  words,\n\t12345 naïve 東京."
_VERSION_1_KEYS = {  # by `Architecture.options`' names; the other options are stored under their own
    "num_layers": "layers",
    "hidden_size": "width",
    "vocab_size": "vocab size",
    "context_length": "context length",
    "norm.kind": "norm",
    "norm.epsilon": "norm epsilon",
    "norm.plus_one": "norm plus one",
    "tied_embeddings": "tied embeddings",
    "embedding_scale": "embedding scale",
    "learned_positions": "learned positions",
    "attention.num_heads": "heads",
    "attention.num_kv_heads": "groups",
    "attention.head_size": "head size",
    "attention.rotary.frequencies": "rotary frequencies",
    "attention.rotary.interleaved": "rotary interleaved",
    "attention.window": "window",
    "attention.query_key_norms": "query key norms",
    "attention.qkv_bias": "qkv bias",
    "attention.projection_bias": "projection bias",
    "mlp.intermediate_size": "mlp width",
    "mlp.activation": "activation",
    "mlp.gated": "gated",
    "mlp.bias": "mlp bias",
}


def model_fingerprint(checkpoint: Checkpoint, chat_template: str | None) -> dict[str, Any]:
    """A model's name or path is left out: it may have been moved, or another model put in its place."""
    tokenizer = checkpoint.tokenizer
    spellings = [tokenizer.spelling(id) for id in range(tokenizer.size)]
    facts = weights_fingerprint(checkpoint)
    if vision := checkpoint.vision:
        facts["vision tower's weights"] = tower_checksum(vision)
    return facts | {
        "tokenizer": _digest([spellings, tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=True)]),
        "end tokens": sorted(checkpoint.eos_ids),
        "chat template": _digest([chat_template or tokenizer.source.chat_template, checkpoint.nemo_chat_formats]),
    }


def tower_checksum(vision: Vision) -> str:
    return _checksum(first_rows(vision.folder, vision.tower_bases, _SAMPLE_ROWS))


def weights_fingerprint(checkpoint: Checkpoint) -> dict[str, Any]:
    """The part that decides the logits."""
    return shape_fingerprint(checkpoint.architecture) | {"weights": _checksum(_sample(checkpoint))}


def shape_fingerprint(shape: Architecture) -> dict[str, Any]:
    facts = {_VERSION_1_KEYS.get(name, name): value for name, value in shape.options().items()}
    facts.pop("experts.expert_parallel", None)  # a layout, and no part of the model
    del facts["sum_segments"]  # likewise
    facts["rotary frequencies"] = _digest(_rounded(facts.get("rotary frequencies")))
    return facts


def _rounded(frequencies: Any) -> Any:
    """Their last bits may vary from one processor to another."""
    return f"{frequencies:.3g}" if isinstance(frequencies, float) else list(map(_rounded, frequencies or ()))


def _sample(checkpoint: Checkpoint) -> Iterator[Tensor]:
    """A few rows of each tensor in three layers and outside them. Reading all would take as long as loading."""
    layers = checkpoint.architecture.num_layers
    for slot in slots(checkpoint.architecture):
        if slot.layer in (None, 0, layers // 2, layers - 1):
            for part in range(len(slot.parts)):
                start = slot.rows_of(part)[0].start
                yield plain(checkpoint.tensors[slot.name].read(slice(start, start + _SAMPLE_ROWS)))


def _checksum(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
