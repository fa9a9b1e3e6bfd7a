"""The facts about a loaded model that a job stores. Their names and forms must stay as they are."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from nemo_inference import __version__
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.hf_weights import first_rows
from nemo_inference.checkpoints.layout import slots
from nemo_inference.host import processor_name
from nemo_inference.jobs.provenance import Provenance
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.server.service import Service
from nemo_inference.settings import Settings

_SAMPLE_ROWS = 4
_SAMPLE_TEXT = " Two  words,\n\t12345 naïve 東京."


def provenance(settings: Settings, checkpoint: Checkpoint, runner: ModelRunner, service: Service) -> Provenance:
    kernels = runner.stage.model.kernels
    device = torch.cuda.get_device_name(kernels.device) if kernels.device.type == "cuda" else "a CPU"
    arithmetic = {
        "dtype": str(kernels.dtype).removeprefix("torch."),
        "quantisation": settings.quantize.value,
        "tensor-parallel size": settings.tensor_parallel,
        "kernels": f"{kernels.name} on {device}",
        "longest prompt": service.longest_prompt,
        "version": __version__,
    }
    if checkpoint.vision:  # whose norms, activations and convolution are torch's
        arithmetic["vision tower"] = f"torch {torch.__version__} on {processor_name()}"
    return Provenance(_model(settings, checkpoint), arithmetic)


def _model(settings: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    """A model's name or path is not among them: it may have been moved, or another put in its place."""
    shape, tokenizer = checkpoint.architecture, checkpoint.tokenizer
    plain = {name.replace("_", " "): it for name, it in asdict(shape).items() if isinstance(it, int | float | str)}
    spellings = [tokenizer.spelling(id) for id in range(tokenizer.size)]
    if vision := checkpoint.vision:
        plain["vision tower's weights"] = _checksum(first_rows(vision.folder, vision.tower_bases, _SAMPLE_ROWS))
    return plain | {
        "rotary frequencies": _digest([f"{it:.3g}" for it in shape.rotary_frequencies]),  # their last bits may vary
        "weights": _checksum(_sample(checkpoint)),
        "tokenizer": _digest([spellings, tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=True)]),
        "end tokens": sorted(checkpoint.eos_ids),
        "chat template": _digest(
            [settings.chat_template or tokenizer.source.chat_template, checkpoint.nemo_chat_formats]
        ),
    }


def _sample(checkpoint: Checkpoint) -> Iterator[Tensor]:
    """Of each tensor in three layers and outside them. Reading all would take as long as loading."""
    layers = checkpoint.architecture.layers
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
