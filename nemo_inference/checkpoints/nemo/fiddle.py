"""Reads the model from io.json, for NeMo 2 folders that have no model.yaml.

That file is a Fiddle graph with only the arguments that were set, so the classes' defaults are listed here.
"""

import re
from typing import Any

from nemo_inference.errors import StartupError
from nemo_inference.storage.documents import plain, read_json
from nemo_inference.storage.files import Span, explained

_ATTRIBUTE = re.compile(r"Attr\(name='(\w+)'\)")

_ROTARY = {"position_embedding_type": "rope", "add_bias_linear": False, "share_embeddings_and_output_weights": False}
_SWIGLU = _ROTARY | {"normalization": "RMSNorm", "activation_func": {"_target_": "silu"}, "gated_linear_unit": True}
_LLAMA = _SWIGLU | {"seq_length": 4096}
_CODE_LLAMA = _SWIGLU | {"seq_length": 16384, "rotary_base": 1_000_000}
_LLAMA3 = _LLAMA | {"num_query_groups": 8}
_LLAMA3_SIZED = _LLAMA3 | {"seq_length": 8192, "rotary_base": 500_000}
_LLAMA31 = _LLAMA3_SIZED | {"seq_length": 131072, "scale_factor": 8}
_LLAMA32 = _LLAMA31 | {"scale_factor": 32, "share_embeddings_and_output_weights": True}
_MISTRAL = _SWIGLU | {"seq_length": 32768, "num_query_groups": 8, "window_size": [4096, 0]}
_MISTRAL_NEMO = _LLAMA3 | {"kv_channels": 128, "rotary_base": 1_000_000}
_MIXTRAL = _LLAMA3 | {"num_moe_experts": 8, "rotary_base": 1_000_000}
_QWEN2 = _LLAMA | {"add_qkv_bias": True, "layernorm_epsilon": 1e-6, "rotary_base": 1_000_000}
_NEMOTRON = _ROTARY | {
    "seq_length": 4096,
    "activation_func": {"_target_": "squared_relu"},
    "rotary_percent": 0.5,
    "layernorm_zero_centered_gamma": True,
}


def _sized(base: dict[str, Any], *sizes: int) -> dict[str, Any]:
    keys = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels")
    return base | dict(zip(keys, sizes, strict=False))


