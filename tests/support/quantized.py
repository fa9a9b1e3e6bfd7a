"""Tiny quantised models that their formats' own tools wrote. `tests/checkpoints/write_quantized.py` says how."""

import hashlib
from pathlib import Path

import torch

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.huggingface.config import read_model_config
from nemo_inference.checkpoints.huggingface.schemes import read_scheme
from nemo_inference.checkpoints.huggingface.weights import find_tensors
from nemo_inference.storage.quantized import plain

FIXTURES = Path(__file__).parents[1] / "fixtures/quantized"


def open_weights(folder):
    """With no tokenizer."""
    (family, _, shape, _), scheme = read_model_config(folder), read_scheme(folder)
    tensors = find_tensors(folder, family, shape, scheme)
    return Checkpoint(shape, None, None, frozenset(), torch.float32, tensors, quantization=scheme.name)


def checksum(checkpoint, dtype):
    """Of every weight, once it is rounded to `dtype`."""
    values = (plain(stored.read()).to(dtype).float() + 0.0 for _, stored in sorted(checkpoint.tensors.items()))
    return hashlib.sha256(b"".join(it.numpy().tobytes() for it in values)).hexdigest()
