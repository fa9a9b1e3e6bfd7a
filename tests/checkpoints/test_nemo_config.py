import pytest
import yaml

from nemo_inference.checkpoints.formats import open_checkpoint, read_config
from nemo_inference.checkpoints.nemo.config import describe, model_section
from nemo_inference.errors import StartupError
from tests.checkpoints import builders as build
from tests.checkpoints.builders import CONFIG, refusal

MCORE = {"mcore_gpt": True}
ROPE = {"position_embedding_type": "rope", "kv_channels": 8}
UNFUSED = {"bias_activation_fusion": False}
CUSTOMIZED = {"window_size": [7, 0], "layernorm_epsilon": 0.5, "add_bias_linear": False}
CUSTOMIZED |= {"new_decoder_architecture": False, "parallel_attention": False, "tp_comm_overlap": True}


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        ({"activation": "gelu"}, {"mlp.activation": "gelu_tanh", "mlp.gated": False}),
        ({"activation": "geglu", **UNFUSED}, {"mlp.activation": "gelu", "mlp.gated": True}),
        ({"activation": "fast-reglu"}, {"mlp.activation": "relu", "mlp.gated": True}),
        ({"activation": "approx-gelu"}, {"mlp.activation": "gelu_sigmoid"}),
        ({"openai_gelu": True}, {"mlp.activation": "silu"}),
        ({"openai_gelu": True, **UNFUSED}, {"mlp.activation": "gelu_tanh", "mlp.gated": True}),
        ({"normalization": "RMSNorm", "layernorm_zero_centered_gamma": True, **MCORE}, {"norm.plus_one": True}),
        ({"layernorm_zero_centered_gamma": True, "qkv_bias": True, "bias": False}, {"norm.plus_one": False}),
        (
            {"qkv_bias": True, "bias": False, **MCORE},
            {"attention.qkv_bias": True, "attention.projection_bias": False, "mlp.bias": False},
        ),
        (
            {"ffn_hidden_size": None, "encoder_seq_length": None, **MCORE},
            {"mlp.intermediate_size": 64, "context_length": 512},
        ),
        ({"encoder_seq_length": 20}, {"context_length": 20}),
        ({"encoder_seq_length": 20, **ROPE}, {"context_length": 32, "attention.head_size": 8}),
        ({"seq_len_interpolation_factor": 4, **ROPE}, {"context_length": 128}),
        ({"seq_len_interpolation_factor": 4, "encoder_seq_length": 200, **ROPE}, {"context_length": 200}),
        ({"window_size": [4096, 0], **MCORE}, {"attention.window": 4097}),
        ({"window_size": [-1, -1], **MCORE}, {"attention.window": 0}),
        (
            {"mcore_customization_config": CUSTOMIZED, "layernorm_epsilon": 0.1, **MCORE},
            {"attention.window": 8, "norm.epsilon": 0.5, "mlp.bias": False},
        ),
        ({"apply_embedding_scaling": True}, {"embedding_scale": 4}),
        ({"rotary_interleaved": True, **ROPE, **MCORE}, {"attention.rotary.interleaved": True}),
        (
            {"rotary_percentage": 0.5, "rotary_base": 16, "seq_len_interpolation_factor": 2, **ROPE},
            {"attention.rotary.frequencies": (0.5, 0.125)},
        ),
        ({"transformer_engine": True, "virtual_pipeline_model_parallel_size": 2, **MCORE}, {"num_layers": 4}),
        ({"peft": {"peft_scheme": "none"}, "num_moe_experts": 1, "window_size": None}, {"attention.window": 0}),
    ],
)
def test_keys_mean_what_they_mean_to_nemo(keys, fields):
    options = describe(CONFIG | keys, 1).architecture.options()
    assert {name: options[name] for name in fields} == fields


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "transformer_block_type": "post_ln",
        "headscale": True,
        "normalize_attention_scores": False,
        "megatron_legacy": True,
        "transformer_engine": True,
        "virtual_pipeline_model_parallel_size": 2,
        "num_moe_experts": 8,
        "window_size": [4096, 0],
        "mcore_customization_config": {"final_logit_softcapping": 30},
        "peft": {"peft_scheme": "lora"},
        "name": "megatron_gemma2",
        "position_embedding_type": "alibi",
        "activation": "mish",
        "normalization": "batchnorm",
        "softmax_scale": 0.1,
        "num_layers": None,
        "hidden_size": "wide",
        "num_attention_heads": 3,
        "num_query_groups": 3,
        "layernorm_epsilon": float("nan"),
        "max_position_embeddings": None,
    }.items(),
)
def test_an_option_that_we_lack_or_a_bad_value_is_refused_by_name(key, value):
    with pytest.raises(StartupError, match=f"^the config.* {key}"):
        describe(CONFIG | {key: value}, 1)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"window_size": [8, 8]}, "window_size"),
        ({"mcore_customization_config": {"parallel_attention": True}}, "mcore_customization_config.parallel_attention"),
        ({"mcore_customization_config": {"query_pre_attn_scalar": 9}}, "query_pre_attn_scalar"),
    ],
)
def test_an_mcore_option_that_we_lack_is_refused_by_name(keys, named):
    with pytest.raises(StartupError, match=named):
        describe(CONFIG | MCORE | keys, 1)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${multiply:4,${.hidden_size}}", 64),
        ("${multiply:${sum:${num_layers}, 1}, 0.5}", 2.5),
        ("${divide_ceil:${.ffn_hidden_size},5}", 5),
        ("${multiply:${.x},${.x}}", None),
        ("${multiply:${.activation},2}", None),
        ("${divide_floor:1,0}", None),
        (f"${{multiply:{1 << 62},4}}", None),
        ("${eval:1,2}", None),
    ],
)
def test_nemo_s_arithmetic_is_worked_out_and_anything_else_stays_text(text, value):
    assert model_section(CONFIG | {"x": text})["x"] == (value or text)


