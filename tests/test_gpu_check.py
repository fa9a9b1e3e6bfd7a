import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from gpu_check import __main__ as command
from gpu_check.report import Report
from gpu_check.server import CheckSize, layouts
from gpu_check.subject import serving
from gpu_check.timing import step_times
from nemo_inference.checkpoints.random_weights import SHAPES
from nemo_inference.parallel import Layout

SCRIPT = Path(__file__).parents[1] / "scripts/gpu_check"


@pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels for Linux only")
@pytest.mark.slow
def test_the_gpu_check_runs_on_a_cpu_and_says_that_no_gpu_code_ran(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([SCRIPT, "--report", "report.md", "--rounds", "1"], cwd=tmp_path, env=environment, check=True)
    report = (tmp_path / "report.md").read_text()
    assert report.startswith("# tiny in bfloat16 on a CPU: no GPU code ran")
    assert "passed: 0 of 4 replies over HTTP change in a crowd" in report
    assert (report.count("- passed: "), report.count("(target "), report.count("### tensor")) == (12, 3, 3)
    assert report.index("round 1 over HTTP: one caller") < report.index("- passed")


def test_the_gpu_check_takes_a_hybrid_shape(tmp_path):
    check = command.Check(CheckSize("tiny-hybrid", 4, 16, 1), "cpu", 1, report := Report(tmp_path / "report.md"))
    with serving(check.scale) as subject:
        check.logprobs = subject.logprobs()
        check._invariance(subject, 1)
        assert len(list(step_times(subject.runner, 4))) > 0
    check.reference()
    check.transformers()
    assert ((tmp_path / "report.md").read_text().count("- passed: "), report.failures) == (2, 0)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (1, []),
        (2, [(2, 1, 1), (1, 2, 1), (1, 1, 2)]),
        (3, [(1, 1, 3), (1, 3, 1)]),
        (8, [(8, 1, 1), (4, 2, 1), (4, 1, 2), (1, 1, 8)]),
    ],
)
def test_each_layout_uses_every_gpu(gpus, expected):
    assert layouts(SHAPES["llama-3-8b"], gpus) == [Layout(*sizes) for sizes in expected]


def test_the_gpu_check_fails_on_a_gpu_that_torch_cannot_use(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "unusable_gpu", lambda: "the driver is old")
    with pytest.raises(typer.Exit) as caught:
        command.main(report=tmp_path / "report.md")
    assert caught.value.exit_code == 1
    assert (tmp_path / "report.md").read_text().endswith("torch cannot use: the driver is old\n")


def test_an_error_fails_its_section_of_the_report_and_a_missed_speed_does_not(tmp_path):
    report = Report(tmp_path / "report.md")
    with report.section("One"):
        report.target("share", 0.5, 0.8)
        raise RuntimeError("out of\nmemory")
    assert report.failures == 1
    assert "missed)\n- **FAILED**: RuntimeError: out of memory\n" in (tmp_path / "report.md").read_text()
