"""NeMo's and Megatron's names for tensors, and ours."""

import re

from nemo_inference.checkpoints import names as ours

UP = "mlp.linear_fc1_up"  # legacy models without `fast-` keep the up half of a gated MLP apart
FUSED_NORMS = {ours.ATTENTION_NORM + ".": ours.QKV + ".layer_norm_", ours.MLP_NORM + ".": ours.FC1 + ".layer_norm_"}

_WRAPPERS = re.compile(r"^((model|module|language_model)\.)*")
_LAYER = re.compile(r"decoder\.layers\.(\d{1,9})\.")
_LEGACY = {
    "encoder.": "decoder.",
    "self_attention.query_key_value.": ours.QKV + ".",
    "self_attention.dense.": ours.PROJECTION + ".",
    "post_attention_layernorm.": ours.MLP_NORM + ".",
    "mlp.dense_h_to_4h.": ours.FC1 + ".",
    "mlp.dense_h_to_4h_2.": UP + ".",
    "mlp.dense_4h_to_h.": ours.FC2 + ".",
}
_OLD_MEGATRON = {
    "transformer.": "decoder.",
    "input_norm.": ours.ATTENTION_NORM + ".",
    "post_attention_norm.": ours.MLP_NORM + ".",
    "final_norm.": "final_layernorm.",
    ".attention.": ".self_attention.",
}
_WHOLE_TE_LAYER = {  # Transformer Engine's own layer, in place of Megatron's layer made of its parts
    "self_attention.layernorm_qkv.": ours.QKV + ".",
    "self_attention.proj.": ours.PROJECTION + ".",
    "layernorm_mlp.layer_norm_": ours.MLP_NORM + ".",
    "layernorm_mlp.fc1_": ours.FC1 + ".",
    "layernorm_mlp.fc2_": ours.FC2 + ".",
}
_MAMBA = {
    ours.RECURRENT_IN + ".layer_norm_": ours.ATTENTION_NORM + ".",
    ours.CONVOLUTION + "_": ours.CONVOLUTION + ".",
}
_MAMBA_NORM = re.compile(r"(?<=\d\.)norm\.")  # of the layer's input, where it is not fused with the projection
_PARAMETERS = ours.DT_BIAS, ours.A_LOG, ours.SKIP, ours.SELECTION_BIAS  # stored without ".weight"
_MULTI_TOKEN_PREDICTION = re.compile(_WRAPPERS.pattern + r"mtp\.")
_OPTIMIZER = re.compile(r"(chained_\d+\.)*optimizer\.")
_RENAMED = _OLD_MEGATRON | _LEGACY | _WHOLE_TE_LAYER | _MAMBA | {fused: norm for norm, fused in FUSED_NORMS.items()}


def is_weight(stored: str) -> bool:
    is_unused = _OPTIMIZER.match(stored) or _MULTI_TOKEN_PREDICTION.match(stored)
    return not (is_unused or "_extra_state" in stored or stored.endswith(".inv_freq"))


def translate(stored: str, first_layer: int = 0) -> str:
    """Our name for a legacy or an mcore tensor. A stack of all layers keeps a name without a number."""
    name = _MAMBA_NORM.sub(ours.ATTENTION_NORM + ".", _WRAPPERS.sub("", stored))
    name += ".weight" * name.endswith(_PARAMETERS)
    for theirs, replacement in _RENAMED.items():
        name = name.replace(theirs, replacement)
    return _LAYER.sub(lambda match: ours.layer_prefix(first_layer + int(match[1])), name)


def stacked(module_and_ending: str, has_experts: bool = False) -> str:
    """The mcore name, after "model.", of a tensor that every layer has. No norm is fused with experts."""
    for norm, fused in FUSED_NORMS.items():
        if not (has_experts and norm.startswith(ours.MLP_NORM)):
            module_and_ending = module_and_ending.replace(norm, fused)
    return "decoder.layers." + module_and_ending.replace("local_experts.{}", "experts")


def bare(name: str) -> str:
    """One of our names, without the ending that Megatron does not give it."""
    return module if (module := name.removesuffix(".weight")).endswith(_PARAMETERS) else name


def legacy(name: str) -> str:
    """The legacy name, after "model.language_model.", of one of ours."""
    for theirs, replaced in _LEGACY.items():
        name = name.replace(replaced, theirs)
    return name
