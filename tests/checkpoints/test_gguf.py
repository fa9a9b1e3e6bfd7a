"""GGUF files: those of llama.cpp's converter, and quantised or damaged ones from the gguf package's writer."""

import json
import random
import struct
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.adapters.formats import open_adapter
from nemo_inference.checkpoints.fingerprint import weights_fingerprint
from nemo_inference.checkpoints.formats import open_checkpoint, read_config
from nemo_inference.checkpoints.gguf import blocks
from nemo_inference.checkpoints.gguf.files import read_contents
from nemo_inference.checkpoints.gguf.tokenizer import end_ids, read_tokenizer
from nemo_inference.checkpoints.huggingface.config import model_config
from nemo_inference.checkpoints.huggingface.writer import write_huggingface
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.nemo.writer import write_nemo
from nemo_inference.errors import StartupError
from nemo_inference.model.shard import Shard
from nemo_inference.storage.quantized import Quantized, plain
from nemo_inference.tokenization.chat import Conversation
from nemo_inference.tokenization.tokenizer import Tokenizer
from tests.checkpoints.builders import refusal
from tests.checkpoints.write_gguf import FOLDER, checksum
from tests.support import models
from tests.support.servers import in_process

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
LLAMA = FOLDER / "llama3.1.gguf"
TEXTS = ["the quick fox, café 東京!", "  two  spaces\n\tand 12345 🙂", "a</s> dog<s>"]
Type = gguf.GGMLQuantizationType
_FLOAT16_AT = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "MXFP4": ()}


