"""What peft's folders may not hold, and NeMo's layouts, each written here from an adapter that peft saved."""

import json
import shutil
import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file, save_file

from nemo_inference.checkpoints.adapters import nemo
from nemo_inference.checkpoints.adapters.formats import base_of, checksum, open_adapter
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.layout import slots
from nemo_inference.errors import IsAdapterError, StartupError
from nemo_inference.storage.chunks import Chunk, ChunkedTensor
from tests.support.adapters import save_adapter
from tests.support.models import edit_json

QUERY = "base_model.model.model.layers.0.self_attn.q_proj."
FUSED = {  # Megatron's module: NeMo 1's name for its adapter
    "self_attention.linear_qkv": "self_attention.adapter_layer.lora_kqv_adapter",
    "self_attention.linear_proj": "self_attention.adapter_layer.lora_dense_attention_adapter",
    "mlp.linear_fc1": "mlp.adapter_layer.lora_hto4h_adapter",
    "mlp.linear_fc2": "mlp.adapter_layer.lora_4htoh_adapter",
}
UNFUSED = {
    **{f"self_attn.{it}_proj": f"self_attention.adapter_layer.lora_unfused_kqv_adapter.{it}_adapter" for it in "qkv"},
    **{f"mlp.{it}_proj": f"mlp.adapter_layer.lora_unfused_hto4h_adapter.{it}_adapter" for it in ("gate", "up")},
    "self_attn.o_proj": FUSED["self_attention.linear_proj"],
    "mlp.down_proj": FUSED["mlp.linear_fc2"],
}


@pytest.fixture(scope="module")
def base(tiny_model):
    return open_checkpoint(tiny_model)


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    save_adapter(folder := tmp_path_factory.mktemp("adapter"), tiny_model)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa_niter_4"},
        {"alora_invocation_tokens": [5]},
        {"lora_alpha": "much"},
        {"alpha_pattern": {"(": 1}},
    ],
)
def test_an_option_that_is_not_plain_lora_is_refused_by_name(base, folder, change):
    edit_json(folder / "adapter_config.json", **change)
    with pytest.raises(StartupError, match=f"the adapter {folder}: .*{next(iter(change))}"):
        open_adapter(str(folder), base)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({QUERY + "lora_B.weight": None}, "lacks model.layers.0.self_attn.q_proj.lora_B"),
        ({QUERY + "lora_A.weight": None}, "holds .*q_proj.lora_B.weight, which is not LoRA"),
        ({QUERY + "lora_A.weight": torch.ones(4, 50)}, r"\[4, 50\] and \[48, 4\]; the model needs \[r, 48\]"),
        ({QUERY + "lora_A.weight": torch.tensor(1.0)}, "q_proj has the shapes"),
        ({QUERY + "lora_B.weight": torch.full((48, 4), torch.nan)}, "q_proj holds NaN"),
        ({QUERY.replace("0", "2") + "lora_A.weight": torch.ones(4, 48)}, "holds model.layers.2"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 311)}, "lora_embedding_A"),
        ({"base_model.model.lm_head.weight": torch.ones(311, 48)}, "lm_head.weight is not the base model's"),
    ],
)
def test_tensors_that_do_not_fit_the_base_are_refused_by_name(base, folder, change, message):
    tensors = load_file(file := folder / "adapter_model.safetensors") | change
    save_file({name: it.clone() for name, it in tensors.items() if it is not None}, file)
    with pytest.raises(StartupError, match=message):
        open_adapter(str(folder), base)


