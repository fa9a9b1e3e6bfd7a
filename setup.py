"""Package metadata, and the build of the CPU kernels."""

import platform
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("nemo_inference/kernels/cpu/csrc")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# Plainest first: of an inline function that several objects hold, the linker keeps the first copy.
PATHS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    PATHS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}


class BuildKernels(build_ext):
    """Compiles the kernels once for each instruction set, and links them into one module."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, ext: Extension) -> None:
        if not ext.name.endswith("_native"):
            return super().build_extension(ext)

        def compile_path(name: str) -> list[str]:
            folder, sources = str(Path(self.build_temp, name)), [str(SOURCES / "path.cpp")]
            return self.compiler.compile(sources, folder, [("PATH", name)], extra_postargs=FLAGS + PATHS[name])

        with ThreadPoolExecutor() as pool:
            jobs = {name: pool.submit(compile_path, name) for name in PATHS}
        for name, job in jobs.items():
            try:
                ext.extra_objects += job.result()
            except CompileError:
                if name == "portable":
                    raise
                self.warn(f"this compiler cannot build the {name} kernels")
            else:
                ext.define_macros.append((f"HAS_{name}", None))
        super().build_extension(ext)


setup(
    name="nemo-inference",
    version=runpy.run_path("nemo_inference/__init__.py")["__version__"],
    description="A fast text-generation server whose answers never depend on who else is in the batch",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["nemo_inference*"]),
    include_package_data=False,
    package_data={"nemo_inference.compat": ["conf/*.yaml"], "nemo_inference.server.page": ["static/*"]},
    install_requires=[
        "anyio>=4.16,<5",
        "flask>=3.1,<4",
        "gguf>=0.19,<1",
        "httpx2>=2.18,<3",
        "huggingface-hub>=1.3,<3",
        "hydra-core>=1.3.2,<2",
        "ijson>=3.4,<4",
        "indexed-gzip>=1.9,<2",
        "jinja2>=3.1.6,<4",
        "llguidance>=1.9,<2",
        "megatron-core>=0.16.1,<0.21",  # 0.21 wants a process group even for a size of 1
        "msgspec>=0.19,<1",
        "numpy>=1.26,<3",
        "omegaconf>=2.3,<3",
        "orjson>=3.9,<4",
        "pillow>=11,<14",
        "prometheus-client>=0.23,<1",
        "protobuf>=4",  # with sentencepiece, for models that have only a tokenizer.model
        "pydantic>=2.9,<3",
        "pytorch-lightning>=2.5,<3",
        "pyyaml>=6.0.5,<7",  # in 6.0.3, merges of merges grow without bound
        "regex>=2024",
        "rich>=13,<16",
        "safetensors>=0.5,<1",
        "sentencepiece>=0.2,<1",
        "tokenizers>=0.22,<1",
        "torch>=2.8.0a0,<3",  # NVIDIA's containers have pre-releases
        "tqdm>=4.66,<5",
        "transformers>=5.27,<6",
        "typer>=0.16,<1",
        "waitress>=3.0.2,<3.1",  # server/connections.py subclasses its private classes
    ],
    extras_require={
        "chart": ["matplotlib>=3.8,<4"],
        "nemo": ["nemo_toolkit[common]>=3,<4", "tiktoken>=0.7,<1"],
        "parquet": ["pyarrow>=16"],
    },
    entry_points={
        "console_scripts": [
            "nemo-inference = nemo_inference.cli.main:main",
            "megatron_gpt_eval = nemo_inference.compat.megatron_gpt_eval:main",
            "megatron_gpt_eval.py = nemo_inference.compat.megatron_gpt_eval:main",
        ]
    },
    ext_modules=[
        Extension(
            "nemo_inference.kernels.cpu._native",
            [str(SOURCES / "module.cpp")],
            depends=sorted(map(str, SOURCES.iterdir())),
            include_dirs=[pybind11.get_include()],
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,  # without a compiler, the torch back end serves
        ),
        Extension(
            "nemo_inference.cluster._shared",
            ["nemo_inference/cluster/csrc/shared.cpp"],
            include_dirs=[pybind11.get_include()],
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,  # it needs Linux; without it, ranks talk over gloo
        ),
    ],
    cmdclass={"build_ext": BuildKernels},
)