DEFAULTS: dict[str, dict[str, Any]] = {
    "GPTConfig": {"seq_length": 1024},
    "LlamaConfig": _LLAMA,
    "Llama2Config7B": _sized(_LLAMA, 32, 4096, 11008, 32, 32),
    "Llama2Config13B": _sized(_LLAMA, 40, 5120, 13824, 40, 40),
    "Llama2Config70B": _sized(_LLAMA, 80, 8192, 28672, 64, 8),
    "CodeLlamaConfig7B": _sized(_CODE_LLAMA, 32, 4096, 11008, 32, 32),
    "CodeLlamaConfig13B": _sized(_CODE_LLAMA, 40, 5120, 13824, 40, 40),
    "CodeLlamaConfig34B": _sized(_CODE_LLAMA, 48, 8192, 22016, 64, 8),
    "CodeLlamaConfig70B": _sized(_LLAMA, 80, 8192, 28672, 64, 8),
    "Llama3Config": _LLAMA3,
    "Llama3Config8B": _sized(_LLAMA3_SIZED, 32, 4096, 14336, 32),
    "Llama3Config70B": _sized(_LLAMA3_SIZED, 80, 8192, 28672, 64),
    "Llama31Config": _LLAMA3 | {"scale_factor": 8},
    "Llama31Config8B": _sized(_LLAMA31, 32, 4096, 14336, 32),
    "Llama31Config70B": _sized(_LLAMA31, 80, 8192, 28672, 64),
    "Llama31Config405B": _sized(_LLAMA31, 126, 16384, 53248, 128),
    "Llama31NemotronNano8BConfig": _sized(_LLAMA31, 32, 4096, 14336, 32, 8, 128),
    "Llama31Nemotron70BConfig": _sized(_LLAMA31, 80, 8192, 28672, 64, 8, 128),
    "Llama32Config1B": _sized(_LLAMA32, 16, 2048, 8192, 32),
    "Llama32Config3B": _sized(_LLAMA32, 28, 3072, 8192, 24),
    "MistralConfig7B": _sized(_MISTRAL, 32, 4096, 14336, 32),
    "MistralNeMoConfig12B": _sized(_MISTRAL_NEMO, 40, 5120, 14336, 32),
    "MistralNeMoConfig123B": _sized(_MISTRAL_NEMO, 88, 12288, 28672, 96),
    "MixtralConfig": _sized(_MIXTRAL, 32, 4096, 14336, 32),
    "MixtralConfig8x3B": _sized(_MIXTRAL, 32, 2560, 8960, 32),
    "MixtralConfig8x7B": _sized(_MIXTRAL, 32, 4096, 14336, 32),
    "MixtralConfig8x22B": _sized(_MIXTRAL, 56, 6144, 16384, 48),
    "NemotronConfig": _sized(_NEMOTRON, 32, 3072, 9216, 24, 8, 128),
    "Nemotron3Config4B": _sized(_NEMOTRON, 32, 3072, 9216, 24, 8, 128),
    "Nemotron3Config8B": _sized(_NEMOTRON, 32, 4096, 16384, 32),
    "Nemotron3Config22B": _sized(_NEMOTRON, 40, 6144, 24576, 48),
    "Nemotron4Config15B": _sized(_NEMOTRON, 32, 6144, 24576, 48, 8),
    "Nemotron4Config340B": _sized(_NEMOTRON, 96, 18432, 73728, 96, 8),
    "Qwen2Config": _QWEN2,
    "Qwen2Config500M": _sized(_QWEN2, 24, 896, 4864, 14, 2),
    "Qwen2Config1P5B": _sized(_QWEN2, 28, 1536, 8960, 12, 2),
    "Qwen2Config7B": _sized(_QWEN2, 28, 3584, 18944, 28, 4),
    "Qwen2Config72B": _sized(_QWEN2, 80, 8192, 29568, 64, 8) | {"layernorm_epsilon": 1e-5},
}


def read_model(span: Span) -> dict[str, Any]:
    """What model.yaml would hold."""
    graph = read_json(span)
    with explained(f"{span.name} does not describe a model"):
        objects = graph["objects"]
        root = _arguments(objects[graph["root"]["key"]])
        model: dict[str, Any] = plain(root["model"], lambda node: _unwrap(node, objects))
        name = model["config"]["_target_"]
    if (defaults := DEFAULTS.get(name.rpartition(".")[2])) is None:
        raise StartupError(f"there is no model.yaml beside {span.name}, and the defaults of {name} are not known")
    return model | {"config": defaults | model["config"]}


def _arguments(node: dict[str, Any]) -> dict[str, Any]:
    return {match[1]: value for key, value in node["items"] if (match := _ATTRIBUTE.fullmatch(key))}


def _unwrap(node: Any, objects: dict[str, Any]) -> object:
    if isinstance(node, dict) and node["type"] == "ref":
        node = objects[node["key"]]
    if not isinstance(node, dict):
        return node
    if node["type"] == "leaf":
        return node["value"]
    if node["type"] == "pyref":
        return {"_target_": f"{node['module']}.{node['name']}"}
    match node["type"]["name"]:
        case "Config" | "Partial":
            target = _arguments(objects[node["metadata"]["key"]])["fn_or_cls"]
            return _arguments(node) | {"_target_": f"{target['module']}.{target['name']}"}
        case "list" | "tuple":
            return [value for _, value in node["items"]]
        case "dict":
            return {key.partition("=")[2].strip("')"): value for key, value in node["items"]}
        case other:
            return {"_target_": other}
