"""lm-evaluation-harness scores a model through our server as it does through transformers.

Run by scripts/check_harness, because the harness takes minutes to install.
"""

import os
from pathlib import Path

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.support.models import SMOL
from tests.support.servers import command


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def evaluate(backend, arguments):
    manager = TaskManager(include_path=os.getcwd(), include_defaults=False)
    run = lm_eval.simple_evaluate(backend, arguments, ["facts"], batch_size=4, device="cpu", task_manager=manager)
    scores = {
        f"{task} {metric}": value
        for task, row in run["results"].items()
        for metric, value in row.items()
        if isinstance(value, float) and "stderr" not in metric
    }
    return scores, flat([sample["resps"] for task in sorted(run["samples"]) for sample in run["samples"][task]])


def test_scores_and_every_answer_equal_those_of_the_hf_back_end(monkeypatch):
    with command(SMOL, "--dtype", "float32") as server:
        monkeypatch.chdir(Path(__file__).parent)
        scores, answers = evaluate("local-completions", f"model={SMOL},base_url={server.url}/v1/completions")
    expected_scores, expected_answers = evaluate("hf", f"pretrained={SMOL},dtype=float32")
    print(scores, expected_scores, sep="\n")
    assert len(scores) == 4
    assert scores == pytest.approx(expected_scores, abs=1e-5)
    assert answers == pytest.approx(expected_answers, abs=1e-3)
