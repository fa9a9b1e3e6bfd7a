"""What a Hugging Face model family provides: its config's keys to our specs, and its tensors' names to ours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.layout import Slot
from nemo_inference.checkpoints.rope import Rope


class StoredModule(NamedTuple):
    """A stored module that is more than a name before ".weight" and ".bias".

    An expert's name has braces for its number. Without them, all experts are stacked along a first axis.
    """

    name: str
    is_parameter: bool = False  # its weight has the bare name, and its bias adds "_bias"
    transposed: bool = False  # [inputs, outputs]
    # How one tensor holds several parts, such as queries, keys and values: end to end, in Megatron's groups, or
    # one row of each in turn.
    order: Literal["joined", "grouped", "alternating"] = "joined"
    # If the tensor is laid out otherwise than ours: the rows of each of its parts, which are dealt among `groups`,
    # and which of them this source is.
    parts: tuple[int, ...] = ()
    groups: int = 1
    part: int = 0


Modules = Mapping[str, tuple[str | StoredModule, ...]]
"""Each of our modules, and the stored ones that it is made from. A key with its layer's prefix is for that layer."""

LLAMA_MODULES: dict[str, tuple[str | StoredModule, ...]] = {
    names.WORDS: ("embed_tokens",),
    names.ATTENTION_NORM: ("input_layernorm",),
    names.QKV: ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    names.QUERY_NORM: ("self_attn.q_norm",),
    names.KEY_NORM: ("self_attn.k_norm",),
    names.PROJECTION: ("self_attn.o_proj",),
    names.MLP_NORM: ("post_attention_layernorm",),
    names.FC1: ("mlp.gate_proj", "mlp.up_proj"),
    names.FC2: ("mlp.down_proj",),
    names.FINAL_NORM: ("norm",),
    names.OUTPUT: ("lm_head",),
}
QWEN_MOE_MODULES = LLAMA_MODULES | {
    names.ROUTER: ("mlp.gate",),
    names.EXPERT_FC1: ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
    names.EXPERT_FC2: ("mlp.experts.{}.down_proj",),
}


def parts_of(name: str, *parts: int, groups: int = 1) -> tuple[StoredModule, ...]:
    return tuple(StoredModule(name, parts=parts, groups=groups, part=part) for part in range(len(parts)))


def stacked_experts(base: str, router: str | None = None) -> Modules:
    """As transformers 5 holds every family's experts, and can save them."""
    fc1, fc2 = (StoredModule(base + name, is_parameter=True) for name in ("experts.gate_up_proj", "experts.down_proj"))
    return {names.EXPERT_FC1: (fc1,), names.EXPERT_FC2: (fc2,)} | ({names.ROUTER: (base + router,)} if router else {})


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's."""

    describe: Callable[[Any], Architecture]  # from transformers' config
    # The inverse, for `convert`: the keys of the nearest config. Without it, no model is written as this family.
    export: Callable[[Architecture, Rope | None], dict[str, Any]] | None = None
    required: Mapping[str, object] = field(default_factory=dict)  # config options, each with its one value or a tuple
    base: str = "model."  # before every name but the output layer's; some checkpoints leave it out
    layer: str = "layers.{}."
    modules: Modules = field(default_factory=LLAMA_MODULES.copy)
    stacked: Modules = field(default_factory=dict)  # replaces some `modules` if the files have stacked experts
    buffers: tuple[str, ...] = (".rotary_emb.inv_freq",)  # the endings of stored tensors that are not weights
    others: tuple[str, ...] = ()  # the beginnings of those that we do not run, such as a vision tower's
    adapt: Callable[["Family", Any], "Family"] = lambda family, config: family  # where names depend on the config

    def sources(self, slot: Slot) -> list[StoredModule]:
        """The stored tensors that one of ours is made from, by their whole names after `base`."""
        ours, theirs = (
            ("", "") if slot.layer is None else (names.layer_prefix(slot.layer), self.layer.format(slot.layer))
        )
        sources = []
        for entry in self.modules.get(ours + slot.module) or self.modules[slot.module]:
            source = StoredModule(entry) if isinstance(entry, str) else entry
            ending = {".weight": "", ".bias": "_bias"}[slot.ending] if source.is_parameter else slot.ending
            sources.append(source._replace(name=theirs + source.name + ending))
        return sources
