"""Random quantised matrices, in each form that a published format gives."""

from dataclasses import dataclass, replace

import torch

from nemo_inference.checkpoints.layout import slots
from nemo_inference.storage.quantized import BITS, Quantized
from nemo_inference.storage.tensor import ALL

# The kind, the size of a group (0 for a whole row), and whether it has offsets and an order.
FORMS = {
    "int8": ("int8", 0, False, False),
    "q8_0": ("int8", 32, False, False),
    "q4_k": ("int4", 32, True, False),
    "q6_k": ("int6", 16, True, False),  # with the offsets that it gets beside Q4_K's rows
    "gptq": ("int4", 128, True, True),
    "cut": ("int4", 48, False, False),
    "fp8": ("fp8", 128, False, False),
    "fp8_channel": ("fp8", 0, False, False),
    "nvfp4": ("fp4", 16, False, False),
}


def random_quantized(form, outputs, inputs):
    """With every code of its kind, but for FP8's two NaNs."""
    kind, size, has_offsets, has_order = FORMS[form]
    size, half = size or inputs, 2 ** (BITS[kind] - 1)
    low, largest = (0, 6) if kind == "fp4" else (-half, 448 if kind == "fp8" else half)
    codes = torch.randint(low, low + 2 * half, (outputs, inputs), dtype=torch.int8)
    if kind == "fp8":
        codes = torch.where(codes & 127 == 127, 0, codes)
    scales = torch.randn(outputs, -(-inputs // size)) / largest / inputs**0.5
    offsets = torch.randn_like(scales) / 4 / inputs**0.5 if has_offsets else None
    return Quantized(kind, codes, scales, size, offsets, torch.randperm(inputs).int() if has_order else None)


@dataclass
class HeldQuantized:
    matrix: Quantized

    def read(self, rows=ALL, columns=ALL):
        return self.matrix[rows].columns(columns)


def with_forms(checkpoint, form_of):
    """`form_of` gives a slot's form."""
    torch.manual_seed(0)
    matrices = (slot for slot in slots(checkpoint.architecture) if len(slot.columns) == 1)
    tensors = {slot.name: HeldQuantized(random_quantized(form_of(slot), *slot.shape)) for slot in matrices}
    return replace(checkpoint, tensors={**checkpoint.tensors, **tensors}, quantization="random")
