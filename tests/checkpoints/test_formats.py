"""Each way in which NeMo stores weights gives back the tensors that were saved."""

import io
import logging
import random
import re
import shutil
import sys

import pytest
import torch
import yaml
from omegaconf import OmegaConf

from nemo_inference.checkpoints.formats import open_checkpoint, read_config
from nemo_inference.storage import chunks as tiles
from nemo_inference.storage.files import Span
from tests.checkpoints import builders as build
from tests.checkpoints.builders import CONFIG, assert_holds, random_weights, read_all, refusal
from tests.checkpoints.recordings import fixture
from tests.support.pairs import SMALL
from tests.support.servers import in_process

WEIGHTS = random_weights()
DISTRIBUTED = pytest.mark.parametrize("save", [build.save_zarr, build.save_torch_dist])


def lightning(state, config=CONFIG):
    """As a trainer saves it, with classes that the reader does not know."""
    return {
        "state_dict": state | {"model.linear._extra_state": io.BytesIO(b"fp8")},
        "hyper_parameters": OmegaConf.create({"cfg": config | {"splits": [9, 1]}}),
        "optimizer_states": [{"step": torch.tensor(3), "moments": torch.ones(4, dtype=torch.float64)}],
        "callbacks": {"best": {1, 2}, "random": random.Random(0), "path": fixture("nemo2_llama31")},
    }


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (4, 1), (1, 4), (2, 2)])
@pytest.mark.parametrize(
    ("dtype", "tied", "options"),
    [
        (torch.float32, True, {}),
        (torch.float16, False, {"fast": False}),
        (torch.bfloat16, True, {"legacy": False, "prefix": "model.module."}),
    ],
)
def test_rank_files_are_joined(tmp_path, ranks, stages, dtype, tied, options):
    weights = random_weights(dtype, tied)
    build.start(tmp_path, share_embeddings_and_output_weights=tied, mcore_gpt=not options.get("legacy", True))
    assert assert_holds(build.save_ranks(tmp_path, weights, ranks, stages, **options), weights).dtype == dtype


@DISTRIBUTED
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_distributed_weights_are_unstacked_and_optimizer_state_is_skipped(tmp_path, save, dtype):
    weights = random_weights(dtype)
    others = {"optimizer.state.step.model.x": torch.arange(4), "model.x._extra_state": torch.zeros(2)}
    save(build.start(tmp_path, mcore_gpt=True) / "model_weights", build.stacked(weights) | others)
    assert_holds(tmp_path, weights)


def test_a_single_stage_may_be_named_in_its_folders(tmp_path):
    build.save_ranks(build.start(tmp_path), WEIGHTS, 2)
    for rank in "00", "01":
        (tmp_path / f"mp_rank_{rank}").rename(tmp_path / f"tp_rank_{rank}_pp_rank_000")
    assert_holds(tmp_path, WEIGHTS)


def test_a_distributed_checkpoint_may_number_its_layers(tmp_path):
    state = build.rank_state(WEIGHTS, legacy=False)
    build.save_torch_dist(build.start(tmp_path, mcore_gpt=True) / "model_weights", state)
    assert_holds(tmp_path, WEIGHTS)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("prefix", ["./", "", "model/", "runs/7/model/"])
def test_an_archive_may_be_compressed_and_spell_its_names_in_any_way(tmp_path, mode, prefix):
    folder = build.save_ranks(build.start(tmp_path / "model"), WEIGHTS, 2)
    archive = build.pack(folder, mode, prefix)
    shutil.rmtree(folder)
    assert_holds(archive, WEIGHTS)
    assert_holds(tmp_path, WEIGHTS)  # the folder that holds only the archive


