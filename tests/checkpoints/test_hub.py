"""Fetching from the Hugging Face hub: its own client library, against a stand-in server."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import HfApi, constants
from safetensors.torch import load_file

from nemo_inference.checkpoints.formats import lacks_weights, open_checkpoint, read_config
from nemo_inference.checkpoints.huggingface import hub
from nemo_inference.errors import StartupError
from nemo_inference.frontend.model import LoadedModel
from nemo_inference.settings import KernelChoice, Settings
from tests.checkpoints import builders as build
from tests.checkpoints.builders import CONFIG, assert_holds, refusal
from tests.checkpoints.write_gguf import FOLDER as GGUF_FIXTURES
from tests.support.models import edit_json

NAME = "team/model"
WEIGHTS = build.random_weights()


def sha1(data):
    return hashlib.sha1(data).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    """One repository. Each folder of the server's `root` is a revision."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/", 5)[1:]
        revisions = {key: it for it in self.server.root.iterdir() for key in (it.name, sha1(it.name.encode()))}
        if "/".join(parts[:2]) != NAME:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if (folder := revisions.get(parts[3] if parts[3:] else "main")) is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = sha1(folder.name.encode()), {str(it.relative_to(folder)): it for it in folder.rglob("*")}
        if "resolve" not in parts:
            tree = [
                {"type": "file", "path": name, "size": it.stat().st_size, "oid": sha1(it.read_bytes())}
                for name, it in files.items()
                if it.is_file()
            ]
            return self.reply(200, {}, json.dumps(tree if "tree" in parts else {"id": NAME, "sha": commit}).encode())
        if self.server.is_gated:
            return self.reply(401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access is restricted."})
        self.server.fetched.add(parts[4])
        data = files[parts[4]].read_bytes()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{sha1(data)}"'}, data)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root, server.fetched, server.is_gated = tmp_path / "hub", set(), False
        server.main = server.root / "main"
        server.main.mkdir(parents=True)
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub, "list_repo_files", HfApi(url).list_repo_files)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def model(server, tiny_model):
    return shutil.copytree(tiny_model, server.main, dirs_exist_ok=True)


def test_a_gated_or_private_model_s_error_keeps_the_cause_and_names_the_token(server, model):
    server.is_gated = True
    message = refusal(NAME)
    assert all(part in message for part in ("team/model is gated", "HF_TOKEN", "Access is restricted."))
    message = refusal("team/private")
    assert all(part in message for part in ("HF_TOKEN", "Repository Not Found"))


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (["model-Q4_K_M.gguf"], "holds GGUF files"),
        (["adapter_config.json", "adapter_model.safetensors", "tokenizer.json"], "holds an adapter, not a model"),
        (["README.md"], "holds no "),
    ],
)
def test_a_repository_or_folder_of_another_kind_is_named(server, files, named):
    for name in files:
        (server.main / name).write_text("{}")
    assert f"{NAME} {named}" in refusal(NAME)
    assert f"{server.main} {named}" in refusal(server.main)
    assert server.fetched <= {"tokenizer.json"}


def test_a_gguf_file_is_fetched_alone(server):
    for name in "qwen2.gguf", "gemma.gguf":
        shutil.copy(GGUF_FIXTURES / name, server.main)
    assert open_checkpoint(f"{NAME}/qwen2.gguf").format.startswith("GGUF qwen2")
    assert server.fetched == {"qwen2.gguf"}
    assert f"name one, as in {NAME}/gemma.gguf" in refusal(NAME)
    assert "holds no other.gguf" in refusal(f"{NAME}/other.gguf")


def test_a_config_beside_gguf_files_is_not_taken_for_a_model(model):
    (model / "model.safetensors").rename(model / "model.gguf")
    assert "holds GGUF files" in refusal(NAME)


def test_offline_a_cache_needs_only_the_files_that_the_model_reads(server, model, tmp_path, monkeypatch):
    (model / "merges.txt").write_text("#version: 0.2\n")
    expected = open_checkpoint(NAME).architecture
    next(tmp_path.glob("cache/**/merges.txt")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(NAME).architecture == expected
    next(tmp_path.glob("cache/**/model.safetensors")).unlink()
    assert "holds no weights" in refusal(NAME)


def test_pickles_are_fetched_only_if_there_are_no_safetensors(server, model):
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (shutil.copytree(model, server.root / "old") / "model.safetensors").unlink()
    assert open_checkpoint(NAME).format.endswith("safetensors")
    assert "pytorch_model.bin" not in server.fetched
    assert open_checkpoint(NAME, revision="old").format.endswith("pytorch_model.bin")


def test_a_revision_is_a_branch_or_a_commit_of_a_repository(server, model):
    edit_json(shutil.copytree(model, server.root / "v2") / "config.json", max_position_embeddings=99)
    revisions = None, "v2", sha1(b"v2")
    assert [open_checkpoint(NAME, revision=it).architecture.context_length for it in revisions] == [700, 99, 99]
    assert "has no revision 'v3'" in refusal(NAME, revision="v3")
    assert "--revision goes with a name on the Hugging Face hub" in refusal(model, revision="v2")


def test_what_we_cannot_run_is_refused_before_its_weights_are_fetched(server, model):
    assert "--max-model-len 701 is more than the model's 700 positions" in refusal(NAME, max_model_len=701)
    for option, value in ("tensor_parallel", 3), ("expert_parallel", True):
        with pytest.raises(StartupError, match="--" + option.replace("_", "-")):
            LoadedModel(Settings(NAME, kernels=KernelChoice.TORCH, **{option: value}))
    edit_json(shutil.copytree(model, server.root / "odd") / "config.json", hidden_act="mish")
    assert "'mish' is not supported" in refusal(NAME, revision="odd")
    build.save_ranks(build.start(server.root / "nemo", headscale=True), WEIGHTS)
    assert "headscale" in refusal(NAME, revision="nemo")
    assert lacks_weights(NAME)
    assert not server.fetched & {"model.safetensors", "model_weights.ckpt"}


def test_a_repository_may_hold_only_archives(tmp_path, server):
    shutil.copy(build.pack(build.save_ranks(build.start(tmp_path / "model"), WEIGHTS)), server.main / "a.nemo")
    assert_holds(NAME, WEIGHTS)
    (shutil.copytree(server.main, server.root / "two") / "b.nemo").write_text("large")
    assert "holds a.nemo, b.nemo; name one, as in team/model/a.nemo" in refusal(NAME, revision="two")
    assert_holds("team/model/a.nemo", WEIGHTS, revision="two")
    assert "holds no c.nemo" in refusal("team/model/c.nemo")
    assert server.fetched == {"a.nemo"}


def test_a_repository_may_be_an_unpacked_archive(server):
    build.save_ranks(build.start(server.main), WEIGHTS, 2)
    assert read_config(NAME) == CONFIG
    assert not any("weights" in name for name in server.fetched)
    assert_holds(NAME, WEIGHTS)
