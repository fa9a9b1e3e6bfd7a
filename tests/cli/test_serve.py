import os
import signal
import socket

import pytest

from nemo_inference.errors import StartupError
from nemo_inference.frontend.model import LoadedModel
from nemo_inference.server.listener import Listener
from nemo_inference.settings import KernelChoice, Settings
from tests.support.jobs import SMALL, job
from tests.support.servers import PATIENCE, command, in_process


def last_words(*arguments):
    with job([{}], "serve", *arguments) as ranks:
        assert ranks.codes() == [1]
        assert "Traceback" not in ranks.log()
        return ranks.log().splitlines()[-1]


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert last_words("--port", port).startswith(f"error: cannot listen on 127.0.0.1 port {port}: ")


def test_a_missing_model_is_one_line(monkeypatch):
    assert last_words("./absent", "--port", 0).endswith("error: there is no file or folder ./absent")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match=r"^nobody/nothing is not a folder, and cannot be fetched.*$"):
        LoadedModel(Settings("nobody/nothing"))


def test_the_port_refuses_connections_until_the_model_is_ready():
    listener = Listener("127.0.0.1", 0)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(listener.url.rpartition(":")[2])))


def test_a_chat_template_that_is_missing_or_broken_is_named(tiny_model):
    assert last_words("--chat-template", "absent.jinja").startswith("error: cannot read --chat-template absent.jinja")
    with pytest.raises(StartupError, match="--chat-template, line 2"):
        LoadedModel(Settings(tiny_model, chat_template="\n{% if %}"))


def test_a_name_and_a_chat_template_saved_on_windows_are_served(tiny_model, tmp_path):
    (file := tmp_path / "chat.jinja").write_text("Q:\n{{ messages[0].content }}\nA:\n", "utf-8-sig", newline="\r\n")
    with job([{}], "serve", tiny_model, *SMALL, "--chat-template", file, "--served-model-name", "team/tiny") as ranks:
        server = ranks.client()
        assert server.chat("fox", model="team/tiny", max_tokens=1)["model"] == "team/tiny"
        tokens = server.ok("POST", "/tokenize", {"messages": [{"role": "user", "content": "fox"}]}).json["tokens"]
        assert server.ok("POST", "/detokenize", {"tokens": tokens}).json == {"prompt": "Q:\nfox\nA:"}


def test_a_cache_larger_than_memory_is_refused(tiny_model):
    with pytest.raises(StartupError, match=r"--kv-cache-tokens \d+ needs \d+ MiB"):
        LoadedModel(Settings(tiny_model, kernels=KernelChoice.CPU, kv_cache_tokens=10**13))


def test_settings_come_from_the_environment_and_ctrl_c_exits_cleanly(tiny_model):
    settings = {"MODEL": tiny_model, "KV_CACHE_TOKENS": "64", "KERNELS": "portable", "DTYPE": "float16", "TYPO": "1"}
    with command(env=os.environ | {f"NEMO_INFERENCE_{name}": value for name, value in settings.items()}) as server:
        assert server.ok("GET", "/v1/models").json["data"][0]["max_model_len"] == 64
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0
    log = "".join(server.log)
    assert "float16 runs as float32" in log
    assert "float32, portable kernels" in log
    assert "NEMO_INFERENCE_TYPO is not a setting" in log
    assert "Warning" not in log


def test_random_weights_need_a_built_in_shape_and_a_setting_out_of_range_is_one_line():
    with pytest.raises(StartupError, match="one of tiny, "):
        LoadedModel(Settings(model="huge", random_weights=True))
    for arguments in ["--gpu-memory-fraction", "nan"], ["--batch-wait-ms", "nan"], ["--tokenizer", "gpt2"]:
        assert last_words("tiny", "--random-weights", *arguments).startswith(f"error: {arguments[0]} ")


def test_random_weights_chat_and_a_gpu_s_option_on_a_cpu_is_said_to_have_no_effect(caplog):
    with in_process("tiny", random_weights=True, gpu_memory_fraction=0.5) as server:
        assert server.chat("hello", max_tokens=5, ignore_eos=True)["usage"]["completion_tokens"] == 5
    assert "--gpu-memory-fraction has no effect on a CPU" in caplog.text
