"""Edits a folder that transformers 5 saved, so that transformers 4 reads the same model from it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Version 4 rebuilds parts of other classes' tokenizer.json from options whose defaults differ.
_KEPT_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer")


def add_version_4_keys(folder: Path) -> None:
    _edit(folder / "config.json", _config)
    _edit(folder / "tokenizer_config.json", _tokenizer_config)


def _edit(path: Path, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    path.write_text(json.dumps(change(json.loads(path.read_bytes())), indent=2, sort_keys=True) + "\n")


def _config(values: dict[str, Any]) -> dict[str, Any]:
    """Version 4 ignores `rope_parameters`, and would take its own default for the base."""
    values["torch_dtype"] = values.get("dtype")
    if rope := dict(values.get("rope_parameters") or {}):
        values |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        values |= {} if rope["rope_type"] == "default" else {"rope_scaling": rope}
    return values


def _tokenizer_config(values: dict[str, Any]) -> dict[str, Any]:
    if isinstance(values.get("extra_special_tokens"), list):  # in version 4, a mapping from roles
        values["additional_special_tokens"] = values.pop("extra_special_tokens")
    if values.get("tokenizer_class") not in _KEPT_CLASSES:
        values["tokenizer_class"] = "PreTrainedTokenizerFast"
        # Version 4 would give the model token_type_ids, which it refuses.
        values["model_input_names"] = ["input_ids", "attention_mask"]
    return values
