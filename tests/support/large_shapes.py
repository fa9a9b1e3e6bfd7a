"""Models at the sizes that users run on several GPUs, on the meta device, where they take no memory."""

from dataclasses import replace

import torch

from nemo_inference.architecture import (
    Architecture,
    AttentionSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    RecurrenceSpec,
    RotarySpec,
    RouterSpec,
)
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.random_weights import SHAPES
from nemo_inference.storage.tensor import ALL
from tests.support.quantized_forms import random_quantized

META = torch.device("meta")

_NEMOTRON = LayerSpec(AttentionSpec(96, 8, 192, RotarySpec((1.0,) * 48)), MlpSpec(73_728, "squared_relu", False))
_RMS = NormSpec("rms", 1e-5)
_DEEPSEEK = LayerSpec(
    AttentionSpec(128, 128, 192, RotarySpec((1.0,) * 32), latent=LatentSpec(1536, 512, 128, _RMS)),
    _EXPERT := MlpSpec(2048, "silu", True),
    ExpertsSpec(256, RouterSpec(8, "sigmoid", selection_bias=True, groups=8, top_groups=4), _EXPERT, expert_parallel=8),
)
_WIDE = AttentionSpec(
    32, 8, 512, RotarySpec((1.0,) * 256), soft_cap=50.0, sinks=True, output_gate=True
)  # Gemma 4's widest heads
_RARE = replace(SHAPES["llama-3-70b"].layers[0], attention=_WIDE, post_norms=True)
_MAMBA = LayerSpec(None, None, recurrence=RecurrenceSpec("mamba2", 256, 8, 256, 64, 4, conv_bias=True))
_DELTA = LayerSpec(None, None, recurrence=RecurrenceSpec("gated_delta", 48, 16, 128, 128, 4))
LARGE_SHAPES = {
    "recurrent-layers": replace(SHAPES["llama-3-70b"], layers=(_MAMBA, _DELTA)),  # Nemotron-H 56B's, and Qwen3.5 27B's
    "llama-3-8b": SHAPES["llama-3-8b"],
    "llama-3-70b": SHAPES["llama-3-70b"],
    "nemotron-4-340b": Architecture((_NEMOTRON,) * 96, 18_432, 256_000, 4096, NormSpec("layer", 1e-5, True), False),
    "deepseek-v3": Architecture((_DEEPSEEK,) * 58, 7168, 129_280, 163_840, _RMS, False),
    "rare-layers": replace(SHAPES["llama-3-70b"], layers=(_DEEPSEEK, _RARE), logit_soft_cap=30.0),
}


class _Absent:
    def __init__(self, size, form):
        self._size, self._form = size, form

    def read(self, rows=ALL, columns=ALL):
        size = [len(range(whole)[part]) for whole, part in zip(self._size, (rows, columns), strict=False)]
        if self._form and len(self._size) == 2:
            with META:
                matrix = random_quantized(self._form, *size)
            # Orders are compared when parts are joined, so they need values.
            return matrix if matrix.order is None else replace(matrix, order=torch.arange(size[1]).int())
        return torch.empty([*size, *self._size[2:]], dtype=torch.bfloat16, device=META)


def meta_checkpoint(name, num_layers=None, form=None):
    shape = replace(LARGE_SHAPES[name], layers=LARGE_SHAPES[name].layers[:num_layers])
    tensors = {slot.name: _Absent(slot.shape, form) for slot in slots(shape)}
    return Checkpoint(shape, None, None, frozenset(), torch.bfloat16, tensors)
