"""Reads how a Hugging Face model says that it is quantised: its quantization_config, or hf_quant_config.json."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from nemo_inference.errors import StartupError
from nemo_inference.settings import Quantize
from nemo_inference.storage.files import explained
from nemo_inference.storage.quantized import GROUP_MULTIPLE, Kind

MODELOPT_FILE = "hf_quant_config.json"
ROUNDING_KEY = "nemo_inference_quantize"  # `convert` leaves in config.json how to round the matrices that it did not

_KINDS: dict[tuple[str, int], Kind] = {("int", 4): "int4", ("int", 8): "int8", ("float", 4): "fp4", ("float", 8): "fp8"}
_COMPRESSED_FORMATS = (
    *(f"{name}-quantized" for name in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
)


class Form(NamedTuple):
    """A matrix's kind, and the block of weights that shares a scale. A size of 0 is the whole matrix's."""

    kind: Kind
    rows: int = 1
    columns: int = 0
    symmetric: bool = True

    def __str__(self) -> str:
        if self.rows > 1:
            return f"{self.kind} in blocks of {self.rows} x {self.columns}"
        return f"{self.kind} " + (
            f"in groups of {self.columns}" if self.columns else "by channel" if self.rows else "by tensor"
        )


_MODELOPT_FORMS = {
    "FP8": Form("fp8", 0),
    "FP8_PER_CHANNEL_PER_TOKEN": Form("fp8"),
    "FP8_PB_WO": Form("fp8", 128, 128),
    "MXFP8": Form("fp8", 1, 32),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), Form("fp4", 1, 16)),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4"), Form("fp4", 1, 32)),
}


@dataclass(frozen=True)
class Scheme:
    """The weight files say which matrices are quantised. Each must have one of `forms`."""

    method: str = ""
    forms: tuple[Form, ...] = ()
    ignored: tuple[str, ...] = ()  # patterns of the modules that the config says are not quantised
    zeros_minus_one: bool = False  # GPTQ's first format stores each zero point so
    rounding: Quantize = Quantize.NONE

    @property
    def name(self) -> str:
        return f"{self.method} ({', '.join(dict.fromkeys(map(str, self.forms)))})" if self.forms else ""

    def ignores(self, module: str) -> bool:
        def matches(pattern: str) -> bool:
            if pattern.startswith("re:"):
                return bool(re.match(pattern[3:], module))
            return fnmatch(f".{module}.", f"*.{pattern}.*")

        return any(map(matches, self.ignored))


def read_scheme(folder: Path) -> Scheme:
    """A model that is not quantised has one with no forms."""
    with explained(f"cannot use the quantization_config in {folder / 'config.json'}"):
        config = json.loads((folder / "config.json").read_bytes())
        sections = config, config.get("text_config") or {}
        stated = (it.get(key) for it in sections for key in ("quantization_config", "compression_config"))
        if values := next(filter(None, stated), None):
            return _parse(values, Quantize(config.get(ROUNDING_KEY, Quantize.NONE)))
    if not (path := folder / MODELOPT_FILE).exists():
        return Scheme()
    with explained(f"cannot use {path}"):
        return _parse(json.loads(path.read_bytes()) | {"quant_method": "modelopt"}, Quantize.NONE)


def _parse(values: Any, rounding: Quantize) -> Scheme:
    if not isinstance(values, dict):
        raise StartupError("it is not an object")
    method = values.get("quant_method") or ("modelopt" if "quant_algo" in values else None)
    _require("quant_method", method, *_METHODS)
    values = values.get("quantization", values)  # Model Optimizer's section
    name, read_forms = _METHODS[str(method)]
    try:
        forms = tuple(dict.fromkeys(read_forms(values)))
    except KeyError as error:
        raise StartupError(f"it lacks {error}") from error
    for _, rows, columns, _ in forms:
        if not (type(rows) is type(columns) is int and min(rows, columns) >= 0 and columns % GROUP_MULTIPLE == 0):
            raise StartupError(f"a scale for {rows} x {columns} weights is not supported; columns must come in 16s")
    keys = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
    ignored = tuple(str(pattern) for key in keys for pattern in values.get(key) or ())
    scheme = Scheme(name, forms, ignored, method == "gptq" and _gptq_format(values) == "gptq", rounding)
    scheme.ignores("")  # which refuses a pattern that is no regular expression
    return scheme


def _require(key: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise StartupError(f"{key} {value!r} is not supported, only {', '.join(map(str, allowed))}")


def _fp8(values: Mapping[str, Any]) -> list[Form]:
    _require("fmt", values.get("fmt") or "e4m3", "e4m3", "float8_e4m3fn")
    if block := values.get("weight_block_size"):
        rows, columns = block
        return [Form("fp8", rows, columns)]
    return [Form("fp8", 0), Form("fp8")]


def _integers(values: Mapping[str, Any], symmetric: bool) -> Form:
    _require("bits", values["bits"], 4, 8)
    return Form(_KINDS["int", values["bits"]], 1, 0 if values["group_size"] == -1 else values["group_size"], symmetric)


def _awq(values: Mapping[str, Any]) -> list[Form]:
    _require("version", str(values.get("version") or values.get("format") or "gemm").lower(), "gemm")
    _require("bits", values["bits"], 4)
    _require("zero_point", values.get("zero_point", True), True)
    return [_integers(values, symmetric=False)]


def _gptq_format(values: Mapping[str, Any]) -> object:
    return (
        "marlin" if values.get("is_marlin_format") else values.get("checkpoint_format") or values.get("format", "gptq")
    )


def _gptq(values: Mapping[str, Any]) -> list[Form]:
    """`dynamic` changes the options of some modules."""
    _require("checkpoint_format", _gptq_format(values), "gptq", "gptq_v2")
    variants = [values, *({**values, **changes} for changes in (values.get("dynamic") or {}).values())]
    return [_integers(it, it.get("sym", True)) for it in variants]


def _compressed_tensors(values: Mapping[str, Any]) -> list[Form]:
    _require("sparsity_config.format", (values.get("sparsity_config") or {}).get("format", "dense"), "dense")
    if values.get("transform_config"):
        raise StartupError("a transform_config, which rotates the activations, is not supported")
    forms = []
    for group in (values.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            _require("format", group.get("format") or values["format"], *_COMPRESSED_FORMATS)
            _require("the weights' type", weights.get("type", "int"), "int", "float")
            _require("num_bits", weights["num_bits"], 4, 8)
            size = weights.get("group_size")
            blocks = {"tensor": (0, 0), "channel": (1, 0), "group": (1, size), "tensor_group": (1, size)}
            _require("strategy", weights["strategy"], *blocks, "block")
            rows, columns = blocks.get(weights["strategy"]) or weights["block_structure"]
            kind = _KINDS[weights.get("type", "int"), weights["num_bits"]]
            forms.append(Form(kind, rows, columns, weights.get("symmetric", True)))
    return forms


def _modelopt(values: Mapping[str, Any]) -> list[Form]:
    layers = values["quantized_layers"].values() if values["quant_algo"] == "MIXED_PRECISION" else [values]
    algorithms = [layer["quant_algo"] for layer in layers if layer["quant_algo"]]  # none, if only the cache has one
    for algorithm in algorithms:
        _require("quant_algo", algorithm, *_MODELOPT_FORMS)
    return [_MODELOPT_FORMS[algorithm] for algorithm in algorithms]


_METHODS: dict[str, tuple[str, Callable[[Mapping[str, Any]], list[Form]]]] = {
    "awq": ("AWQ", _awq),
    "compressed-tensors": ("compressed-tensors", _compressed_tensors),
    "fp8": ("FP8", _fp8),
    "gptq": ("GPTQ", _gptq),
    "modelopt": ("Model Optimizer", _modelopt),
    "mxfp4": ("MXFP4", lambda values: [Form("fp4", 1, 32)]),
}
