"""Reads a NeMo 2 folder's model as a NeMo 1 config. The classes that it names are compared, never imported."""

import re
from functools import partial
from typing import Any

from nemo_inference.checkpoints.nemo import distributed, fiddle
from nemo_inference.checkpoints.nemo.mcore import nemo_keys, short_name, target
from nemo_inference.checkpoints.nemo.saved import Saved
from nemo_inference.errors import IsAdapterError, StartupError
from nemo_inference.storage.documents import read_yaml
from nemo_inference.storage.files import Tree, require

# Classes whose arithmetic is all in their fields. Gemma's and others' is partly in their code.
_FAMILIES = "GPT|Llama|CodeLlama|Mistral|MistralNeMo|Mixtral|Nemotron|Qwen|Starcoder|Phi|ChatGLM"
_PACKAGE = r"nemo\.collections\.llm\.([a-z0-9_]+\.)*"
_LLAMA_NEMOTRON = "Llama31Nemotron(Nano8B|70B)Config"  # the larger ones have layers of several shapes
_HYBRID = r"(SSM|BaseMamba|NVIDIAMamba(Hybrid)?|NemotronH)Config(Base|[\dMB_]*)|NemotronNano\d+Bv2"
_CONFIG_CLASS = re.compile(
    rf"{_PACKAGE}((?!Llama4)({_FAMILIES})\d*(MoE)?Config(Mini|[\dxAPMB_]*)|{_LLAMA_NEMOTRON}|{_HYBRID})"
)
_MODEL_CLASS = re.compile(rf"{_PACKAGE}({_FAMILIES}|LlamaNemotron|Mamba)\d*Model")
_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")


def from_folder(tree: Tree) -> Saved:
    context = tree / "context"
    graph = None if context.get("model.yaml") else context.get("io.json")
    model = fiddle.read_model(graph) if graph else read_yaml(require(context, "model.yaml"))
    return Saved("NeMo 2 folder", _config(model), partial(distributed.read_weights, tree / "weights"), [context, tree])


def _config(model: dict[str, Any]) -> dict[str, Any]:
    _refuse_unknown_code(model)
    fields = model["config"]
    if fields.get("seq_length") is None:  # NeMo imports a Mistral's window, even none, as its length
        fields = fields | {"seq_length": fiddle.DEFAULTS.get(short_name(fields), {}).get("seq_length")}
    is_hybrid = bool(re.fullmatch(_HYBRID, short_name(fields)))
    return nemo_keys(fields, is_hybrid) | {"tokenizer": _tokenizer(model.get("tokenizer"))}


def _refuse_unknown_code(model: dict[str, Any]) -> None:
    for node, known in (model.get("config"), _CONFIG_CLASS), (model, _MODEL_CLASS):
        if not known.fullmatch(name := target(node)):
            families = _FAMILIES.replace("|", ", ") + ", Mamba, NemotronH"
            raise StartupError(f"the NeMo 2 class {name[:200]!r} is not supported; these families are: {families}")
    if model.get("model_transform"):
        raise IsAdapterError("the model_transform (peft) is not supported; merge the adapter into its base model first")


def _tokenizer(node: Any) -> dict[str, Any]:
    """A kind that we do not know is refused when it is needed, so that --tokenizer can replace it."""
    match short_name(node):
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
                "special_tokens": node.get("special_tokens"),
                "chat_template": node.get("chat_template"),
            }
        case "TiktokenTokenizer":
            return {"library": "tiktoken"} | {key: value for key, value in node.items() if key != "_target_"}
        case "ByteLevelTokenizer":
            return {"library": "byte-level"} | {key: value for key, value in node.items() if key != "_target_"}
        case _:
            return {"library": target(node) or None}