def test_any_part_of_a_tensor_is_read_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "BAND_BYTES", 200)
    transposed = {name: tensor.t().contiguous().t() for name, tensor in WEIGHTS.items()}
    build.save_zarr(build.start(tmp_path / "zarr") / "model_weights", build.stacked(WEIGHTS))
    build.save_ranks(build.start(tmp_path / "ranks"), WEIGHTS, 4, 2)
    build.save_ranks(build.start(tmp_path / "transposed"), transposed, 2)
    rng = random.Random(0)
    for folder in sorted(tmp_path.iterdir()):
        for name, stored in open_checkpoint(str(folder)).tensors.items():
            whole = WEIGHTS[name][: build.IDS]
            part = tuple(slice(*sorted(rng.choices(range(size + 3), k=2))) for size in whole.shape)
            assert torch.equal(stored.read(*part), whole[part]), (folder, name, part)


def test_opening_reads_no_weights_and_a_slice_reads_only_its_rows(tmp_path, monkeypatch):
    wide = WEIGHTS | {"embedding.word_embeddings.weight": torch.ones(1 << 16, build.WIDTH)}
    archive, counts, fill = build.pack(build.save_ranks(build.start(tmp_path / "model"), wide)), [], Span.fill
    monkeypatch.setattr(
        Span, "fill", lambda span, buffer: (counts.append(memoryview(buffer).nbytes), fill(span, buffer))
    )
    words = open_checkpoint(str(archive)).tensors["embedding.word_embeddings.weight"]
    assert sum(counts) < archive.stat().st_size / 20
    counts.clear()
    words.read(slice(100, 110))
    assert counts == [10 * build.WIDTH * 4]


def test_a_lightning_checkpoint_opens_by_any_of_its_names_and_finds_its_moved_tokenizer(tmp_path):
    config = CONFIG | {"tokenizer": {"library": "sentencepiece", "model": "/gone/for/good/tokenizer.model"}}
    (tmp_path / "tokenizer.model").write_bytes(build.sentencepiece_model())
    name, folder = "gpt--val_loss=1.25-last.ckpt", tmp_path / "checkpoints"
    build.save_ranks(folder, WEIGHTS, 2, name=name, wrap=lambda state: lightning(state, config))
    for path in tmp_path, folder, folder / name, folder / "mp_rank_01" / name:
        assert assert_holds(path, WEIGHTS).nemo_config == config | {"splits": [9, 1]}
    build.save_ranks(folder, WEIGHTS, 2, name="other.ckpt")
    assert f"name one of them: checkpoints/{name}, checkpoints/other.ckpt" in refusal(tmp_path)
    assert "holds no config" in refusal(folder / "other.ckpt")


@DISTRIBUTED
def test_an_mcore_lightning_checkpoint_is_a_folder_and_hparams_win_when_given(tmp_path, save):
    (tmp_path / "tokenizer.model").write_bytes(build.sentencepiece_model())
    folder = save(tmp_path / "checkpoints/gpt-1.5", build.stacked(WEIGHTS), lightning({}))
    (hparams := tmp_path / "hparams.yaml").write_text(yaml.safe_dump({"cfg": CONFIG | {"layernorm_epsilon": 0.5}}))
    for path in folder, f"{folder}.ckpt":
        assert assert_holds(path, WEIGHTS).architecture.norm.epsilon == 1e-5
        assert assert_holds(path, WEIGHTS, hparams_file=str(hparams)).architecture.norm.epsilon == 0.5
    assert assert_holds(tmp_path, WEIGHTS).architecture.norm.epsilon == 0.5
    assert "is not one" in refusal(fixture("legacy_gpt_tp2"), hparams_file=str(hparams))


def test_a_nemo_2_folder_without_model_yaml_takes_its_class_s_defaults(tmp_path):
    folder = build.copy_of("nemo2_llama31", tmp_path)
    expected = open_checkpoint(str(folder))
    (folder / "context/model.yaml").unlink()
    checkpoint = open_checkpoint(str(folder))
    assert (checkpoint.architecture, checkpoint.eos_ids) == (expected.architecture, expected.eos_ids)


