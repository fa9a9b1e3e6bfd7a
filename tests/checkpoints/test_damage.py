"""A checkpoint is data, and a broken one gets a line that names what is wrong."""

import io
import os
import pickle
import random
import shutil
import sys
import tarfile

import pytest
import torch

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.errors import StartupError
from nemo_inference.storage.chunks import Chunk, ChunkedTensor
from tests.checkpoints import builders as build
from tests.checkpoints.builders import PickledCall, assert_holds, random_weights, read_all, refusal
from tests.checkpoints.recordings import fixture, unpack

WEIGHTS = random_weights()
FC2 = "model.language_model.encoder.layers.1.mlp.dense_4h_to_h.weight"
ZARR = "model_weights/model.decoder.layers.mlp.linear_fc2.weight/"


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_an_archive_cut_off_anywhere_is_named(tmp_path, mode):
    archive = build.pack(build.save_ranks(build.start(tmp_path / "model"), WEIGHTS, 2), mode)
    data = archive.read_bytes()
    with tarfile.open(archive) as tar:
        headers = [member.offset + extra for member in tar.getmembers()[1:] for extra in (0, 100)]
    for length in [len(data) // 3, len(data) // 2, *(headers if mode == "w" else [len(data) - 1000, len(data) - 8])]:
        archive.write_bytes(data[:length])
        assert f"{archive} is cut off" in refusal(archive)


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"", "neither a .nemo archive"),
        (b"text " * 500, "neither a .nemo archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["empty", "text", "pointer"],
)
def test_a_file_that_is_no_archive_is_named(tmp_path, data, named):
    (tmp_path / "model.nemo").write_bytes(data)
    assert named in refusal(tmp_path / "model.nemo")


def test_weights_named_in_place_of_their_checkpoint_point_to_it(tmp_path):
    legacy = build.save_ranks(build.start(tmp_path), WEIGHTS)
    for part in legacy / "model_weights.ckpt", fixture("nemo2_llama31") / "weights":
        assert refusal(part).endswith(f"name its folder, {part.parent}")


def test_a_missing_path_is_not_looked_for_on_the_hub(tmp_path):
    for name in "absent.nemo", "absent/model.nemo", "absent/last.ckpt", tmp_path / "absent":
        assert refusal(name) == f"there is no file or folder {name}"
    assert "holds no model" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("legacy_gpt_tp2", "model_config.yaml"),
        ("legacy_gpt_tp2", "mp_rank_00"),
        ("legacy_gpt_tp2", "mp_rank_01"),
        ("legacy_gpt_tp2", "*_merges.txt"),
        ("legacy_gpt_pp2", "tp_rank_00_pp_rank_001"),
        ("legacy_swiglu_tp2", "*_tokenizer.model"),
        ("mcore_nemotron_zarr", ZARR + "1.0.0"),
        ("mcore_nemotron_zarr", ZARR + ".zarray"),
        ("mcore_nemotron_zarr", "model_weights/metadata.json"),
        ("mcore_llama_torch_dist", "model_weights"),
        ("mcore_llama_torch_dist", "model_weights/.metadata"),
        ("mcore_llama_torch_dist", "model_weights/__0_1.distcp"),
    ],
)
def test_a_missing_file_is_named(tmp_path, name, file):
    [path] = unpack(name, tmp_path / "model").glob(file)
    (shutil.rmtree if path.is_dir() else os.remove)(path)
    for model in tmp_path / "model", build.pack(tmp_path / "model"):
        message = refusal(model)
        assert path.name in message
        assert "is missing" in message


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("legacy_gpt_tp2", "mp_rank_01/model_weights.ckpt"),
        ("legacy_gpt_tp2", "*_vocab.json"),
        ("legacy_swiglu_tp2", "*_tokenizer.model"),
        ("mcore_nemotron_zarr", ZARR + "1.0.0"),
        ("mcore_nemotron_zarr", ZARR + ".zarray"),
        ("mcore_llama_torch_dist", "model_weights/.metadata"),
        ("mcore_llama_torch_dist", "model_weights/__0_1.distcp"),
    ],
)
def test_a_cut_off_file_is_named_before_any_weight_is_read(tmp_path, name, file):
    [path] = unpack(name, tmp_path).glob(file)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(StartupError, match=path.name):
        open_checkpoint(str(tmp_path))


def test_a_file_that_shrinks_while_it_is_loaded_is_an_error(tmp_path):
    archive = shutil.copyfile(fixture("legacy_gpt_tp2"), tmp_path / "model.nemo")
    checkpoint = open_checkpoint(str(archive))
    os.truncate(archive, 400_000)
    with pytest.raises(StartupError, match=r"mp_rank_01/model_weights\.ckpt in .* cut off"):
        read_all(checkpoint)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({FC2: None}, f"lack {FC2}"),
        ({FC2: torch.ones(16, 20)}, f"{FC2} has the shape [16, 20]; the config implies [16, 24]"),
        ({FC2: torch.ones(16, 24, dtype=torch.int8)}, f"{FC2} is stored as torch.CharStorage"),
        ({FC2: torch.ones(16, 24).to(torch.float8_e4m3fn)}, f"{FC2} is stored as float8_e4m3fn"),
        ({FC2: torch.tensor(1.0)}, FC2),
        ({FC2: "text"}, FC2),
        ({"model.adapter.weight": torch.ones(2)}, "hold model.adapter.weight, for which the config has no place"),
        ({FC2.replace("model.", "model.module.", 1): torch.ones(16, 24)}, f"hold both {FC2} and"),
        ({"model.language_model.embedding.word_embeddings.weight": torch.ones(384, 16)}, "490 ids, but"),
    ],
)
def test_a_tensor_that_is_missing_left_over_or_unfit_is_named(tmp_path, changes, named):
    build.save_ranks(build.start(tmp_path), WEIGHTS, wrap=lambda state: state | changes)
    assert named in refusal(tmp_path)


