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

_SAMPLE_ROWS = 4
_SAMPLE_TEXT = " Two  words,\n\t12345 naïve 東京."


def model_fingerprint(checkpoint: Checkpoint, chat_template: str | None) -> dict[str, Any]:
    """A model's name or path is left out: it may have been moved, or another model put in its place."""
    tokenizer = checkpoint.tokenizer
    spellings = [tokenizer.spelling(id) for id in range(tokenizer.size)]
    facts = weights_fingerprint(checkpoint)
    if vision := checkpoint.vision:
        facts["vision tower's weights"] = _checksum(first_rows(vision.folder, vision.tower_bases, _SAMPLE_ROWS))
    return facts | {
        "tokenizer": _digest([spellings, tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=True)]),
        "end tokens": sorted(checkpoint.eos_ids),
        "chat template": _digest([chat_template or tokenizer.source.chat_template, checkpoint.nemo_chat_formats]),
    }


def weights_fingerprint(checkpoint: Checkpoint) -> dict[str, Any]:
    """The part that decides the logits."""
    return shape_fingerprint(checkpoint.architecture) | {"weights": _checksum(_sample(checkpoint))}


def shape_fingerprint(shape: Architecture) -> dict[str, Any]:
    return {
        "layers": shape.layers,
        "width": shape.width,
        "heads": shape.heads,
        "groups": shape.groups,
        "head size": shape.head_size,
        "mlp width": shape.mlp_width,
        "vocab size": shape.vocab_size,
        "context length": shape.context_length,
        "norm": shape.norm,
        "norm epsilon": shape.norm_epsilon,
        "activation": shape.activation,
        "gated": shape.gated,
        "tied embeddings": shape.tied_embeddings,
        "norm plus one": shape.norm_plus_one,
        "query key norms": shape.query_key_norms,
        "qkv bias": shape.qkv_bias,
        "projection bias": shape.projection_bias,
        "mlp bias": shape.mlp_bias,
        "embedding scale": shape.embedding_scale,
        "learned positions": shape.learned_positions,
        "rotary interleaved": shape.rotary_interleaved,
        "window": shape.window,
        "rotary frequencies": _digest([f"{it:.3g}" for it in shape.rotary_frequencies]),  # their last bits may vary
    }


def _sample(checkpoint: Checkpoint) -> Iterator[Tensor]:
    """A few rows of each tensor in three layers and outside them. Reading all would take as long as loading."""
    layers = checkpoint.architecture.num_layers
    for slot in slots(checkpoint.architecture):
        if slot.layer in (None, 0, layers // 2, layers - 1):
            for part in range(len(slot.parts)):
                start = slot.rows_of(part)[0].start
                yield checkpoint.tensors[slot.name].read(slice(start, start + _SAMPLE_ROWS))


def _checksum(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
