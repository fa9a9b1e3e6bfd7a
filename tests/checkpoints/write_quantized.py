"""Writes tiny quantised models with each format's own tool, and compares our weights with that tool's dequantisation.

`scripts/check_formats` installs the tools and runs this. With a folder as its argument, the models are kept there.
Each has an expected.json: a checksum of the tool's dequantised weights, and the dtype in which it gave them.
"""

import importlib
import importlib.util
import json
import shutil
import sys
import tempfile
import types
import zlib
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.huggingface.writer import write_huggingface
from nemo_inference.checkpoints.quantization import quantize
from nemo_inference.settings import Quantize
from tests.support import families
from tests.support.models import edit_json, save_tiny, tiny_config
from tests.support.quantized import checksum, open_weights

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16, "num_hidden_layers": 1}
LLAMA = SIZES | {"intermediate_size": 96}
EXPERTS = SIZES | {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_MOE = families.EXPERTS["qwen3_moe"] | EXPERTS | {"num_experts": 3}
GPT_OSS = SIZES | {"kind": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 64}
DEEPSEEK = (
    families.EXPERTS["deepseek_v3"]
    | EXPERTS
    | {"num_key_value_heads": 2, "first_k_dense_replace": 0, "n_routed_experts": 2, "n_group": 1, "topk_group": 1}
    | {"head_dim": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    | {"kv_lora_rank": 32, "q_lora_rank": 32}
)


def random_model(options, dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = tiny_config(**options, vocab_size=16, tie_word_embeddings=True)
    config.initializer_range, config.architectures = 0.15, [type(config).__name__.replace("Config", "ForCausalLM")]
    return transformers.AutoModelForCausalLM.from_config(config).to(dtype).eval()


def run(model):
    return model(torch.arange(16)[None]).logits


def saved(folder, options, dtype=torch.bfloat16, stacked=False):
    random_model(options, dtype).save_pretrained(folder, save_original_format=not stacked)
    return load_file(folder / "model.safetensors")


def replace_matrices(folder, weights, scheme, function):
    """`function` gives a matrix's stored tensors and their dequantisation."""
    stored, dense = {}, {}
    for name, weight in weights.items():
        if "proj" in name and "bias" not in name and (result := function(name, weight)):
            stored, dense[name] = stored | result[0], result[1]
        else:
            stored[name] = dense[name] = weight
    save_file({name: it.contiguous().clone() for name, it in stored.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=scheme)
    return dense


def without_its_init(module):
    """AutoAWQ's and AutoGPTQ's packages import every model, from an older transformers."""
    parts = module.split(".")
    if module in sys.modules:
        return sys.modules[module]
    root = Path(importlib.util.find_spec(parts[0]).origin).parent
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), types.ModuleType(parts[depth - 1]))
        package.__path__ = [str(root.joinpath(*parts[1:depth]))]
    return importlib.import_module(module)


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def group_parameters(weight, bits, size, symmetric):
    """Scales and zero points, [outputs, groups], with room for the packers, which do not clamp."""
    groups, top = weight.float().unflatten(1, (-1, size)), 2**bits - 1
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    if symmetric:
        return (torch.maximum(high, -low) / (top // 2)).half(), torch.full_like(low, top // 2 + 1).half()
    scales = (high - low) / (top - 2)
    return scales.half(), (-low / scales).ceil().clamp(min=1).half()


def awq(folder, options):
    gemm = without_its_init("awq.modules.linear.gemm")

    def pack(name, weight):
        scales, zeros = (it.t().contiguous() for it in group_parameters(weight, 4, 32, symmetric=False))
        layer = gemm.WQLinear_GEMM.from_linear(linear_of(weight), 4, 32, scales=scales, zeros=zeros)
        dense = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).t()
        return layer.state_dict(prefix=name.removesuffix("weight")), dense

    scheme = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    return replace_matrices(folder, saved(folder, options, torch.float16), scheme, pack)


def gptq(folder, bits, size, symmetric, act_order):
    quant_linear = without_its_init("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def pack(name, weight):
        outputs, inputs = weight.shape
        seed = zlib.crc32(name.split(".")[3].encode()) + inputs  # matrices with one input have one order
        order = (
            torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) if act_order else torch.arange(inputs)
        )
        group = inputs if size == -1 else size
        layer = quant_linear(bits, size, inputs, outputs, bias=True)
        layer.pack(
            linear_of(weight),
            *group_parameters(weight[:, order], bits, group, symmetric),
            (order.argsort() // group).int(),
        )
        stored = layer.state_dict(prefix=name.removesuffix("weight"))
        return stored, layer.float()(torch.eye(inputs)).t()

    scheme = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": symmetric, "desc_act": act_order}
    return replace_matrices(folder, saved(folder, LLAMA, torch.float16), scheme, pack)


def fp8(folder, options, block, stacked=False, scale_fmt="float"):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    scheme = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = types.SimpleNamespace(quantization_config=scheme)

    def pack(name, weight):
        stored = Fp8Quantize(quantizer).convert({name: weight})
        return stored, Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)

    return replace_matrices(folder, saved(folder, options, stacked=stacked), scheme.to_dict(), pack)


def mxfp4(folder):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(name, weight):
        if "experts" not in name:
            return None
        rows = weight.mT.contiguous()
        codes, scales = MXFP4QTensor.quantize(rows, 32)
        blocks, scales = codes._quantized_data.reshape(*rows.shape[:2], -1, 16), scales.reshape(*rows.shape[:2], -1)
        dense = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {name + "_blocks": blocks, name + "_scales": scales}, dense

    return replace_matrices(folder, saved(folder, GPT_OSS), {"quant_method": "mxfp4"}, pack)


def compressed_tensors(folder, preset, **changes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as tools
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, model = tools.preset_name_to_scheme(preset, ["Linear"]), random_model(LLAMA)
    scheme.weights = scheme.weights.model_copy(update=changes)
    tools.apply_quantization_config(
        model, tools.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    for layer in (it for it in model.modules() if hasattr(it, "weight_scale")):
        rows, columns = torch.atleast_2d(layer.weight_scale).shape
        low, high = (
            it(layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1)), (1, 3))
            for it in (torch.amin, torch.amax)
        )
        outer = None
        if hasattr(layer, "weight_global_scale"):
            outer = layer.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
        for name, value in zip(
            ("scale", "zero_point"), calculate_qparams(low, high, scheme.weights, outer), strict=True
        ):
            if (parameter := getattr(layer, "weight_" + name, None)) is not None:
                parameter.copy_(value.view(parameter.shape))
        for name, parameter in layer.named_parameters():
            if name.startswith("input_"):
                parameter.fill_("scale" in name)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    return {name: it for name, it in model.state_dict().items() if name.endswith(".weight") and "lm_head" not in name}


def model_optimizer(folder, preset, only_in_its_file=False):
    from modelopt.torch import quantization as tools
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = tools.quantize(random_model(LLAMA), getattr(tools, preset), run)
    export_hf_checkpoint(model, export_dir=folder)
    if only_in_its_file:  # as its older releases wrote it
        edit_json(folder / "config.json", quantization_config=None)
    stored = load_file(folder / "model.safetensors")
    dense = {name: it for name, it in stored.items() if name.endswith(".weight")}
    for name, codes in dense.items():
        if codes.dtype == torch.uint8:
            scales = {"scale": stored[name + "_scale"], "double_scale": stored[name + "_scale_2"]}
            tensor = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            dense[name] = tensor.dequantize(torch.float32, **scales, block_sizes={-1: 16})
        elif codes.dtype == torch.float8_e4m3fn:
            dense[name] = from_quantized_weight(codes, stored[name + "_scale"], "fp8", torch.float32)
    return dense


MAKERS = {
    "awq_experts": partial(awq, options=QWEN_MOE),
    "gptq_act_order": partial(gptq, bits=4, size=32, symmetric=False, act_order=True),
    "gptq_symmetric": partial(gptq, bits=4, size=32, symmetric=True, act_order=False),
    "gptq_int8_channel": partial(gptq, bits=8, size=-1, symmetric=False, act_order=False),
    "fp8_block_deepseek": partial(fp8, options=DEEPSEEK, block=(16, 32)),
    "fp8_block_stacked_ue8m0": partial(fp8, options=QWEN_MOE, block=(32, 32), stacked=True, scale_fmt="ue8m0"),
    "fp8_tensor": partial(fp8, options=LLAMA, block=None),
    "mxfp4_gpt_oss": mxfp4,
    "compressed_int4": partial(compressed_tensors, preset="W4A16", group_size=32),
    "compressed_int4_asymmetric": partial(compressed_tensors, preset="W4A16_ASYM", group_size=32),
    "compressed_int8_packed": partial(compressed_tensors, preset="W8A16", group_size=32),
    "compressed_int8": partial(compressed_tensors, preset="W8A8"),
    "compressed_fp8_tensor": partial(compressed_tensors, preset="FP8"),
    "compressed_fp8_channel": partial(compressed_tensors, preset="FP8_DYNAMIC"),
    "compressed_fp8_block": partial(compressed_tensors, preset="FP8_BLOCK", block_structure=[32, 32]),
    "compressed_nvfp4": partial(compressed_tensors, preset="NVFP4"),
    "compressed_mxfp4": partial(compressed_tensors, preset="MXFP4A16"),
    "compressed_mxfp8": partial(compressed_tensors, preset="MXFP8"),
    "modelopt_fp8": partial(model_optimizer, preset="FP8_DEFAULT_CFG", only_in_its_file=True),
    "modelopt_nvfp4": partial(model_optimizer, preset="NVFP4_DEFAULT_CFG"),
}


def check_reading(name, folder, scratch):
    dense = MAKERS[name](folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    dtype = next(it.dtype for key, it in dense.items() if "down_proj" in key and "bias" not in key)
    shutil.copy(folder / "config.json", scratch)
    edit_json(scratch / "config.json", quantization_config=None)
    save_file({key: it.contiguous().clone() for key, it in dense.items()}, scratch / "model.safetensors")
    expected = checksum(open_weights(scratch), dtype)
    (folder / "expected.json").write_text(
        json.dumps({"dtype": str(dtype).removeprefix("torch."), "sha256": expected}) + "\n"
    )
    return checksum(open_weights(folder), dtype) == expected


def check_writing(choice, scratch):
    """transformers, with compressed-tensors, reads what `convert --quantize` writes."""
    source = open_checkpoint(save_tiny(scratch / "source", hidden_size=64, head_dim=16))
    write_huggingface(source, scratch / choice, choice)
    options = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(scratch / choice, quantization_config=options)
    ours = quantize(source, choice).tensors["decoder.layers.1.mlp.linear_fc1.weight"].read().dequantize()
    mlp = model.model.layers[1].mlp
    return torch.equal(ours, torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])) and bool(
        run(model).isfinite().all()
    )


@torch.no_grad()
def main():
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(sys.argv[1] if sys.argv[1:] else scratch)
        for choice in Quantize.INT8, Quantize.INT4, Quantize.FP8:
            results[f"convert --quantize {choice}"] = check_writing(choice, Path(scratch))
        for name in MAKERS:
            results[name] = check_reading(name, root / name, Path(scratch))
    for name, is_equal in results.items():
        print(f"{name:<30}{'equal' if is_equal else 'DIFFERENT'}")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
