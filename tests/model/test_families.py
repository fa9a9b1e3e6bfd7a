"""Each Hugging Face family, on each back end, against transformers."""

import json
import random
import socket
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.distributed as dist
import transformers

from nemo_inference.checkpoints.huggingface.config import read_model_config
from nemo_inference.checkpoints.huggingface.families import FAMILIES
from nemo_inference.checkpoints.huggingface.reader import open_checkpoint
from nemo_inference.checkpoints.layout import lost_options, rank_parameters
from nemo_inference.checkpoints.quantization import quantize
from nemo_inference.errors import StartupError
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.model.gpt import Model
from nemo_inference.model.tensor_parallel import TensorParallelGroup
from nemo_inference.runner.batch import to_batch
from nemo_inference.runner.dummy_run import DUMMY_STATES, prompt_row
from nemo_inference.settings import Quantize
from nemo_inference.tokenization.chat import Conversation
from tests.support import families
from tests.support.backends import HAS_GPU, TRITON_MARKS, fastest_cpu_kernels, triton_kernels
from tests.support.models import FAMILIES as FIRST_FAMILIES
from tests.support.models import byte_level_tokenizer, load_reference, save_tiny, tiny_config
from tests.support.servers import together
from tests.support.shapes import all_logits, build

PROMPT = list(range(3, 103))
# The interpreter is slow, so without a GPU it gets few. tests/kernels has the other options.
ON_TRITON = ["gemma4_moe", "gpt_oss", "deepseek_v3"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a family's name to its checkpoint, and transformers' logits."""
    tokenizer = byte_level_tokenizer()

    @cache
    def save(name, **changes):
        folder = save_tiny(tmp_path_factory.mktemp("family"), tokenizer=tokenizer, **families.ALL[name] | changes)
        with torch.no_grad():
            return open_checkpoint(folder), load_reference(folder)(torch.tensor([PROMPT]), use_cache=False).logits[0]

    return save


def assert_gives(kernels, checkpoint, expected, length=100):
    [logits] = all_logits(build(kernels, checkpoint), [PROMPT[:length]])
    torch.testing.assert_close(logits, expected[:length], atol=2e-4, rtol=0)


def test_every_family_has_a_tiny_model():
    kinds = {options.get("kind", "llama") for options in (families.ALL | FIRST_FAMILIES).values()}
    assert kinds | {"gpt2"} == set(FAMILIES)


@pytest.mark.parametrize("name", families.ALL)
def test_a_family_matches_transformers_and_has_the_same_bits_in_company(saved, name):
    checkpoint, expected = saved(name)
    for kernels in TorchKernels(torch.float32, torch.device("cpu")), fastest_cpu_kernels():
        assert_gives(kernels, checkpoint, expected)
    prompts = [PROMPT, PROMPT[50:51], PROMPT[20:60]]
    for choice in Quantize.NONE, Quantize.INT4:
        model = build(fastest_cpu_kernels(torch.bfloat16), quantize(checkpoint, choice))
        alone = [all_logits(model, [prompt])[0] for prompt in prompts]
        assert all(map(torch.equal, all_logits(model, prompts, random.Random(0)), alone))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name",
    [pytest.param(it, marks=TRITON_MARKS if HAS_GPU or it in ON_TRITON else pytest.mark.slow) for it in families.ALL],
)
def test_a_family_matches_transformers_on_triton_with_the_same_bits_in_company(saved, name):
    checkpoint, expected = saved(name)
    length = 100 if HAS_GPU else 11
    model = build(triton_kernels(torch.float32), checkpoint)
    [alone] = all_logits(model, [PROMPT[:length]])
    torch.testing.assert_close(alone, expected[:length], atol=2e-4, rtol=0)
    _, first, pair = all_logits(model, [PROMPT[50:51], PROMPT[:1], PROMPT[:2]])
    assert torch.equal(torch.cat([first, pair]), alone[[0, 0, 1]])


def logits_of_layout(checkpoint, ranks, stages):
    """Each tensor-parallel rank is a thread with a gloo group, and runs the stages in turn."""
    store, row = dist.HashStore(), prompt_row(checkpoint.architecture, 0, 100, scored=True)
    row.tokens = PROMPT

    def connect(rank):
        group, gloo = dist.ProcessGroup(store, rank, ranks), dist.ProcessGroupGloo(store, rank, ranks)
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        return TensorParallelGroup(group)

    @torch.inference_mode()
    def run(models):
        hidden = None
        for model in models:
            model.kernels.allocate_cache(len(row.blocks), DUMMY_STATES)
            hidden = model(to_batch([row], model.kernels.device), hidden)
        return hidden

    parts, groups = checkpoint.architecture.stages(stages), together(connect, range(ranks))
    return together(
        run, [[Model(checkpoint, fastest_cpu_kernels(threads=1), it, part) for part in parts] for it in groups]
    )[0]


@pytest.mark.parametrize("name", families.ALL)
def test_a_family_matches_transformers_in_every_layout(saved, name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    checkpoint, expected = saved(name)
    layouts = [(checkpoint, 2, 2), (checkpoint, 4, 1)]
    if any(layer.experts for layer in checkpoint.architecture.layers):
        layouts.append((replace(checkpoint, architecture=checkpoint.architecture.with_expert_parallel(2)), 2, 1))
    for layout in layouts:
        torch.testing.assert_close(logits_of_layout(*layout), expected, atol=2e-4, rtol=0)


def test_expert_parallelism_is_refused_for_a_dense_model_and_for_ranks_that_do_not_divide_the_experts(saved):
    with pytest.raises(StartupError, match="this model is dense"):
        saved("gemma")[0].architecture.with_expert_parallel(2)
    with pytest.raises(StartupError, match="cannot deal 6 experts evenly among 4 ranks"):
        saved("gpt_oss")[0].architecture.with_expert_parallel(4)


def test_a_model_with_dealt_experts_can_be_sized_for_another_number_of_ranks(saved):
    shape = saved("mixtral")[0].architecture
    assert rank_parameters(shape.with_expert_parallel(2), 4) == rank_parameters(shape.with_expert_parallel(4), 4)
    assert saved("gpt_oss")[0].architecture.with_expert_parallel(2).tensor_parallel_sizes() == [1, 2]


@pytest.mark.parametrize(
    "name", ["mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "deepseek_v3", "nemotron_3", "qwen3_5_moe"]
)
def test_experts_may_be_saved_stacked(saved, name):
    assert_gives(fastest_cpu_kernels(), *saved(name, stacked=True))


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("gemma", "use_bidirectional_attention", True),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma4", "hidden_size_per_layer_input", 256),
        ("gemma4", "num_kv_shared_layers", 1),
        ("gpt_oss", "swiglu_limit", 10.0),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("nemotron_h", "time_step_limit", [0.0, 0.1]),
        ("qwen3_5", "attn_output_gate", False),
        ("granite", "partial_rotary_factor", 0.5),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(tmp_path, name, option, value):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(**families.ALL[name]).to_dict() | {option: value}))
    with pytest.raises(StartupError, match=option):
        read_model_config(tmp_path)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("gemma2", "num_hidden_layers", 1 << 33),
        ("gemma2", "sliding_window", -1),
        ("gemma2", "sliding_window", 1 << 33),
        ("gemma2", "query_pre_attn_scalar", -1),
        ("gemma2", "attn_logit_softcapping", -1.0),
        ("gemma2", "head_dim", 1 << 33),
        ("gemma2", "head_dim", 3),
        ("gemma2", "rope_theta", 0.0),
        ("granite", "logits_scaling", 0.0),
        ("granite", "residual_multiplier", float("nan")),
        ("qwen3_moe", "decoder_sparse_step", 0),
        ("deepseek_v3", "kv_lora_rank", 0),
        ("starcoder2", "norm_epsilon", -1.0),
    ],
)
def test_a_number_out_of_range_is_refused_by_name(tmp_path, name, option, value):
    values = tiny_config(**families.ALL[name]).to_dict()
    del values["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(values | {"layer_types": None, option: value}))
    with pytest.raises(StartupError, match=f"{option} (must|is)"):
        read_model_config(tmp_path)


def test_a_number_that_the_family_does_not_read_may_be_anything(tmp_path):
    tiny_config(sliding_window=-1).save_pretrained(tmp_path)
    assert read_model_config(tmp_path).architecture.layers[0].attention.window == 0


def test_a_part_that_a_format_lacks_is_named_once(saved):
    shape = saved("mixtral")[0].architecture
    dense = replace(shape, layers=tuple(replace(layer, experts=None) for layer in shape.layers))
    assert lost_options(shape, dense) == lost_options(dense, shape) == ["experts"]


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"rope_type": "linear", "factor": 4.0}, 256),
        ({"rope_type": "dynamic", "factor": 2.0}, 128),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
    ],
)
def test_rotary_scaling_extends_the_context(tmp_path, rope, length):
    tiny_config(max_position_embeddings=64, rope_parameters=rope | {"rope_theta": 1e4}).save_pretrained(tmp_path)
    assert read_model_config(tmp_path).architecture.context_length == length


@pytest.mark.parametrize("served", [50, 100])
@pytest.mark.parametrize(
    "options",
    [
        families.ALL["phi3"],
        {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}},
    ],
    ids=["longrope", "dynamic"],
)
def test_frequencies_are_those_that_transformers_has_for_a_sequence_of_the_served_length(tmp_path, options, served):
    (config := tiny_config(**options)).save_pretrained(tmp_path)
    theirs = transformers.AutoModel.from_config(config).rotary_emb
    theirs(torch.zeros(1), torch.arange(served)[None])
    ours = read_model_config(tmp_path, served).architecture.layers[0].attention.rotary
    assert (list(ours.frequencies), ours.magnitude) == (theirs.inv_freq.tolist(), theirs.attention_scaling)


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [2, 2, 2]}}


@pytest.mark.parametrize(
    ("kind", "text", "tower"),
    [
        ("gemma3", families.ALL["gemma3"], _TOWER),
        ("gemma4", families.ALL["gemma4"], _TOWER | {"num_key_value_heads": 2}),
        ("qwen3_5", families.ALL["qwen3_5"], _QWEN_TOWER),
        ("qwen3_5_moe", families.ALL["qwen3_5_moe"], _QWEN_TOWER),
        ("llava", {}, _TOWER),
        ("mistral3", families.ALL["ministral3"], _TOWER),
        (
            "qwen2_vl",
            {"kind": "qwen2_vl_text", **_MROPE},
            {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 48},
        ),
        ("qwen2_5_vl", {"kind": "qwen2_5_vl_text", **_MROPE}, _QWEN_TOWER),
        ("qwen3_vl", {"kind": "qwen3_vl_text", **_MROPE}, _QWEN_TOWER),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_multimodal_model_whose_tower_we_lack_serves_its_text_and_says_so(tmp_path, caplog, kind, text, tower):
    config = transformers.AutoConfig.for_model(
        kind, text_config=tiny_config(**text).to_dict(), vision_config=dict(tower)
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel())) * 0.15)
        expected = model(torch.tensor([PROMPT])).logits[0]
    model.save_pretrained(tmp_path)
    byte_level_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content[0].text }}!"}))
    assert_gives(fastest_cpu_kernels(), checkpoint := open_checkpoint(str(tmp_path)), expected)
    assert checkpoint.chat_template.render(Conversation([{"role": "user", "content": "fox"}])) == "fox!"
    assert f"serving only the text of this {kind} model" in caplog.text
