"""`cpu_kernels` gives each path in turn: natively where it can run, and otherwise emulated."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pybind11
import pytest
from filelock import FileLock

from tests.support.backends import CPU_PATHS, cpu_path

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "nemo_inference/kernels/cpu/csrc"
WIDE = ["-mavx2", "-mfma", "-U__FMA__", "-D__AVX512F__", f"-I{HERE / 'emulated'}", "-Wno-psabi"]


def build_emulated(folder):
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


@pytest.fixture(scope="session")
def emulated_module(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    folder = base if worker_id == "master" else base.parent  # one build for all of a run's workers
    with FileLock(folder / "_native.lock"):
        if not (folder / "_native.so").exists():
            build_emulated(folder)
    spec = importlib.util.spec_from_file_location("emulated._native", folder / "_native.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(params=CPU_PATHS)
def cpu_kernels(request):
    return cpu_path(request)
