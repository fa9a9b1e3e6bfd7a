"""Runs the GPU tests, checks the logits and batch invariance, measures speed, and writes one report."""

import gc
import importlib
import logging
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

from gpu_check import timing
from gpu_check.report import Report
from gpu_check.rival import transformers_rate
from gpu_check.server import CheckSize, Server, launched, layouts
from gpu_check.subject import serving
from nemo_inference.checkpoints.random_weights import SHAPES
from nemo_inference.host import usable_cores
from nemo_inference.kernels.cuda.requirements import unusable_gpu
from nemo_inference.kernels.interface import Kernels
from nemo_inference.settings import KernelChoice

_MOST_ERROR = 0.05  # in a log-probability, on average; a wrong kernel is out by about 1


class Check:
    def __init__(self, scale: CheckSize, device: str, ranks: int, report: Report) -> None:
        self.scale, self.device, self.ranks, self.report = scale, device, ranks, report
        self.logprobs: Tensor | None = None  # our kernels'
        self.expected: Tensor | None = None  # the torch back end's
        self.rate = 0.0  # our engine's, with all callers
        self.replies: dict[int, list[bytes]] = {}  # the first that each tensor-parallel size gave

    def tests(self) -> None:
        workers = min(8, usable_cores() // 2) if self.device == "cuda" else 0
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", str(workers), "--tb=short"]
        done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        if done.returncode:
            print(done.stdout, done.stderr)
        lines = done.stdout.strip().splitlines() or ["pytest did not start"]
        self.report.check(not done.returncode, lines[-1])
        for line in lines:
            if line.startswith(("SKIPPED", "FAILED", "ERROR")):
                self.report.line(f"  - {line}")

    def ours(self) -> None:
        """The two rates come first, so that a short run has them."""
        report, callers = self.report, self.scale.callers
        bandwidth = timing.bandwidth(self.device)
        report.line(f"- memory bandwidth: {bandwidth / 1e9:.0f} GB/s")
        with serving(self.scale) as subject:
            self._name_kernels(subject.runner.stage.model.kernels)
            share = self._http_rates(subject) * timing.token_bytes(SHAPES[self.scale.shape]) / bandwidth
            report.target("one caller's share of the bandwidth", share, 0.8)
            self._invariance(subject, 1)
            self.logprobs, self.rate = subject.logprobs(), subject.engine_rate(callers)
            report.line(f"- {callers} callers at the engine: {self.rate:.0f} tokens/s")
            for name, seconds in timing.step_times(subject.runner, callers):
                report.line(f"- a step of {name}: {1000 * seconds:.2f} ms")

    def reference(self) -> None:
        with serving(self.scale, kernels=KernelChoice.TORCH, kv_cache_tokens=1024) as subject:
            self.expected = subject.logprobs()
        self._compare("our", self.logprobs, self.expected)

    def layouts(self) -> None:
        if self.ranks == 1:
            self.report.line("- there is one GPU, so NCCL did not run")
        expected, prompt = self.expected, torch.tensor(self.scale.prompt)
        if expected is not None:
            expected = expected[:-1].gather(1, prompt[1:, None])[:, 0]
        for layout in layouts(SHAPES[self.scale.shape], self.ranks):
            with self.report.section(str(layout), level=3), launched(self.scale, layout) as server:
                self._http_rates(server)
                self._compare("its", server.prompt_logprobs(), expected)
                self._invariance(server, layout.tensor)

    def baselines(self) -> None:
        kinds: dict[str, dict[str, object]] = {"the torch back end": {"kernels": KernelChoice.TORCH}}
        if self.device == "cuda":
            from gpu_check.baselines import Cublas, CublasAndFlash

            kinds = {
                "cuBLAS and torch's FlashAttention": {"kind": CublasAndFlash, "unpaged": True},
                "cuBLAS and our attention": {"kind": Cublas},
            }
        for name, options in kinds.items():
            with serving(self.scale, **options) as subject:  # type: ignore[arg-type]
                self._compare(f"with {name},", subject.logprobs(), self.expected)
                self._against(name, subject.engine_rate(self.scale.callers), 0.9)

    def transformers(self) -> None:
        if SHAPES[self.scale.shape].is_recurrent:
            self.report.line("- transformers did not run: its continuous batching takes no recurrent layers")
            return
        self._against("transformers' continuous batching", transformers_rate(self.scale, self.device), 1)

    def _name_kernels(self, kernels: Kernels) -> None:
        if self.device == "cuda":
            self.report.check(kernels.name == "triton", f"the server chose {kernels.compiler or kernels.name}")

    def _http_rates(self, server: Server) -> float:
        """Returns the rate for one caller. Each round is reported as it ends."""
        rounds, callers = [], self.scale.callers
        text = "- {} over HTTP: one caller {:.1f} tokens/s, " + f"{callers} callers " + "{:.0f} tokens/s"
        for number in range(1, self.scale.rounds + 1):
            rounds.append((server.http_rate(1), server.http_rate(callers)))
            self.report.line(text.format(f"round {number}", *rounds[-1]))
        single, many = map(statistics.median, zip(*rounds, strict=True))
        self.report.line(text.format("median", single, many))
        return float(single)

    def _invariance(self, server: Server, tensor_parallel: int) -> None:
        alone, together = server.replies()
        others = {"change in a crowd": together}
        if (first := self.replies.setdefault(tensor_parallel, alone)) is not alone:
            others["differ from an earlier layout's of this tensor-parallel size"] = first
        for text, replies in others.items():
            changed = sum(a != b for a, b in zip(alone, replies, strict=True))
            self.report.check(not changed, f"{changed} of {len(alone)} replies over HTTP {text}")

    def _compare(self, whose: str, found: Tensor | None, expected: Tensor | None) -> None:
        if found is None or expected is None:
            self.report.line("- log-probabilities were not compared, since an earlier part did not give them")
            return
        error = (found - expected).abs()
        text = f"{whose} log-probabilities differ from torch's by {error.mean():.4f}, and at most by {error.max():.4f}"
        self.report.check(bool(error.mean() < _MOST_ERROR and error.max() < 10 * _MOST_ERROR), text)

    def _against(self, name: str, rate: float, least: float) -> None:
        self.report.line(f"- {name}, {self.scale.callers} callers at the engine: {rate:.0f} tokens/s")
        if self.rate:
            self.report.target("our rate over that", self.rate / rate, least)


_PARTS = {
    "ours": "Our kernels",
    "reference": "The torch back end",
    "layouts": "Layouts of all the GPUs",
    "tests": "The tests marked gpu",
    "baselines": "The same engine without batch invariance",
    "transformers": "transformers",
}


def main(
    shape: Annotated[str | None, typer.Option(help="A built-in shape, if not llama-3-8b (or tiny on a CPU).")] = None,
    report: Annotated[Path, typer.Option(help="Where to write the report.")] = Path("build/gpu_check.md"),
    skip: Annotated[list[str] | None, typer.Option(help=f"A part to leave out: {', '.join(_PARTS)}.")] = None,
    rounds: Annotated[int, typer.Option(help="Each rate of our engine is the median of so many.", min=1)] = 3,
    tune: Annotated[bool, typer.Option("--tune", help="Time candidate matrix tiles, and do nothing else.")] = False,
) -> None:
    """Prove and measure the GPU back end, with random weights. Without a GPU, do a dry run at a tiny size."""
    on_gpu = torch.cuda.is_available()
    shape = shape or ("llama-3-8b" if on_gpu else "tiny")
    if shape not in SHAPES:
        raise typer.BadParameter(f"it must be one of {', '.join(SHAPES)}", param_hint="--shape")
    if unknown := set(skip or []) - set(_PARTS):
        raise typer.BadParameter(f"there is no part {unknown.pop()}", param_hint="--skip")
    if tune and not on_gpu:
        raise typer.BadParameter("it needs a GPU", param_hint="--tune")
    out = Report(report)
    if cause := unusable_gpu():
        out.check(False, f"this machine has an NVIDIA GPU that torch cannot use: {cause}")
        raise typer.Exit(1)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("nemo_inference").setLevel(logging.INFO)
    machine = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if on_gpu else "a CPU: no GPU code ran"
    names = ["torch", "transformers", *["triton"] * on_gpu]
    out.line(f"# {shape} in bfloat16 on {machine}\n")
    out.line(", ".join(f"{name} {importlib.import_module(name).__version__}" for name in names))
    if tune:
        from gpu_check import tune as tuning

        for line in tuning.tune(SHAPES[shape]):
            out.line(f"- {line}")
        return
    if on_gpu:
        check = Check(CheckSize(shape, 256, 1, rounds), "cuda", torch.cuda.device_count(), out)
    else:
        check = Check(CheckSize(shape, 4, 16, rounds), "cpu", 2, out)
    for part, title in _PARTS.items():
        if part not in (skip or []):
            with out.section(title):
                getattr(check, part)()
            gc.collect()
    out.line(f"\n{out.failures} check(s) failed.")
    raise typer.Exit(bool(out.failures))


if __name__ == "__main__":
    typer.run(main)
