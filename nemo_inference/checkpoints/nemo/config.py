"""What a NeMo 1 config says of the model, with NeMo's defaults."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from nemo_inference.architecture import (
    Activation,
    Architecture,
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    RecurrenceSpec,
    RotarySpec,
    RouterSpec,
)
from nemo_inference.checkpoints.nemo import hybrid
from nemo_inference.checkpoints.nemo.supported import WHOLE_TE_LAYER, customized, refuse_what_we_lack, shown
from nemo_inference.checkpoints.rope import Llama3Scaling, Rope
from nemo_inference.errors import StartupError
from nemo_inference.storage.documents import plain, resolve_references

OWN_SECTION = "nemo_inference"
GATED: dict[str, Activation] = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
UNGATED: dict[str, Activation] = {"gelu": "gelu", "squared-relu": "squared_relu", "approx-gelu": "gelu_sigmoid"}

_MCORE_KEYS = (
    "qkv_bias",
    "qk_layernorm",
    "rotary_interleaved",
    "layernorm_zero_centered_gamma",
    "scale_positional_embedding",
)
_MAMBA_EXPANSION, _MAMBA_CONV_SIZE = 2, 4  # which no config of Megatron's can change

_Size = Annotated[int, Field(gt=0, le=1 << 30)]
_Small = Annotated[int, Field(gt=0, le=1 << 16)]
_Number = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Own(BaseModel):
    """The section for what NeMo's keys cannot say, which `convert` and the readers of other formats write."""

    eos_ids: list[int] = []
    bos_id: int | None = None
    activation: Activation | None = None
    gated: bool = False
    tokenizer_folder: str | None = None
    add_special_tokens: bool = False
    chat_template: str | None = None
    generation_config: dict[str, Any] = {}


class Config(BaseModel):
    mcore_gpt: bool = False
    name: str = ""  # of the layer spec
    num_layers: _Small
    hidden_size: _Size
    num_attention_heads: _Small
    ffn_hidden_size: _Size | None = None
    kv_channels: _Small | None = None
    num_query_groups: _Small | None = None
    # How many positions a token sees before and after its own; -1 is all, but attention is always causal.
    window_size: tuple[Annotated[int, Field(ge=-1, lt=1 << 30)], Literal[0, -1]] = (-1, 0)
    encoder_seq_length: _Size | None = None
    max_position_embeddings: _Size | None = None
    normalization: Annotated[
        Literal["layernorm", "layernorm1p", "rmsnorm"], BeforeValidator(lambda name: str(name).lower())
    ] = "layernorm"
    layernorm_zero_centered_gamma: bool = False
    layernorm_epsilon: _Number = 1e-5
    qk_layernorm: bool = False
    bias: bool = True
    qkv_bias: bool = False
    activation: str = "gelu"
    bias_activation_fusion: bool = True
    openai_gelu: bool = False
    position_embedding_type: Literal["learned_absolute", "rope", "none"] = "learned_absolute"
    rotary_percentage: Annotated[float, Field(gt=0, le=1)] = 1.0
    rotary_base: _Number = 10000
    rotary_interleaved: bool = False
    seq_len_interpolation_factor: _Number | None = None
    scale_positional_embedding: bool = False
    scale_factor: _Number = 8
    low_freq_factor: _Number = 1
    high_freq_factor: _Number = 4
    old_context_len: _Size = 8192
    share_embeddings_and_output_weights: bool = True
    apply_embedding_scaling: bool = False
    make_vocab_size_divisible_by: _Size = 128
    override_vocab_size: _Size | None = None
    num_moe_experts: Annotated[int, Field(ge=0)] = 0
    moe_ffn_hidden_size: _Size | None = None
    moe_router_topk: _Small = 2
    moe_router_pre_softmax: bool = False  # the chosen experts' weights then do not add up to 1
    moe_router_topk_scaling_factor: _Number = 1.0
    moe_router_score_function: str = "softmax"
    moe_router_enable_expert_bias: bool = False
    moe_shared_expert_intermediate_size: Annotated[int, Field(ge=0, le=1 << 30)] = 0
    moe_latent_size: Annotated[int, Field(ge=0, le=1 << 30)] = 0
    hybrid_override_pattern: str = ""
    mamba_num_heads: _Small | None = None
    mamba_head_dim: _Small = 64
    mamba_state_dim: _Small = 128
    mamba_num_groups: _Small = Field(8, validation_alias=AliasChoices("mamba_num_groups", "mamba_ssm_ngroups"))
    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    own: Own = Field(Own(), validation_alias=OWN_SECTION)

    @property
    def position_rows(self) -> int:
        if not (rows := (self.encoder_seq_length or 512) if self.mcore_gpt else self.max_position_embeddings):
            raise StartupError("the config lacks max_position_embeddings")
        return rows


