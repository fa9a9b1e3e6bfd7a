"""Writes what `--quantize` rounds in compressed-tensors' format."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from nemo_inference.checkpoints.huggingface.schemes import ROUNDING_KEY
from nemo_inference.checkpoints.layout import Slot
from nemo_inference.checkpoints.quantization import rounded_kind
from nemo_inference.errors import StartupError
from nemo_inference.settings import Quantize
from nemo_inference.storage.quantized import BITS, pack_nibbles
from nemo_inference.storage.rounding import INT4_GROUP, round_matrix


class CompressedWriter:
    """Only the layers' matrices, in whole groups, are saved rounded, since other readers take no more.
    Our reader rounds the rest as it loads them, which gives the same bits."""

    def __init__(self, choice: Quantize, dtype: torch.dtype) -> None:
        self._choice, self._dtype = choice, dtype
        self._ignored, self._has_rounded = ["lm_head"], False

    def tensors(self, slot: Slot, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        kind = rounded_kind(slot, self._choice) if slot.layer is not None else None
        if not kind or (kind == "int4" and weight.shape[1] % INT4_GROUP):
            self._ignored += [name.removesuffix(".weight")] * (slot.layer is not None and weight.dim() == 2)
            yield name, weight
            return
        rounded, self._has_rounded = round_matrix(weight, kind), True
        yield name + "_scale", rounded.scales.to(self._dtype) if kind == "int4" else rounded.scales
        if kind == "fp8":
            yield name, rounded.codes.view(torch.float8_e4m3fn)
            return
        codes = rounded.codes.view(torch.uint8) + (1 << BITS[kind] - 1)
        octets = pack_nibbles(codes) if kind == "int4" else torch.nn.functional.pad(codes, [0, -codes.shape[1] % 4])
        yield name + "_packed", octets.view(torch.int32)
        yield name + "_shape", torch.tensor(weight.shape)

    def finish(self, folder: Path) -> None:
        """Adds to config.json, once all tensors have been written."""
        if not self._has_rounded:
            raise StartupError(f"compressed-tensors' format can hold none of this model's matrices in {self._choice}")
        is_int4, is_fp8 = self._choice == Quantize.INT4, self._choice == Quantize.FP8
        weights = {"type": "float" if is_fp8 else "int", "num_bits": 4 if is_int4 else 8, "symmetric": True}
        weights |= {"strategy": "group", "group_size": INT4_GROUP} if is_int4 else {"strategy": "channel"}
        scheme = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized" if is_fp8 else "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": self._ignored,
        }
        config = json.loads((path := folder / "config.json").read_bytes())
        config |= {"quantization_config": scheme, ROUNDING_KEY: str(self._choice)}
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
