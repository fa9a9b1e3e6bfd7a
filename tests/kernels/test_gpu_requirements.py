"""What a machine lacks is named before any weight is read. Files and variables stand in for its GPU."""

import os
import pkgutil
import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from nemo_inference.errors import StartupError
from nemo_inference.kernels import choice
from nemo_inference.kernels.choice import Backend
from nemo_inference.kernels.cuda import requirements
from nemo_inference.settings import KernelChoice, Settings
from tests.support.jobs import SERVE, job

DRIVERS = {
    550: "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.127.05  Tue Oct  8 03:22:07 UTC 2024\n",
    575: "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  575.64.03  Release Build\n",
    580: "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.82.07  Release Build\n",
}


@pytest.fixture
def dead_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(requirements, "_DEVICES", tmp_path)
    monkeypatch.setattr(requirements, "_DRIVER", tmp_path / "version")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("cuda", "driver", "cause"),
    [
        ("13.0", 550, "needs NVIDIA driver 580 or later, and this machine has 550.127.05; update the driver"),
        ("13.0", 575, "this machine has 575.64.03"),
        ("13.0", 580, "CUDA does not start"),
        ("12.8", 550, "CUDA does not start"),
        (None, 580, "built without CUDA; install a CUDA build"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(dead_gpu, monkeypatch, cuda, driver, cause):
    (dead_gpu / "version").write_text(DRIVERS[driver])
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert cause in Backend(Settings(), torch.float32).warning
    with pytest.raises(StartupError, match=cause):
        Backend(Settings(kernels=KernelChoice.TRITON), torch.float32)


def test_a_gpu_that_is_absent_hidden_or_not_asked_for_draws_no_warning(dead_gpu, monkeypatch):
    assert not Backend(Settings(kernels=KernelChoice.CPU), torch.float32).warning
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not requirements.unusable_gpu()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (dead_gpu / "nvidia0").unlink()
    assert not requirements.unusable_gpu()


class BrokenDriver:
    @property
    def active(self):
        raise RuntimeError("libcuda.so\ncannot be found")


@pytest.fixture
def triton(tmp_path, monkeypatch):
    """A Triton that starts, on a machine with a GPU."""
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=None))
    module = SimpleNamespace(__version__="3.7.1", runtime=SimpleNamespace(driver=driver), __spec__=object())
    monkeypatch.setitem(sys.modules, "triton", module)
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    monkeypatch.setattr(requirements.tempfile, "tempdir", str(tmp_path))
    for name, value in ("is_available", True), ("get_device_capability", (9, 0)), ("device_count", 1):
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    return module


def refusal():
    with pytest.raises(StartupError, match="--kernels torch") as caught:
        Backend(Settings(), torch.bfloat16)
    assert not Backend(Settings(kernels=KernelChoice.TORCH), torch.bfloat16).triton
    return str(caught.value)


def test_a_triton_that_cannot_compile_is_refused_with_what_it_lacks(triton, monkeypatch, tmp_path):
    triton.runtime.driver = BrokenDriver()
    assert "Triton cannot start: libcuda.so cannot be found" in refusal()
    monkeypatch.setattr(requirements.sysconfig, "get_path", lambda name: tmp_path)
    assert "Python.h; install Python's headers" in refusal()
    os.environ["PATH"] = str(tmp_path)
    assert "finds no gcc or clang" in refusal()
    triton.__version__ = "3.4.0+git1234"
    assert "Triton 3.4.0+git1234 cannot compile" in refusal()


def test_triton_s_cache_is_a_private_folder_on_the_node_unless_the_user_has_chosen(triton, tmp_path, monkeypatch):
    monkeypatch.setattr(requirements, "_OTHER_TEMPORARY_FOLDER", tmp_path / "absent")

    def chosen(**variables):
        os.environ.pop("TRITON_CACHE_DIR", None)
        os.environ.update(variables)
        assert Backend(Settings(), torch.bfloat16).triton
        return os.environ.get("TRITON_CACHE_DIR")

    folder = tmp_path / f"nemo-inference-triton-{os.getuid()}"
    assert chosen() == chosen() == str(folder)
    assert chosen(TRITON_CACHE_DIR="mine") == "mine"
    folder.chmod(0o777)
    assert chosen() is None
    folder.rmdir()
    folder.symlink_to(tmp_path)
    assert chosen() is None
    folder.unlink()
    assert chosen(TRITON_HOME="mine") is None


def serve_beside_a_dead_gpu():
    with patch.object(choice, "unusable_gpu", lambda: "the cause"):
        pkgutil.resolve_name(SERVE)()


def test_a_server_on_the_cpu_of_a_machine_with_a_gpu_says_so_beside_ready(tiny_model):
    with job(
        [{"CUDA_VISIBLE_DEVICES": ""}], "serve", tiny_model, "--port", 0, program=f"{__name__}:serve_beside_a_dead_gpu"
    ) as ranks:
        ranks.client()
        assert re.search(r"WARNING running on the CPU, although .*: the cause\n.*ready at", ranks.log())