class ParsedModel(NamedTuple):
    architecture: Architecture
    rope: Rope | None


def model_section(document: Mapping[str, Any]) -> dict[str, Any]:
    """The model's keys, out of the wrappers that training scripts, Lightning and W&B put around them."""
    values: dict[str, Any] = plain(dict(document))
    resolve_references(values)
    for wrapper in "cfg", "value", "model":
        if "num_layers" not in values and isinstance(values.get(wrapper), dict):
            values = values[wrapper]
    return values


def parse(values: Mapping[str, Any]) -> Config:
    values = {**values, **hybrid.nemo_1_keys(values)}
    values = {key: value for key, value in {**values, **customized(values)}.items() if value is not None}
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            target = str(values.get("target", "GPT")).rpartition(".")[2]
            other = "" if "GPT" in target else f"; its target, {target[:80]}, is not a GPT model"
            raise StartupError(f"the config lacks {key}{other}") from None
        raise StartupError(f"the config's {key} is {shown(first['input'])}: {first['msg']}") from None
    refuse_what_we_lack(values, config.mcore_gpt, config.num_moe_experts > 1, bool(config.hybrid_override_pattern))
    # NeMo's legacy model never looks at these.
    return config if config.mcore_gpt else config.model_copy(update=dict.fromkeys(_MCORE_KEYS, False))


def describe(values: Mapping[str, Any], vocab_size: int) -> ParsedModel:
    config = parse(values)
    heads, groups = config.num_attention_heads, config.num_query_groups or config.num_attention_heads
    if heads % groups:
        raise StartupError(f"the config's num_query_groups, {groups}, does not divide num_attention_heads, {heads}")
    if not config.kv_channels and config.hidden_size % heads:
        raise StartupError(f"the config's num_attention_heads, {heads}, does not divide hidden_size")
    head_size = config.kv_channels or config.hidden_size // heads
    rope, (activation, gated) = _rope(config, head_size), _activation(config)
    attention = AttentionSpec(
        heads,
        groups,
        head_size,
        RotarySpec(rope.frequencies(head_size), config.rotary_interleaved) if rope else RotarySpec(),
        window=config.window_size[0] + 1,
        query_key_norms=config.qk_layernorm,
        qkv_bias=config.bias or config.qkv_bias,
        projection_bias=config.bias,
    )
    mlp = MlpSpec(config.ffn_hidden_size or 4 * config.hidden_size, activation, gated, config.bias)
    plus_one = config.normalization == "layernorm1p" or config.layernorm_zero_centered_gamma
    architecture = Architecture(
        layers=_layers(config, attention, mlp),
        hidden_size=config.hidden_size,
        vocab_size=vocab_size,
        context_length=_context_length(config),
        norm=NormSpec("rms" if config.normalization == "rmsnorm" else "layer", config.layernorm_epsilon, plus_one),
        tied_embeddings=config.share_embeddings_and_output_weights,
        embedding_scale=math.sqrt(config.hidden_size) if config.apply_embedding_scaling else 1.0,
        learned_positions=config.position_embedding_type == "learned_absolute",
    )
    return ParsedModel(architecture, rope)