@pytest.mark.parametrize(
    ("model", "config", "changes", "fields"),
    [
        ("LlamaNemotronModel", "Llama31NemotronNano8BConfig", {}, {"attention.window": 0}),
        ("MistralModel", "MistralConfig7B", {"window_size": [4096, 0]}, {"attention.window": 4097}),
        ("MistralModel", "MistralConfig7B", {"seq_length": None}, {"context_length": 32768}),
    ],
)
def test_nemo_2_s_mistral_and_llama_nemotron_classes_are_read(tmp_path, model, config, changes, fields):
    path = build.copy_of("nemo2_llama31", tmp_path) / "context/model.yaml"
    build.edit_yaml(path, _target_=f"nemo.collections.llm.gpt.model.family.{model}")
    build.edit_yaml(path, "config", _target_=f"nemo.collections.llm.gpt.model.family.{config}", **changes)
    options = open_checkpoint(str(path.parents[1])).architecture.options()
    assert {name: options[name] for name in fields} == fields


def test_a_python_tuple_in_a_config_is_not_lost(tmp_path):
    with (build.start(tmp_path) / "model_config.yaml").open("a") as config:
        config.write("window_size: !!python/tuple [8, 0]\n")
    assert "window_size: [8, 0] is not supported" in refusal(tmp_path)


def test_an_archive_of_another_kind_of_model_is_named():
    with pytest.raises(StartupError, match="EncDecCTCModel, is not a GPT model"):
        describe({"target": "nemo.collections.asr.models.EncDecCTCModel"}, 1)


def test_a_config_as_people_write_it_reads_like_nemo_s(tmp_path):
    written = CONFIG | {"max_position_embeddings": "${.encoder_seq_length}", "ffn": "${model.ffn_hidden_size}"}
    text = yaml.safe_dump({"model": written}) + "  layernorm_epsilon: 1e-6\n  home: ${oc.env:HOME}\n"
    (tmp_path / "model_config.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_config(str(tmp_path)) == CONFIG | {
        "ffn": build.MLP,
        "layernorm_epsilon": 1e-6,
        "home": "${oc.env:HOME}",
    }


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("a: 1\nb: [", "line 2"),
        ("- 1", "no mapping"),
        ("a: " + "[" * 5000, "nested more than 64 deep"),
        ("a: &a [*a]", "nested 64 deep"),
        ("0: &0 [1]\n" + "".join(f"{n}: &{n} [*{n - 1}, *{n - 1}]\n" for n in range(1, 40)), "200000 values"),
        ("a: " + "x" * (1 << 20), "the limit for such a file is 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_or_endless_config_is_refused(tmp_path, text, named):
    (tmp_path / "model_config.yaml").write_text(text)
    message = refusal(tmp_path)
    assert "model_config.yaml" in message
    assert named in message


@pytest.mark.parametrize(
    ("keys", "changes", "named"),
    [
        (["config"], {"_target_": "nemo.collections.llm.gpt.model.gemma.GemmaConfig2B"}, "GemmaConfig2B"),
        (["config"], {"_target_": "nemo.collections.llm.gpt.model.llama.Llama4Config"}, "Llama4Config"),
        ([], {"_target_": "mine.LlamaModel"}, "mine.LlamaModel"),
        ([], {"model_transform": {"_target_": "nemo.collections.llm.peft.LoRA"}}, "model_transform"),
        (["config", "activation_func"], {"_target_": "torch.tanh"}, "torch.tanh"),
        (["config", "transformer_layer_spec"], {"_target_": "mine.spec"}, "mine.spec"),
        (["config"], {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
        (["config"], {"add_qkv_bias": True}, "lack module.decoder.layers.self_attention.linear_qkv.bias"),
        (["tokenizer"], {"_target_": "mine.Words"}, "mine.Words"),
    ],
)
def test_a_nemo_2_class_or_field_that_we_lack_is_refused_by_name(tmp_path, keys, changes, named):
    folder = build.copy_of("nemo2_llama31", tmp_path)
    build.edit_yaml(folder / "context/model.yaml", *keys, **changes)
    assert named in refusal(folder)


def test_a_nemo_2_folder_may_have_a_sentencepiece_tokenizer(tmp_path):
    folder = build.copy_of("nemo2_llama31", tmp_path)
    (folder / "context/pieces.model").write_bytes(build.sentencepiece_model())
    tokenizer = {"_target_": "nemo.collections.common.tokenizers.SentencePieceTokenizer", "model_path": "pieces.model"}
    build.edit_yaml(folder / "context/model.yaml", tokenizer=tokenizer)
    assert open_checkpoint(str(folder)).architecture.vocab_size == build.IDS