def test_a_given_config_replaces_the_stored_one_but_the_files_say_how_they_are_cut():
    model = str(fixture("legacy_swiglu_tp2"))
    config = read_config(model) | {"tensor_model_parallel_size": 4, "rotary_base": 100}
    stored, changed = open_checkpoint(model), open_checkpoint(model, config=config)
    torch.testing.assert_close(read_all(changed), read_all(stored), rtol=0, atol=0)
    assert changed.architecture.layers[0].attention.rotary.frequencies == pytest.approx(
        [100 ** (-n / 4) for n in range(4)]
    )


def test_a_hugging_face_model_s_made_up_config_can_be_edited(tiny_model):
    config, shape = read_config(tiny_model), open_checkpoint(tiny_model).architecture
    assert (config["num_layers"], config["num_query_groups"], config["activation"]) == (2, 2, "fast-swiglu")
    assert open_checkpoint(tiny_model, config=config).architecture == shape
    assert open_checkpoint(tiny_model, config=config | {"encoder_seq_length": 900}).architecture.context_length == 900
    assert "changes the model's mlp.intermediate_size" in refusal(tiny_model, config=config | {"ffn_hidden_size": 8})


def test_transformer_engine_s_whole_layer_has_names_of_its_own(tmp_path, caplog):
    def renamed(name):
        name = name.replace("linear_qkv", "layernorm_qkv").replace("linear_proj", "proj")
        return re.sub(r"mlp\.linear_(fc\d)\.", r"layernorm_mlp.\1_", name).replace("fc1_layer_norm", "layer_norm")

    weights = {name: it[: build.MLP] if "fc1" in name else it for name, it in WEIGHTS.items()}
    keys = {"mcore_gpt": True, "name": "megatron_gpt_full_te_layer_autocast", "bias_activation_fusion": False}
    state = {renamed(name): tensor for name, tensor in build.stacked(weights).items()}
    assert "model.decoder.layers.layernorm_mlp.fc2_weight" in state
    build.save_torch_dist(build.start(tmp_path, **keys, activation="gelu") / "model_weights", state)
    assert assert_holds(tmp_path, weights).architecture.layers[0].mlp.activation == "gelu_tanh"
    assert "ignores" not in caplog.text
    assert_holds(build.start(tmp_path, **keys, activation="squared-relu"), weights)
    assert "ignores rope and the activation" in caplog.text


def test_a_shorter_context_has_fewer_learned_positions(tmp_path):
    build.save_ranks(build.start(tmp_path), WEIGHTS)
    positions = "embedding.position_embeddings.weight"
    checkpoint = assert_holds(tmp_path, WEIGHTS | {positions: WEIGHTS[positions][:20]}, max_model_len=20)
    assert checkpoint.architecture.context_length == 20
    assert refusal(tmp_path, max_model_len=33) == "--max-model-len 33 is more than the model's 32 positions"


def test_padded_ids_are_never_generated(tmp_path):
    weights = random_weights(tied=False)
    weights["output_layer.weight"][build.IDS :] *= 1000
    build.save_ranks(build.start(tmp_path, share_embeddings_and_output_weights=False), weights, 2)
    with in_process(tmp_path, **SMALL) as server:
        reply = server.generate("the", greedy=True, tokens_to_generate=16, all_probs=True)
    assert max(reply["token_ids"][0]) < build.IDS
    assert torch.tensor(reply["full_logprob"]).exp().sum(-1).min() == pytest.approx(1, abs=1e-4)


def test_progress_is_a_bar_on_a_terminal_and_a_line_in_a_log(monkeypatch, caplog):
    def read_with_progress():
        checkpoint = open_checkpoint(str(fixture("legacy_gpt_tp2")))
        checkpoint.show_progress(checkpoint.architecture, range(checkpoint.architecture.num_layers))
        read_all(checkpoint)

    caplog.set_level(logging.INFO, "nemo_inference")
    read_with_progress()
    assert "reading weights: 100% of " in caplog.text
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    read_with_progress()
    assert "reading weights: 100%|" in terminal.getvalue()
