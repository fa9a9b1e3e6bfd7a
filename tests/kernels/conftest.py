"""`cpu_kernels` gives each path in turn: natively where it can run, and otherwise emulated."""

import importlib.util
import subprocess
import sysconfig
from functools import partial
from pathlib import Path

import pybind11
import pytest

from nemo_inference.kernels.choice import native_module, runnable_paths
from nemo_inference.kernels.cpu.backend import CpuKernels

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "nemo_inference/kernels/cpu/csrc"
WIDE = ["-mavx2", "-mfma", "-U__FMA__", "-D__AVX512F__", f"-I{HERE / 'emulated'}", "-Wno-psabi"]


@pytest.fixture(scope="session")
def emulated_module(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    units = [
        ["module.cpp", "-O0", "-DHAS_avx512", "-DHAS_avx512_bf16", *python],
        ["path.cpp", "-DPATH=portable"],
        ["path.cpp", "-DPATH=avx512", *WIDE],
        ["path.cpp", "-DPATH=avx512_bf16", "-D__AVX512BF16__", *WIDE],
    ]
    compiler = ["c++", "-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]
    objects = [str(folder / f"{n}.o") for n in range(len(units))]
    jobs = [
        subprocess.Popen([*compiler, "-c", *unit, "-o", out], cwd=SOURCES)
        for unit, out in zip(units, objects, strict=True)
    ]
    assert [job.wait() for job in jobs] == [0] * len(jobs)
    subprocess.run([*compiler, "-shared", *objects, "-o", folder / "_native.so"], check=True)
    spec = importlib.util.spec_from_file_location("emulated._native", folder / "_native.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(params=["portable", "avx2", "avx512", "avx512_bf16"])
def cpu_kernels(request):
    path, runnable = request.param, runnable_paths()
    assert runnable, "the CPU kernels were not built"
    if path not in runnable and "avx2" not in runnable:
        pytest.skip("this processor can neither run nor emulate the path")
    native = native_module() if path in runnable else request.getfixturevalue("emulated_module")
    return partial(CpuKernels, native=native, path=path, threads=2)