def random_blocks(type, *shape):
    """Random bytes, but for scales of a usual size."""
    rng, (values, size) = np.random.default_rng(sum(shape)), gguf.GGML_QUANT_SIZES[Type[type]]
    if type in blocks.PLAIN:
        return gguf.quantize(rng.standard_normal(shape, np.float32), Type[type])
    data = rng.integers(0, 256, (np.prod(shape) // values, size), np.uint8)
    for start in _FLOAT16_AT.get(type, (0,)):
        scales = rng.uniform(1, 4, (len(data), 1)) * rng.choice([-2e-5, 2e-5], (len(data), 1))
        data[:, start : start + 2] = scales.astype(np.float16).view(np.uint8)
    if type == "MXFP4":
        data[:, 0] = rng.integers(118, 124, len(data))
    return data.reshape(*shape[:-1], -1)


def write(path, metadata, tensors, **options):
    """`tensors` has each one's type and data. A key or a tensor whose value is None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (type, data) in ((name, it) for name, it in tensors.items() if it):
        writer.add_tensor(name, data, raw_dtype=Type[type])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return str(path)


def edited(path, metadata=(), tensors=(), **options):
    stored = {it.name: (it.tensor_type.name, np.array(it.data)) for it in gguf.GGUFReader(LLAMA).tensors}
    return write(path, read_contents([LLAMA]).metadata | dict(metadata), stored | dict(tensors), **options)


def with_first_scale(path, folder, high_byte):
    """A copy, in which the embedding's first float16 differs."""
    data = np.fromfile(path, np.uint8)
    data[read_contents([Path(path)]).tensors["token_embd.weight"].span.start + 1] = high_byte
    data.tofile(folder / "m.gguf")
    return str(folder / "m.gguf")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A mixture of experts with the types of a Q4_K_M file, and its dequantised twin."""
    sizes = {"block_count": 1, "embedding_length": 256, "feed_forward_length": 256, "context_length": 64}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {key: it for key, it in read_contents([LLAMA]).metadata.items() if not key.startswith("llama.")}
    metadata |= {f"llama.{key}": it for key, it in (sizes | {"expert_count": 2, "expert_used_count": 2}).items()}
    layer = {"attn_q": ("Q4_K", 256, 256), "attn_k": ("Q5_0", 128, 256), "attn_v": ("Q6_K", 128, 256)}
    layer |= {"attn_output": ("Q5_K", 256, 256), "attn_norm": ("F32", 256), "ffn_norm": ("F32", 256)}
    layer |= {"ffn_gate_inp": ("F32", 2, 256), "ffn_down_exps": ("Q4_K", 2, 256, 256)}
    layer |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), ("MXFP4", 2, 256, 256))
    forms = {f"blk.0.{name}": it for name, it in layer.items()}
    forms |= {"token_embd": ("Q8_0", 320, 256), "output_norm": ("F32", 256)}
    tensors = {f"{name}.weight": (form[0], random_blocks(*form)) for name, form in forms.items()}
    twin = {name: ("F32", gguf.dequantize(data, Type[type])) for name, (type, data) in tensors.items()}
    folder = tmp_path_factory.mktemp("gguf")
    return write(folder / "mixed.gguf", metadata, tensors), write(folder / "twin.gguf", metadata, twin)


@pytest.mark.parametrize("name", EXPECTED)
def test_llama_cpps_conversion_has_the_architecture_and_weights_of_its_hugging_face_folder(name, caplog):
    checkpoint = open_checkpoint(str(FOLDER / f"{name}.gguf"))
    found, expected = checkpoint.architecture, model_config(EXPECTED[name]["config"]).architecture
    if name == "llama-other-divisors":  # the converter computed them, and rounded otherwise
        mine, theirs = (shape.first_attention.rotary for shape in (found, expected))
        assert mine.frequencies == pytest.approx(theirs.frequencies, rel=1e-6)
        layer = replace(
            found.layers[0],
            attention=replace(found.first_attention, rotary=replace(mine, frequencies=theirs.frequencies)),
        )
        found = replace(found, layers=(layer, layer))
    assert found.differences(expected) == []
    assert (checksum(checkpoint), checkpoint.dtype) == (EXPECTED[name]["weights"], torch.bfloat16)
    assert "not used" not in caplog.text


@pytest.mark.parametrize("type", [*blocks.PLAIN, *blocks.QUANTIZED])
def test_every_type_has_the_values_of_the_gguf_packages_dequantisation(type, monkeypatch):
    monkeypatch.setattr(blocks, "_CODES_AT_ONCE", 1024)
    data = random_blocks(type, 5, 512)
    matrix = blocks.decode(type, data.view(np.uint8))
    assert np.array_equal(plain(matrix).float().numpy(), gguf.dequantize(data, Type[type]))
    if type in blocks.QUANTIZED:
        low, high = {"int4": (-8, 7), "int6": (-32, 31), "int8": (-128, 127), "fp4": (0, 15)}[matrix.kind]
        assert low <= matrix.codes.min() < matrix.codes.max() <= high


@pytest.mark.parametrize("ranks", [1, 4])
def test_every_rank_gets_its_part_of_each_matrix_exactly_and_still_quantised(mixed, ranks):
    checkpoints = [open_checkpoint(path) for path in mixed]
    for rank in range(ranks):
        ours, twin = (Shard(checkpoint, rank, ranks) for checkpoint in checkpoints)
        for slot in slots(ours.architecture):
            found, expected = (it.read(slot.name.removesuffix(".weight")).weight for it in (ours, twin))
            assert isinstance(found, Quantized) == (bool(slot.columns) and slot.module != names.ROUTER)
            assert torch.equal(plain(found), expected)


def test_a_quantised_file_is_described_and_fingerprinted_by_its_values(mixed, tmp_path):
    checkpoint, twin = map(open_checkpoint, mixed)
    assert checkpoint.format.startswith("GGUF llama: 39.0% MXFP4, 29.2% Q4_K, 12.2% Q8_0")
    assert (checkpoint.dtype, twin.dtype, twin.quantization) == (torch.bfloat16, torch.float32, "")
    other = open_checkpoint(with_first_scale(mixed[0], tmp_path, 0x10))
    assert (
        weights_fingerprint(open_checkpoint(mixed[0])) == weights_fingerprint(checkpoint) != weights_fingerprint(other)
    )
    assert read_config(mixed[0])["hidden_size"] == 256


def test_a_quantised_file_serves_the_log_probabilities_of_its_dequantised_twin(mixed):
    found = []
    for path in mixed:
        with in_process(path, dtype="float32") as server:
            reply = server.generate(list(range(3, 20)), tokens_to_generate=1, all_probs=True, greedy=True)
            found.append(torch.tensor(reply["full_logprob"][0]))
    assert (found[0] - found[1]).abs().mean() < 0.03 * found[1].std()  # a CPU rounds the activations too


@pytest.mark.parametrize(("output", "writer"), [("folder", write_huggingface), ("model.nemo", write_nemo)])
def test_convert_keeps_the_weights_the_tokenizer_and_the_template(tmp_path, output, writer):
    writer(checkpoint := open_checkpoint(str(LLAMA)), tmp_path / output)
    written = open_checkpoint(str(tmp_path / output))
    assert weights_fingerprint(written) == weights_fingerprint(checkpoint)
    assert list(map(written.tokenizer.encode, TEXTS)) == list(map(checkpoint.tokenizer.encode, TEXTS))
    assert (written.chat_template.text, written.eos_ids) == (models.TEMPLATE, {2})


def test_a_file_takes_an_adapter_with_the_names_of_its_own_family(tmp_path):
    checkpoint = open_checkpoint(str(FOLDER / "phi3.gguf"))
    outputs, inputs = next(it.shape for it in slots(checkpoint.architecture) if it.module == names.QKV)
    prefix = "base_model.model.model.layers.0.self_attn.qkv_proj.lora_"
    terms = {prefix + "A.weight": torch.ones(2, inputs), prefix + "B.weight": torch.ones(outputs, 2)}
    save_file(terms, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert [*open_adapter(str(tmp_path), checkpoint)] == [names.layer_prefix(0) + names.QKV]


def test_a_byte_level_tokenizer_and_its_template_are_the_folders():
    checkpoint, original = open_checkpoint(str(LLAMA)), models.byte_level_tokenizer()
    for text in TEXTS:
        assert (ids := checkpoint.tokenizer.encode(text, True)) == original.encode(text)
        assert checkpoint.tokenizer.decode(ids, special_tokens=True) == text
    messages = [{"role": "user", "content": TEXTS[0]}]
    expected = original.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert checkpoint.chat_template.encode(Conversation(messages)) == expected


def test_a_sentencepiece_tokenizer_merges_by_score_adds_bos_and_leaves_out_padding():
    original = Tokenizer(models.sentencepiece_tokenizer())
    pieces = [*map(original.spelling, range(original.size)), "<|im_end|>", "<think>", "[PAD343]"]
    keys = {"model": "llama", "tokens": pieces, "scores": [-float(id) for id in range(len(pieces))]}
    keys |= {"token_type": [2, 3, 3] + [6] * 256 + [1] * (original.size - 259) + [3, 4, 5], "bos_token_id": 1}
    tokenizer = read_tokenizer(metadata := {f"tokenizer.ggml.{key}": it for key, it in keys.items()})
    for text in TEXTS[0], "dog\n12345 🙂":
        assert (ids := tokenizer.encode(text, True)) == original.encode(text, True)
        assert tokenizer.decode(ids) == text
    assert tokenizer.encode("<think><|im_end|>") == [342, 341]
    assert (tokenizer.size, tokenizer.decode([342, 341]), end_ids(metadata, tokenizer)) == (343, "<think>", {2, 341})


def test_end_tokens_named_templates_and_sampling_defaults_are_read_and_unused_keys_are_named(tmp_path, caplog):
    keys = {"tokenizer.ggml.eot_token_id": 9, "tokenizer.chat_template.tool_use": "T", "general.sampling.temp": 0.6}
    checkpoint = open_checkpoint(edited(tmp_path / "m.gguf", keys | {"llama.attention.clamp_kqv": 8.0}))
    assert (checkpoint.eos_ids, checkpoint.generation_config) == ({2, 9}, {"temperature": 0.6})
    assert checkpoint.tokenizer.source.chat_template == {"default": models.TEMPLATE, "tool_use": "T"}
    assert "not used: llama.attention.clamp_kqv" in caplog.text


def test_an_unknown_tokenizer_is_refused_unless_another_is_named(tmp_path):
    path = edited(tmp_path / "m.gguf", {"tokenizer.ggml.pre": "viking"})
    assert "the pre-tokenizer 'viking' is not supported" in refusal(path)
    models.byte_level_tokenizer().save_pretrained(tmp_path / "tokenizer")
    assert open_checkpoint(path, str(tmp_path / "tokenizer")).tokenizer.size == 311


def test_a_split_model_opens_by_any_part_and_needs_them_all(tmp_path):
    edited(tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert checksum(open_checkpoint(str(second))) == EXPECTED["llama3.1"]["weights"]
    assert "split.count 3, which its name does not fit" in refusal(first.rename(tmp_path / "m.gguf"))
    assert f"there is no file {first}" in refusal(third)


@pytest.mark.parametrize(
    ("metadata", "tensors", "named"),
    [
        ({"general.architecture": "rwkv7"}, {}, "the architecture 'rwkv7' is not supported"),
        ({"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        ({"llama.attention.causal": False}, {}, "an embedding or ranking model"),
        ({"llama.block_count": None}, {}, "the metadata lacks llama.block_count"),
        ({"llama.block_count": 1}, {}, "the weights hold blk.1."),
        ({"llama.block_count": 10**9}, {}, "from 1 to 10,000 layers"),
        (
            {"llama.feed_forward_length": 21},
            {},
            "ffn_gate.weight has the shape [20, 24]; the metadata implies [21, 24]",
        ),
        ({"tokenizer.ggml.merges": None}, {}, "the metadata lacks tokenizer.ggml.merges"),
        ({}, {"blk.1.attn_v.weight": None}, "the weights lack blk.1.attn_v.weight"),
        ({}, {"output.weight": ("Q2_K", np.zeros((1, 84), np.uint8))}, "output.weight has the type Q2_K, which is not"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused_by_name(tmp_path, metadata, tensors, named):
    assert named in refusal(edited(tmp_path / "m.gguf", metadata, tensors))


def test_a_damaged_file_gets_one_line_that_names_it(tmp_path):
    path, data = tmp_path / "m.gguf", LLAMA.read_bytes()
    count = data.index(b"tokenizer.ggml.token_type") + len("tokenizer.ggml.token_type") + 8
    for damaged, named in [
        *((data[:size], "cut off") for size in (30, 3000, len(data) - 100)),
        (data[:count] + struct.pack("<Q", 2**60) + data[count + 8 :], "cut off or damaged"),
        (b"", "not a GGUF file"),
        (b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (b"version https://git-lfs", "Git LFS pointer"),
    ]:
        path.write_bytes(damaged)
        assert named in (message := refusal(path))
        assert str(path) in message
    rng = random.Random(0)
    for place in rng.sample(range(1200), 15):
        path.write_bytes(data[:place] + b"\xff" + data[place + 1 :])
        try:
            open_checkpoint(str(path))
        except StartupError as error:
            assert str(path) in str(error)  # noqa: PT017 (some bytes may change harmlessly)


def test_a_scale_that_is_not_finite_is_refused_as_it_is_read(tmp_path, mixed):
    checkpoint = open_checkpoint(with_first_scale(mixed[0], tmp_path, 0x7C))
    with pytest.raises(StartupError, match=r"damaged: a scale of token_embd\.weight is not finite"):
        checkpoint.tensors[names.WORDS + ".weight"].read()
