"""Writes checkpoints in NeMo's formats with torch's own savers, sharing no code with the readers."""

import itertools
import json
import re
import shutil
import tarfile
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.errors import StartupError
from tests.checkpoints.recordings import fixture

LAYERS, WIDTH, MLP, ROWS, IDS = 4, 16, 24, 512, 490
CONFIG = {
    "num_layers": LAYERS,
    "hidden_size": WIDTH,
    "ffn_hidden_size": MLP,
    "num_attention_heads": 4,
    "encoder_seq_length": 32,
    "max_position_embeddings": 32,
    "activation": "fast-swiglu",
    "tokenizer": {"library": "sentencepiece", "model": "nemo:tokenizer.model"},
}
_LAYER = {
    "input_layernorm": (WIDTH,),
    "self_attention.linear_qkv": (3 * WIDTH, WIDTH),
    "self_attention.linear_proj": (WIDTH, WIDTH),
    "pre_mlp_layernorm": (WIDTH,),
    "mlp.linear_fc1": (2 * MLP, WIDTH),
    "mlp.linear_fc2": (WIDTH, MLP),
}
_LEGACY = {
    "decoder": "encoder",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
}
_FUSED = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def random_weights(dtype=torch.float32, tied=True):
    """Whole tensors for CONFIG, under Megatron's local names."""
    shapes = {"embedding.word_embeddings.weight": (ROWS, WIDTH), "embedding.position_embeddings.weight": (32, WIDTH)}
    modules = {f"decoder.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in _LAYER.items()}
    for name, shape in (modules | {"decoder.final_layernorm": (WIDTH,)}).items():
        shapes |= {name + ".weight": shape, name + ".bias": shape[:1]}
    shapes |= {} if tied else {"output_layer.weight": (ROWS, WIDTH)}
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}


def sentencepiece_model():
    with tarfile.open(fixture("mcore_llama_torch_dist")) as archive:
        return archive.extractfile(next(name for name in archive.getnames() if name.endswith(".model"))).read()


def start(folder, **changes):
    """An unpacked archive with its config and tokenizer, and no weights yet."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model_config.yaml").write_text(yaml.safe_dump(CONFIG | changes))
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return folder


def edit_yaml(path, *keys, **changes):
    values = inner = yaml.safe_load(path.read_text())
    for key in keys:
        inner = inner[key]
    inner.update(changes)
    path.write_text(yaml.safe_dump(values))


def _renamed(name, table):
    for ours, theirs in table.items():
        name = name.replace(ours, theirs)
    return name


def _shard(name, tensor, rank, ranks):
    if "linear_fc1" in name:
        return torch.cat([half.chunk(ranks)[rank] for half in tensor.chunk(2)])
    if re.search("linear_qkv|word_embeddings|output_layer", name):
        return tensor.chunk(ranks)[rank]  # a view, as is the next, so offsets and strides are saved too
    return tensor.chunk(ranks, 1)[rank] if re.search(r"(proj|fc2)\.weight", name) else tensor


def rank_state(weights, rank=0, ranks=1, stage=0, stages=1, legacy=True, fast=True, prefix="model."):
    state, each, is_last = {}, LAYERS // stages, stage == stages - 1
    for name, whole in weights.items():
        tensor = _shard(name, whole, rank, ranks)
        if layer := re.search(r"layers\.(\d+)", name):
            if int(layer[1]) // each != stage:
                continue
            name = name.replace(layer[0], f"layers.{int(layer[1]) % each}")
        elif not (stage == 0 if name.startswith("embedding") else is_last):
            if is_last and "word_embeddings" in name and "output_layer.weight" not in weights:
                state[prefix + ("word_embeddings.weight" if legacy else "output_layer.weight")] = tensor
            continue
        name = prefix + ("language_model." + _renamed(name, _LEGACY) if legacy else _renamed(name, _FUSED))
        if "h_to_4h" in name and not fast:
            tensor, state[name.replace("h_to_4h", "h_to_4h_2")] = tensor.chunk(2)
        state[name] = tensor
    return state


def save_ranks(folder, weights, ranks=1, stages=1, name="model_weights.ckpt", wrap=lambda state: state, **options):
    for rank, stage in itertools.product(range(ranks), range(stages)):
        place = f"tp_rank_{rank:02}_pp_rank_{stage:03}" if stages > 1 else f"mp_rank_{rank:02}" if ranks > 1 else ""
        (folder / place).mkdir(parents=True, exist_ok=True)
        torch.save(wrap(rank_state(weights, rank, ranks, stage, stages, **options)), folder / place / name)
    return folder


def stacked(weights, prefix="model."):
    state = {}
    for name, tensor in weights.items():
        if "layers.0." in name:
            tensor = torch.stack([weights[name.replace(".0.", f".{n}.")] for n in range(LAYERS)])
            state[prefix + _renamed(name.replace(".0.", "."), _FUSED)] = tensor
        elif "layers." not in name:
            state[prefix + name] = tensor
    return state


def save_torch_dist(folder, state, common=None):
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False), no_dist=True)
    return _finish(folder, "torch_dist", common)


def save_zarr(folder, state, common=None):
    """Two chunks along every axis."""
    dtypes = {torch.float32: "<f4", torch.float16: "<f2", torch.bfloat16: "bfloat16", torch.int64: "<i8"}
    for name, tensor in state.items():
        (folder / name).mkdir(parents=True)
        chunks = [size // 2 for size in tensor.shape]
        header = {"shape": tensor.shape, "chunks": chunks, "dtype": dtypes[tensor.dtype], "order": "C"}
        (folder / name / ".zarray").write_text(json.dumps(header | {"compressor": None, "filters": None}))
        for index in itertools.product(range(2), repeat=tensor.dim()):
            chunk = tensor[tuple(slice(n * size, (n + 1) * size) for n, size in zip(index, chunks, strict=True))]
            data = chunk.contiguous().view(torch.uint8).numpy().tobytes()
            (folder / name / ".".join(map(str, index))).write_bytes(data)
    return _finish(folder, "zarr", common)


def _finish(folder, backend, common):
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": backend}))
    torch.save(common or {}, folder / "common.pt")
    return folder


def pack(folder, mode="w", prefix="./"):
    path = folder.with_suffix(".nemo")
    with tarfile.open(path, mode) as archive:
        for entry in sorted(folder.iterdir()):
            archive.add(entry, prefix + entry.name)
    return path


def copy_of(name, folder):
    return shutil.copytree(fixture(name), folder / name, copy_function=shutil.copyfile)


def read_all(checkpoint):
    return {name: stored.read() for name, stored in checkpoint.tensors.items()}


def assert_holds(model, weights, **options):
    """Every tensor has the same bits, without the rows of padded ids."""
    checkpoint = open_checkpoint(str(model), **options)
    expected = {name: tensor[:IDS] for name, tensor in weights.items()}
    torch.testing.assert_close(read_all(checkpoint), expected, rtol=0, atol=0)
    return checkpoint


def refusal(model, **options):
    with pytest.raises(StartupError) as caught:
        read_all(open_checkpoint(str(model), **options))
    assert "\n" not in str(caught.value)
    return str(caught.value)
