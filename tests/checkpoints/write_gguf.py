"""Writes tests/fixtures/gguf with llama.cpp's converter. Its README gives the command."""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.layout import slots
from tests.support import families, models

FOLDER = Path(__file__).parents[1] / "fixtures/gguf"
_SMALL = {"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 2, "num_key_value_heads": 1}
_LLAMA3 = models.FAMILIES["llama 3"]["rope_parameters"]
_ALL = families.ALL | models.FAMILIES
_NAMES = "granite granitemoe olmo2 smollm3 ministral3 mixtral qwen3_moe gpt_oss phi3 nemotron"
MODELS = {name: _ALL[name] for name in _NAMES.split()} | {
    "llama3.1": {"rope_parameters": _LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 8192}},
    "llama-other-divisors": {"rope_parameters": _LLAMA3, "attention_bias": True, "mlp_bias": True},
    "qwen2": _ALL["qwen2"] | {"spare_rows": 1},  # for the token that its tokenizer class adds
    "qwen2_moe": _ALL["qwen2_moe"] | {"mlp_only_layers": []},
    "qwen3": _ALL["qwen3 with yarn"],
    "gemma": {"kind": "gemma"},
    "gemma2": _ALL["gemma2"] | {"query_pre_attn_scalar": 12},
    "gemma3": _ALL["gemma3"] | {"query_pre_attn_scalar": 12, "num_hidden_layers": 6, "layer_types": None},
    "pythia": _ALL["pythia"],
    "starcoder2": {"kind": "starcoder2", "sliding_window": 4096},
    "gpt2": {"kind": "gpt2", "n_embd": 24, "n_head": 2, "n_positions": 32, "n_ctx": 32},
}
# Runs in llama.cpp's environment. The converter knows only published tokenizers, so it is told what ours is.
_CONVERT = """
import json, sys
from pathlib import Path
sys.path[:0] = sys.argv[1], sys.argv[1] + "/gguf-py"
import conversion, gguf
conversion.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
for folder in Path(sys.argv[2]).iterdir():
    base = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    class Model(base):
        model_arch, set_vocab = base.model_arch, conversion.TextModel._set_vocab_gpt2
    model = Model(folder, gguf.LlamaFileType.MOSTLY_BF16, Path(sys.argv[3], folder.name + ".gguf"), eager=True)
    if folder.name == "pythia":  # it reads transformers 4's key
        model.hparams["rotary_pct"] = model.rope_parameters["partial_rotary_factor"]
    model.write()
"""


def checksum(checkpoint):
    digest = hashlib.sha256()
    for slot in slots(checkpoint.architecture):
        digest.update(checkpoint.tensors[slot.name].read().float().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    python, source = sys.argv[1:]
    expected, tokenizer = {}, models.byte_level_tokenizer()
    with tempfile.TemporaryDirectory() as scratch:
        for name, options in MODELS.items():
            sizes = {} if name == "gpt2" else _SMALL | {"num_key_value_heads": None if name == "pythia" else 1}
            folder = models.save_tiny(Path(scratch, name), tokenizer=tokenizer, dtype=torch.bfloat16, **options | sizes)
            config = json.loads(Path(folder, "config.json").read_text())
            expected[name] = {"config": config, "weights": checksum(open_checkpoint(folder))}
        subprocess.run([python, "-c", _CONVERT, source, scratch, FOLDER], check=True)
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in expected.items())
    (FOLDER / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