def _layers(config: Config, attention: AttentionSpec, mlp: MlpSpec) -> tuple[LayerSpec, ...]:
    experts = _experts(config, mlp)
    each_expert = replace(mlp, intermediate_size=config.moe_ffn_hidden_size or mlp.intermediate_size)
    if not (pattern := config.hybrid_override_pattern):
        return (LayerSpec(attention, each_expert if experts else mlp, experts),) * config.num_layers
    kinds = {
        hybrid.MAMBA: LayerSpec(None, None, recurrence=_mamba(config)) if hybrid.MAMBA in pattern else None,
        hybrid.ATTENTION: LayerSpec(attention, None),
        hybrid.MLP: LayerSpec(None, mlp),
        hybrid.EXPERTS: LayerSpec(None, each_expert, experts) if experts else None,
    }
    if letter := next((it for it in pattern if not kinds.get(it)), None):
        cause = "needs num_moe_experts" if letter in kinds else f"is not supported; these are: {' '.join(kinds)}"
        raise StartupError(f"the layer {letter!r} in the config's {hybrid.PATTERN} {cause}")
    if len(pattern) != config.num_layers:
        raise StartupError(f"the config's {hybrid.PATTERN} has {len(pattern)} layers, and not {config.num_layers}")
    return tuple(filter(None, map(kinds.get, pattern)))


def _mamba(config: Config) -> RecurrenceSpec:
    heads = config.mamba_num_heads or _MAMBA_EXPANSION * config.hidden_size // config.mamba_head_dim
    sizes = heads, config.mamba_num_groups, config.mamba_state_dim, config.mamba_head_dim, _MAMBA_CONV_SIZE
    return RecurrenceSpec("mamba2", *sizes, conv_bias=True)


def _experts(config: Config, mlp: MlpSpec) -> ExpertsSpec | None:
    if config.num_moe_experts <= 1:
        return None
    if config.bias:  # versions of Megatron differ in whether the router and the experts then have one
        raise StartupError("the config's bias: true is not supported with num_moe_experts")
    top_k, scale = config.moe_router_topk, config.moe_router_topk_scaling_factor
    if config.moe_router_score_function == "sigmoid":
        router = RouterSpec(top_k, "sigmoid", top_k > 1, scale, selection_bias=config.moe_router_enable_expert_bias)
    elif config.moe_router_enable_expert_bias:
        raise StartupError("the config's moe_router_enable_expert_bias needs moe_router_score_function: sigmoid")
    else:
        router = RouterSpec(top_k, normalize=not config.moe_router_pre_softmax, scale=scale)
    width = config.moe_shared_expert_intermediate_size
    shared = replace(mlp, intermediate_size=width) if width else None
    return ExpertsSpec(config.num_moe_experts, router, shared, latent_size=config.moe_latent_size)


def _activation(config: Config) -> tuple[Activation, bool]:
    if config.own.activation:
        return config.own.activation, config.own.gated
    gated = GATED.get(config.activation.removeprefix("fast-"))
    if (activation := gated or UNGATED.get(config.activation)) is None:
        known = ", ".join([*UNGATED, *GATED, *(f"fast-{name}" for name in GATED)])
        raise StartupError(f"the config's activation {shown(config.activation)} is not supported; these are: {known}")
    is_fused = config.bias_activation_fusion or (config.mcore_gpt and config.name == WHOLE_TE_LAYER)
    is_tanh = activation == "gelu" if is_fused else config.openai_gelu
    return "gelu_tanh" if is_tanh else activation, gated is not None


def _rope(config: Config, head_size: int) -> Rope | None:
    if config.position_embedding_type != "rope":
        return None
    if (channels := int(head_size * config.rotary_percentage)) % 2 or not channels:
        raise StartupError(f"the config's rotary_percentage turns {channels} channels of a head, which are not pairs")
    llama3 = None
    if config.scale_positional_embedding:
        if config.high_freq_factor <= config.low_freq_factor:
            raise StartupError("the config's high_freq_factor is not above its low_freq_factor")
        llama3 = Llama3Scaling(
            config.scale_factor, config.low_freq_factor, config.high_freq_factor, config.old_context_len
        )
    return Rope(config.rotary_base, config.rotary_percentage, config.seq_len_interpolation_factor, llama3)


def _context_length(config: Config) -> int:
    if config.position_embedding_type != "learned_absolute":
        scaled = (config.max_position_embeddings or 0) * max(1, config.seq_len_interpolation_factor or 1)
        return max(config.encoder_seq_length or 0, int(min(scaled, 1 << 30))) or 512
    return min(config.position_rows, config.encoder_seq_length or config.position_rows)
