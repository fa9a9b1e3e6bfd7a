"""Reads a NeMo 2 folder's model as a NeMo 1 config. The classes that it names are compared, never imported."""

import re
from functools import partial
from typing import Any

from nemo_inference.checkpoints.nemo import distributed, fiddle
from nemo_inference.checkpoints.nemo.config import OWN_SECTION
from nemo_inference.checkpoints.nemo.export import running_keys
from nemo_inference.checkpoints.nemo.saved import Saved
from nemo_inference.errors import StartupError
from nemo_inference.storage.chunks import DTYPES
from nemo_inference.storage.documents import read_yaml
from nemo_inference.storage.files import Tree, require

# Classes whose arithmetic is all in their fields. Gemma's and others' is partly in their code.
_FAMILIES = "GPT|Llama|CodeLlama|Mistral|MistralNeMo|Nemotron|Qwen|Starcoder|Phi|ChatGLM"
_CONFIG_CLASS = re.compile(rf"nemo\.collections\.llm\.([a-z0-9_]+\.)*(?!Llama4)({_FAMILIES})\d*Config(Mini|[\dPMB]*)")
_MODEL_CLASS = re.compile(rf"nemo\.collections\.llm\.([a-z0-9_]+\.)*({_FAMILIES})\d*Model")
_LAYER_SPECS = ("default_layer_spec", "local_layer_spec", "transformer_engine_layer_spec")
_RENAMED = {
    "seq_length": "encoder_seq_length",
    "rotary_percent": "rotary_percentage",
    "add_bias_linear": "bias",
    "add_qkv_bias": "qkv_bias",
    "vocab_size": "override_vocab_size",
}
# By function: our name, and NeMo 1's for it ungated and gated.
_ACTIVATIONS = {
    "silu": ("silu", None, "fast-swiglu"),
    "gelu": ("gelu", "gelu", "fast-geglu"),
    "openai_gelu": ("gelu_tanh", "gelu", "fast-geglu"),
    "relu": ("relu", None, "fast-reglu"),
    "squared_relu": ("squared_relu", "squared-relu", None),
}
_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")


def from_folder(tree: Tree) -> Saved:
    context = tree / "context"
    graph = None if context.get("model.yaml") else context.get("io.json")
    model = fiddle.read_model(graph) if graph else read_yaml(require(context, "model.yaml"))
    return Saved("NeMo 2 folder", _config(model), partial(distributed.read_weights, tree / "weights"), [context, tree])


def _config(model: dict[str, Any]) -> dict[str, Any]:
    _refuse_unknown_code(model)
    fields = model["config"]
    config = {_RENAMED.get(key, key): value for key, value in fields.items() if not isinstance(value, dict)}
    return {
        **config,
        **running_keys(DTYPES.get(_function(fields.get("params_dtype")))),
        "mcore_gpt": True,
        "max_position_embeddings": fields.get("max_position_embeddings") or fields.get("seq_length"),
        "scale_positional_embedding": fields.get("scale_factor") is not None,
        "bias_activation_fusion": fields.get("bias_activation_fusion", False),
        **_activation(fields),
        "tokenizer": _tokenizer(model.get("tokenizer")),
    }


def _refuse_unknown_code(model: dict[str, Any]) -> None:
    for node, known in (model.get("config"), _CONFIG_CLASS), (model, _MODEL_CLASS):
        if not known.fullmatch(name := _target(node)):
            families = _FAMILIES.replace("|", ", ")
            raise StartupError(f"the NeMo 2 class {name[:200]!r} is not supported; these families are: {families}")
    if model.get("model_transform"):
        raise StartupError("the model_transform (peft) is not supported; merge the adapter into its base model first")
    if (spec := model["config"].get("transformer_layer_spec")) and _function(spec) not in _LAYER_SPECS:
        raise StartupError(f"the transformer_layer_spec {_target(spec)!r} is not supported")


def _activation(fields: dict[str, Any]) -> dict[str, Any]:
    node, gated = fields.get("activation_func"), bool(fields.get("gated_linear_unit"))
    if (function := _function(node) if node else "gelu") not in _ACTIVATIONS:
        raise StartupError(f"the activation_func {_target(node)!r} is not supported")
    ours, *theirs = _ACTIVATIONS[function]
    if theirs[gated] is None:
        return {"activation": ours, OWN_SECTION: {"activation": ours, "gated": gated}}
    return {"activation": theirs[gated], "openai_gelu": function == "openai_gelu"}


def _tokenizer(node: Any) -> dict[str, Any]:
    """A kind that we do not know is refused when it is needed, so that --tokenizer can replace it."""
    match _function(node):
        case "AutoTokenizer":
            roles = [*(f"{role}_token" for role in _ROLES), "additional_special_tokens"]
            return {
                "library": "huggingface",
                "type": node.get("pretrained_model_name"),
                "use_fast": node.get("use_fast", False),
                "vocab_file": node.get("vocab_file"),
                "merge_file": node.get("merges_file"),
                "special_tokens": {role: node[role] for role in roles if node.get(role)},
            }
        case "SentencePieceTokenizer":
            return {
                "library": "sentencepiece",
                "model": node.get("model_path"),
                "additional_special_tokens": node.get("special_tokens"),
                "chat_template": node.get("chat_template"),
            }
        case "TiktokenTokenizer":
            return {"library": "tiktoken"} | {key: value for key, value in node.items() if key != "_target_"}
        case "ByteLevelTokenizer":
            return {"library": "byte-level"} | {key: value for key, value in node.items() if key != "_target_"}
        case _:
            return {"library": _target(node) or None}


def _target(node: Any) -> str:
    return str(node.get("_target_", "")) if isinstance(node, dict) else ""


def _function(node: Any) -> str:
    return _target(node).rpartition(".")[2]