@pytest.mark.parametrize("tensor", [None, torch.ones(16, 11)])
def test_ranks_that_disagree_are_named(tmp_path, tensor):
    build.save_ranks(build.start(tmp_path), WEIGHTS, 2)
    torch.save(build.rank_state(WEIGHTS, 1, 2) | {FC2: tensor}, tmp_path / "mp_rank_01/model_weights.ckpt")
    message = refusal(tmp_path)
    assert message.startswith(f"{tmp_path}/mp_rank_01/model_weights.ckpt")
    assert FC2 in message


def test_a_stack_of_the_wrong_height_and_a_missing_chunk_are_named(tmp_path):
    folder = unpack("mcore_llama_torch_dist", tmp_path)
    build.edit_yaml(folder / "model_config.yaml", num_layers=1)
    assert "the config's num_layers is 1" in refusal(folder)
    metadata = pickle.loads((folder / "model_weights/.metadata").read_bytes())
    metadata.state_dict_metadata["model.decoder.layers.mlp.linear_fc1.weight"].chunks.pop()
    (folder / "model_weights/.metadata").write_bytes(pickle.dumps(metadata))
    assert "linear_fc1.weight leave a gap" in refusal(folder)


def test_tiles_cover_a_tensor_only_if_each_value_is_in_exactly_one():
    rng, verdicts = random.Random(0), set()
    for _ in range(2000):
        counts, chunks = torch.zeros(2, 3), []
        for _ in range(rng.randint(1, 3)):
            (top, bottom), (left, right) = (sorted(rng.sample(range(size + 1), 2)) for size in counts.shape)
            counts[top:bottom, left:right] += 1
            chunks.append(Chunk((top, left), (bottom - top, right - left), None))
        verdicts.add(is_covered := ChunkedTensor("", "float32", (2, 3), chunks).is_covered())
        assert is_covered == bool((counts == 1).all())
    assert verdicts == {True, False}


def test_flipped_bytes_in_an_index_give_one_line_or_the_same_shapes(tmp_path):
    path, rng = unpack("mcore_llama_torch_dist", tmp_path) / "model_weights/.metadata", random.Random(0)
    data, refused = path.read_bytes(), 0
    shapes = {name: tensor.shape for name, tensor in read_all(open_checkpoint(str(tmp_path))).items()}
    for place in rng.sample(range(len(data)), 40):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        try:
            assert {name: it.shape for name, it in read_all(open_checkpoint(str(tmp_path))).items()} == shapes
        except StartupError:
            refused += 1
    assert refused > 10


def test_nothing_in_a_pickle_or_a_config_is_run_or_imported(tmp_path, monkeypatch):
    folder, marker = build.start(tmp_path / "model"), tmp_path / "marker"
    (tmp_path / "planted.py").write_text(f"import os; os.mkdir({str(marker)!r}); run = print")
    monkeypatch.syspath_prepend(tmp_path)
    calls = [PickledCall(os.mkdir, str(marker)), PickledCall(exec, "import planted")]
    build.save_ranks(folder, WEIGHTS, wrap=lambda state: state | {"model.x._extra_state": calls})
    with (folder / "model_config.yaml").open("a") as config:
        config.write(f"target: planted.run\n_target_: planted.run\nx: !!python/object/apply:os.mkdir [{marker}]\n")
    assert_holds(folder, WEIGHTS)
    build.save_ranks(folder, WEIGHTS, wrap=lambda state: state | {FC2: calls[0]})
    assert "is not a plain tensor" in refusal(folder)
    weights = build.save_torch_dist(folder / "model_weights", build.stacked(WEIGHTS))
    for data in pickle.dumps(calls), b"cplanted\nrun\n)R.":
        (weights / ".metadata").write_bytes(data)
        assert "is not the index of a torch_dist checkpoint" in refusal(folder)
    assert not marker.exists()
    assert "planted" not in sys.modules


def test_links_and_names_outside_the_archive_are_skipped_and_nothing_is_written(tmp_path, monkeypatch, caplog):
    archive = build.pack(build.save_ranks(build.start(tmp_path / "model"), WEIGHTS))
    with tarfile.open(archive, "a") as tar:
        for name in "../escaped", str(tmp_path / "escaped"), "a/../model_config.yaml":
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
        link = tarfile.TarInfo("./tokenizer.model")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "escaped")
        tar.addfile(link)
    monkeypatch.chdir(tmp_path / "model")
    before = sorted(tmp_path.rglob("*"))
    assert_holds(archive, WEIGHTS)
    assert sorted(tmp_path.rglob("*")) == before
    assert caplog.text.count("skipping") == 4


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    weights = unpack("mcore_llama_torch_dist", tmp_path) / "model_weights"
    (weights / "__0_0.distcp").rename(tmp_path / "0.distcp0")
    (weights / ".metadata").write_bytes((weights / ".metadata").read_bytes().replace(b"__0_0.distcp", b"../0.distcp0"))
    assert "../0.distcp0 is missing" in refusal(tmp_path)
