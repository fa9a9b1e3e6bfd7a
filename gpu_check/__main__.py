"""Runs the GPU tests, checks the logits and batch invariance, measures speed, and writes one report."""

import gc
import importlib.metadata
import logging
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
from gpu_check.subject import Scale, Subject, serving
from nemo_inference.checkpoints.random_weights import SHAPES
from nemo_inference.host import usable_cores
from nemo_inference.settings import KernelChoice

_MOST_ERROR = 0.05  # in a log-probability, on average; a wrong kernel is out by about 1


class Check:
    def __init__(self, scale: Scale, device: str, report: Report) -> None:
        self.scale, self.device, self.report = scale, device, report
        self.expected: Tensor | None = None
        self.rate = 0.0  # our engine's, with all callers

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

    def reference(self) -> None:
        with serving(self.scale, kernels=KernelChoice.TORCH, kv_cache_tokens=1024) as subject:
            self.expected = subject.logprobs()

    def ours(self) -> None:
        report, callers = self.report, self.scale.callers
        bandwidth = timing.bandwidth(self.device)
        report.line(f"- memory bandwidth: {bandwidth / 1e9:.0f} GB/s")
        with serving(self.scale) as subject:
            self._compare(subject)
            changed, count = subject.changed_replies()
            report.check(not changed, f"{changed} of {count} replies over HTTP change in a crowd")
            report.line(f"- one caller over HTTP: {(single := subject.http_rate(1)):.1f} tokens/s")
            report.target(
                "share of the bandwidth", single * timing.token_bytes(SHAPES[self.scale.shape]) / bandwidth, 0.8
            )
            report.line(f"- {callers} callers over HTTP: {subject.http_rate(callers):.0f} tokens/s")
            self.rate = subject.engine_rate(callers)
            report.line(f"- {callers} callers at the engine: {self.rate:.0f} tokens/s")
            for name, seconds in timing.step_times(subject.runner, callers):
                report.line(f"- a step of {name}: {1000 * seconds:.2f} ms")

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
                self._compare(subject)
                self._against(name, subject.engine_rate(self.scale.callers), 0.9)

    def transformers(self) -> None:
        self._against("transformers' continuous batching", transformers_rate(self.scale, self.device), 1)

    def _compare(self, subject: Subject) -> None:
        if self.expected is None:
            self.report.line("- no log-probabilities of the torch back end to compare with")
            return
        error, name = (subject.logprobs() - self.expected).abs(), subject.runner.stage.model.kernels.name
        text = f"{name} log-probabilities differ from torch's by {error.mean():.4f}, and at most by {error.max():.4f}"
        self.report.check(bool(error.mean() < _MOST_ERROR and error.max() < 10 * _MOST_ERROR), text)

    def _against(self, name: str, rate: float, least: float) -> None:
        self.report.line(f"- {name}, {self.scale.callers} callers at the engine: {rate:.0f} tokens/s")
        if self.rate:
            self.report.target("our rate over that", self.rate / rate, least)


_PARTS = {
    "tests": "The tests marked gpu",
    "reference": "The torch back end",
    "ours": "Our kernels",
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
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("nemo_inference").setLevel(logging.INFO)
    out = Report(report)
    machine = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if on_gpu else "a CPU: no GPU code ran"
    names = ["torch", "transformers", *["triton"] * on_gpu]
    out.line(f"# {shape} in bfloat16 on {machine}\n")
    out.line(", ".join(f"{name} {importlib.metadata.version(name)}" for name in names))
    if tune:
        from gpu_check import tune as tuning

        for line in tuning.tune(SHAPES[shape]):
            out.line(f"- {line}")
        return
    check = Check(
        Scale(shape, 256, 1, rounds) if on_gpu else Scale(shape, 4, 16, rounds), "cuda" if on_gpu else "cpu", out
    )
    for part, title in _PARTS.items():
        if part not in (skip or []):
            with out.section(title):
                getattr(check, part)()
            gc.collect()
    out.line(f"\n{out.failures} check(s) failed.")
    raise typer.Exit(bool(out.failures))


if __name__ == "__main__":
    typer.run(main)
