"""Quantised Hugging Face models, as their own tools wrote them and as `convert --quantize` does."""

import json
import logging
import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.huggingface.schemes import read_scheme
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.quantization import WeightSizes, check_layout, quantize, stored_forms
from nemo_inference.checkpoints.random_weights import random_checkpoint
from nemo_inference.cli.convert import convert
from nemo_inference.cli.inspection import inspect
from nemo_inference.errors import StartupError
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.model.shard import Shard
from nemo_inference.settings import Quantize
from nemo_inference.storage.quantized import Quantized, plain
from tests.support.backends import fastest_cpu_kernels
from tests.support.models import edit_json, save_tiny
from tests.support.quantized import FIXTURES, checksum, open_weights
from tests.support.shapes import Held, all_logits, build

NAMES = sorted(path.name for path in FIXTURES.iterdir())
DOWN = "model.layers.0.mlp.down_proj."


def dequantized(checkpoint):
    return replace(checkpoint, tensors={name: Held(plain(it.read())) for name, it in checkpoint.tensors.items()})


def edited(tmp_path, name, change):
    """`change` takes the tensors and the quantization_config."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    tensors = {key: it.clone() for key, it in load_file(folder / "model.safetensors").items()}
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    change(tensors, scheme)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=scheme)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_weights_stay_quantised_and_equal_their_own_tools_dequantisation(name):
    checkpoint, expected = open_weights(FIXTURES / name), json.loads((FIXTURES / name / "expected.json").read_text())
    assert checksum(checkpoint, getattr(torch, expected["dtype"])) == expected["sha256"]
    assert {names.FC2, names.EXPERT_FC2} & {slot.module for slot, _ in stored_forms(checkpoint)}


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"gptq_act_order"}))
def test_two_ranks_hold_the_values_of_the_dequantised_model(name):
    checkpoint = open_weights(FIXTURES / name)
    check_layout(checkpoint, 2)
    for rank in range(2):
        ours, expected = (Shard(it, rank, 2) for it in (checkpoint, dequantized(checkpoint)))
        for module in (slot.name.removesuffix(slot.ending) for slot in slots(ours.architecture)):
            assert torch.equal(plain(ours.read(module).weight), expected.read(module).weight), module


def test_shuffled_inputs_stay_quantised_and_refuse_tensor_parallelism():
    checkpoint = open_weights(FIXTURES / "gptq_act_order")
    assert Shard(checkpoint, 0, 1).read(names.layer_prefix(0) + names.FC1).weight.order is not None
    with pytest.raises(StartupError, match=r"--tensor-parallel 2 cannot split .* \(act-order\)"):
        check_layout(checkpoint, 2)


@pytest.mark.parametrize(
    "name", ["awq_experts", "gptq_act_order", "fp8_block_deepseek", "mxfp4_gpt_oss", "modelopt_nvfp4"]
)
def test_the_back_ends_give_the_dequantised_models_logits(name):
    checkpoint, prompts = open_weights(FIXTURES / name), [list(range(16)), [3, 1, 4]]
    expected, reference = (
        all_logits(build(TorchKernels(torch.float32, torch.device("cpu")), it), prompts)
        for it in (dequantized(checkpoint), checkpoint)
    )
    torch.testing.assert_close(reference, expected, atol=1e-4, rtol=0)
    ours = all_logits(model := build(fastest_cpu_kernels(), checkpoint), prompts)
    assert (torch.cat(ours) - torch.cat(expected)).abs().median() < 0.03 * torch.cat(expected).std()
    assert all(map(torch.equal, all_logits(model, prompts, random.Random(0)), ours))


def test_a_last_block_may_be_short(tmp_path):
    def change(tensors, scheme):
        scheme["weight_block_size"] = [48, 64]
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            rows, columns = tensors[name.removesuffix("_scale_inv")].shape
            tensors[name] = 1.0 + torch.arange(-(-rows // 48))[:, None] + 10 * torch.arange(-(-columns // 64))

    weight = open_weights(edited(tmp_path, "fp8_tensor", change)).tensors["decoder.layers.0.mlp.linear_fc2.weight"]
    scales = weight.read(slice(47, 64), slice(48, 96)).scales
    assert scales[[0, -1]].tolist() == [[1, 11, 11], [2, 12, 12]]


def test_a_matrix_that_is_quantised_in_part_is_read_dequantised(tmp_path):
    def change(tensors, scheme):
        name = "model.layers.0.self_attn.k_proj.weight"
        tensors[name] = tensors[name].float() * tensors.pop(name + "_scale_inv")

    name = "decoder.layers.0.self_attention.linear_qkv.weight"
    ours, whole = (
        open_weights(it).tensors[name] for it in (edited(tmp_path, "fp8_tensor", change), FIXTURES / "fp8_tensor")
    )
    assert torch.equal(ours.read(slice(0, 40)), whole.read(slice(0, 40)).dequantize())


def test_unused_scales_are_named_once(caplog):
    with caplog.at_level(logging.INFO, "nemo_inference"):
        open_weights(FIXTURES / "compressed_fp8_tensor"), open_weights(FIXTURES / "compressed_int4")
    assert caplog.messages == ["the stored scales for activations or the KV cache are not used: input_scale"]


def weights_of(scheme):
    return scheme["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("fp8_tensor", lambda t, s: s.update(quant_method="hqq"), "quant_method 'hqq' is not supported, only awq"),
        ("fp8_tensor", lambda t, s: s.update(fmt="e5m2"), "fmt 'e5m2'"),
        ("fp8_tensor", lambda t, s: s.update(weight_block_size=[8, 8]), "8 x 8 weights is not supported"),
        ("fp8_tensor", lambda t, s: s.update(weight_block_size=[16, 16]), r"scale_inv is F32 of shape \[1, 1\]"),
        ("fp8_tensor", lambda t, s: s.clear(), "stored as F8_E4M3, but config.json has no quantization_config"),
        ("fp8_tensor", lambda t, s: t.pop(DOWN + "weight_scale_inv"), "lack .*down_proj.weight_scale_inv"),
        ("fp8_tensor", lambda t, s: t[DOWN + "weight_scale_inv"].fill_(torch.inf), "damaged: .* not finite"),
        ("fp8_tensor", lambda t, s: t[DOWN + "weight"].view(torch.uint8)[5, 5].fill_(255), "damaged: .* holds NaN"),
        ("fp8_tensor", lambda t, s: t.update({DOWN + "pre_quant_scale": torch.ones(96)}), "hold .*pre_quant_scale"),
        ("awq_experts", lambda t, s: s.update(version="GEMV"), "version 'gemv'"),
        ("awq_experts", lambda t, s: s.update(quant_method="gptq"), "qweight is I32 of shape"),
        ("awq_experts", lambda t, s: s.update(quant_method="fp8"), "belongs to AWQ or GPTQ"),
        ("awq_experts", lambda t, s: s.pop("group_size"), "lacks 'group_size'"),
        ("gptq_symmetric", lambda t, s: s.update(bits=3), "bits 3 is not supported, only 4, 8"),
        ("gptq_symmetric", lambda t, s: s.update(checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        ("gptq_symmetric", lambda t, s: t[DOWN + "g_idx"][0].fill_(1), "g_idx does not put 32 inputs in each group"),
        ("gptq_symmetric", lambda t, s: t[DOWN + "bias"].fill_(1), "hold .*down_proj.bias"),
        ("compressed_int4", lambda t, s: weights_of(s).update(num_bits=8), "weight_packed is I32 of shape"),
        ("compressed_int4", lambda t, s: weights_of(s).update(symmetric=False), "lack .*weight_zero_point"),
        ("compressed_int4", lambda t, s: s.update(transform_config={"u": 1}), "transform_config"),
        ("compressed_int4", lambda t, s: s.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        ("compressed_mxfp4", lambda t, s: t[DOWN + "weight_scale"].fill_(255), "not finite"),
        ("modelopt_nvfp4", lambda t, s: s.update(quant_algo="W4A8_AWQ"), "quant_algo 'W4A8_AWQ'"),
        ("modelopt_nvfp4", lambda t, s: t.pop(DOWN + "weight_scale_2"), "lack .*weight_scale_2"),
    ],
)
def test_an_unknown_scheme_or_a_damaged_file_is_refused_by_name(tmp_path, name, change, cause):
    with pytest.raises(StartupError, match=cause):
        checksum(open_weights(edited(tmp_path, name, change)), torch.float32)


def test_a_config_alone_gives_random_weights_in_its_scheme(tmp_path):
    shutil.copy(FIXTURES / "mxfp4_gpt_oss/config.json", tmp_path)
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    edit_json(tmp_path / "config.json", quantization_config=scheme)
    made_up, real = random_checkpoint(str(tmp_path)), open_weights(FIXTURES / "mxfp4_gpt_oss")
    assert len({WeightSizes(it).total(slots(it.architecture), 2) for it in (made_up, real)}) == 1
    assert WeightSizes(real).mean((it for it, _ in stored_forms(real)), 2) == 4.5 / 8


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The inputs of its attention's projection are no whole groups of 32."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 2, "num_hidden_layers": 1}
    return save_tiny(tmp_path_factory.mktemp("source"), "mixtral", dtype=torch.bfloat16, **sizes)


@pytest.mark.parametrize("choice", [Quantize.INT8, Quantize.INT4, Quantize.FP8])
def test_a_converted_model_has_the_bits_of_quantize(tmp_path, source, choice):
    convert(source, tmp_path / "out", quantize=choice)
    loaded, expected = open_checkpoint(str(tmp_path / "out")), quantize(open_checkpoint(source), choice)
    assert read_scheme(tmp_path / "out").forms[0].kind == choice
    saved = {slot.module for slot, _ in stored_forms(open_weights(tmp_path / "out"))}
    assert saved == {names.QKV, names.EXPERT_FC1, names.EXPERT_FC2, *[names.PROJECTION] * (choice != "int4")}
    for name, stored in expected.tensors.items():
        ours, theirs = loaded.tensors[name].read(), stored.read()
        torch.testing.assert_close(
            *(vars(it) | {"kind": None} if isinstance(it, Quantized) else it for it in (ours, theirs)), atol=0, rtol=0
        )
    with pytest.raises(StartupError, match="already quantised"):
        convert(str(tmp_path / "out"), tmp_path / "again", quantize=choice)
    with pytest.raises(StartupError, match="cannot hold quantised weights"):
        convert(source, tmp_path / "out.nemo", quantize=choice)


def test_a_quantised_model_is_converted_to_its_dequantised_values(tmp_path, source):
    convert(str(FIXTURES / "gptq_act_order"), tmp_path / "out", tokenizer=source)
    assert not read_scheme(tmp_path / "out").forms
    assert checksum(open_weights(tmp_path / "out"), torch.float16) == checksum(
        open_weights(FIXTURES / "gptq_act_order"), torch.float16
    )


def test_inspect_names_the_scheme_and_counts_its_memory(capsys, source):
    inspect(str(FIXTURES / "gptq_act_order"), source)
    lines = capsys.readouterr().out.splitlines()
    assert "Quantised   GPTQ (int4 in groups of 32)" in lines
    rows = [line.split() for line in lines if line.strip()[:1].isdigit()]
    assert [row[0] for row in rows] == ["1"]
    assert 26_624 * 5 / 8 < float(rows[0][1]) * 1024 - 2 * (16 + 3) * 64 + 52 < 26_624 * 6 / 8