def test_pickled_weights_are_read_too_and_a_model_is_not_an_adapter(base, original, folder, tiny_model):
    torch.save(load_file(file := folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    file.unlink()
    assert checksum(open_adapter(str(folder), base)) == checksum(open_adapter(str(original), base))
    with pytest.raises(StartupError, match=r"has no adapter_config\.json"):
        open_adapter(tiny_model, base)


def assert_same_changes(found, expected):
    assert found.keys() == expected.keys()
    for name, (down, up) in found.items():
        torch.testing.assert_close(up @ down, expected[name].up @ expected[name].down)


def save_archive(folder, terms, ranks, stages, scheme="lora", **tuning):
    """`terms` has, for each layer and name, the whole `linear_in` and `linear_out`."""
    for stage in range(stages):
        for rank in range(ranks):
            state = {}
            for (layer, name), (down, up) in terms.items():
                if layer * stages // 2 == stage:
                    prefix = f"model.decoder.layers.{layer % (2 // stages)}.{name}.linear_"
                    state[prefix + "in.weight"] = down.chunk(ranks, int("dense" in name or "4htoh" in name))[rank]
                    halves = up.chunk(2 if name.endswith("lora_hto4h_adapter") else 1)
                    state[prefix + "out.weight"] = torch.cat([half.chunk(ranks)[rank] for half in halves])
            place = f"tp_rank_{rank:02}_pp_rank_{stage:03}" if stages > 1 else f"mp_rank_{rank:02}" * (ranks > 1)
            (folder / place).mkdir(parents=True, exist_ok=True)
            torch.save({name: it.clone() for name, it in state.items()}, folder / place / "model_weights.ckpt")
    sizes = {"num_layers": 2, "hidden_size": 48, "num_attention_heads": 4, "tensor_model_parallel_size": ranks}
    peft = {"peft": {"peft_scheme": scheme, "lora_tuning": tuning}, "restore_from_path": "/models/base.nemo"}
    (folder / "model_config.yaml").write_text(yaml.safe_dump(sizes | peft))
    with tarfile.open(path := f"{folder}.nemo", "w") as archive:
        archive.add(folder, ".")
    return path


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (2, 1), (2, 2)])
def test_a_nemo_1_archive_is_joined_from_its_ranks_and_stages(base, original, tmp_path, ranks, stages):
    expected, stored = open_adapter(str(original), base), load_file(original / "adapter_model.safetensors")
    fused = {(n, name): expected[f"decoder.layers.{n}.{module}"] for n in (0, 1) for module, name in FUSED.items()}
    assert_same_changes(open_adapter(save_archive(tmp_path / "fused", fused, ranks, stages), base), expected)
    unfused = {
        (n, name): [stored[f"base_model.model.model.layers.{n}.{module}.lora_{it}.weight"] for it in "AB"]
        for n in (0, 1)
        for module, name in UNFUSED.items()
    }
    path = save_archive(tmp_path / "unfused", unfused, ranks, stages, alpha=6)
    assert_same_changes(open_adapter(path, base), expected)
    assert base_of(path).model == "/models/base.nemo"
    with pytest.raises(IsAdapterError):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("options", "message"), [({"scheme": "ptuning"}, "ptuning"), ({"weight_tying": True}, "tying")]
)
def test_nemo_1_s_other_schemes_are_refused_by_name(base, tmp_path, options, message):
    with pytest.raises(StartupError, match=message):
        open_adapter(save_archive(tmp_path / "other", {}, 1, 1, **options), base)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_nemo_2_folder_has_its_layers_stacked(base, original, tmp_path):
    expected, state = open_adapter(str(original), base), {}
    for module in FUSED:
        downs, ups = zip(*(expected[f"decoder.layers.{n}.{module}"] for n in (0, 1)), strict=True)
        state[f"module.decoder.layers.{module}.adapter.linear_in.weight"] = torch.stack(downs)
        state[f"module.decoder.layers.{module}.adapter.linear_out.weight"] = torch.stack(ups) * len(downs[0]) / 32
    dcp.save(state, checkpoint_id=tmp_path / "weights", no_dist=True)
    (tmp_path / "weights/metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    (tmp_path / "weights/adapter_metadata.json").write_text(json.dumps({"model_ckpt_path": "/models/base"}))
    (tmp_path / "context").mkdir()

    def opened(kind):
        transform = {"_target_": f"nemo.collections.llm.peft.{kind.lower()}.{kind}"}
        (tmp_path / "context/model.yaml").write_text(yaml.safe_dump({"model_transform": transform}))
        return open_adapter(str(tmp_path), base)

    assert_same_changes(opened("LoRA"), expected)
    assert base_of(str(tmp_path)).model == "/models/base"
    with pytest.raises(StartupError, match="'DoRA' is not supported"):
        opened("DoRA")


@pytest.mark.parametrize("gated", [True, False])
def test_nemo_2_s_halved_pieces_are_put_back_in_order(base, gated):
    def pieces(rows, count):
        chunks = [Chunk((n * rows // count, 0), (rows // count, 1), None) for n in range(count)]
        return ChunkedTensor("", "float32", (rows, 1), chunks)

    slot = next(it for it in slots(base.architecture) if it.module == "mlp.linear_fc1")
    rows = nemo._fc1_rows(pieces(4, 2), pieces(8, 4), slot._replace(parts=(4, 4) if gated else (8,)))
    assert rows.tolist() == ([*range(8)] if gated else [0, 1, 4, 5, 2, 3, 6, 7])
