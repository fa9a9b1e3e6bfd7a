"""Adapters in the Triton back end's graphs, and the check of their kernels."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.names import module_of
from nemo_inference.errors import StartupError
from nemo_inference.runner.adapter_check import check_adapter_kernels
from nemo_inference.runner.adapters import AdapterLoader
from nemo_inference.storage.low_rank import LowRank
from tests.runner.test_triton_runner import assert_close
from tests.runner.triton_engine import CHECKPOINT, QUERIES, asking, make_runner
from tests.support.backends import HAS_GPU, TRITON_MARKS, triton_gpu, triton_kernels
from tests.support.graphs import stand_in_gpu

pytestmark = [*TRITON_MARKS, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
triton_gpu()

from nemo_inference.kernels.cuda.adapters import TermTable  # noqa: E402


def random_adapter(rank, seed):
    torch.manual_seed(seed)
    shapes = {
        module_of(it.name): it.shape for it in slots(CHECKPOINT.architecture) if it.layer == 1 and "fc1" in it.module
    }
    return {name: LowRank(torch.randn(rank, it[1]) / 4, torch.randn(it[0], rank) / 4) for name, it in shapes.items()}


@pytest.mark.slow
def test_graphs_replay_any_adapters_and_are_captured_anew_only_for_a_larger_one():
    adapters = {"a": random_adapter(4, 0), "b": random_adapter(8, 1), "c": random_adapter(20, 2)}
    queries = [replace(QUERIES[1], max_tokens=2, adapter=id) for id in ("b", "", "a", "c")]
    settings, reference = make_runner(triton=False)
    AdapterLoader(CHECKPOINT, reference.stage).start(adapters)
    with asking(settings, reference) as ask:
        expected = ask(queries)
    assert len({tuple(logprobs) for _, logprobs in expected}) == 4
    with nullcontext() if HAS_GPU else stand_in_gpu(), patch.object(type(triton_kernels(None)), "needs_check", False):
        settings, runner = make_runner(triton=True)
        loader, graphs = AdapterLoader(CHECKPOINT, runner.stage), runner.stage.graph_runner._adapted_graphs
        loader.start({"a": adapters["a"]})
        captured = dict(graphs)
        loader.start({"b": adapters["b"]})
        with asking(settings, runner) as ask:
            assert_close(together := ask(queries[:3]), expected[:3])
            assert graphs == captured
            assert HAS_GPU or graphs[4].replays
            loader.start({"c": adapters["c"]})
            assert graphs.keys() == captured.keys()
            assert graphs != captured
            alone, larger = ask([queries[0], queries[3]])
    assert alone == together[0]
    assert_close([larger], expected[3:])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda adapters: 1, None),
        (lambda adapters: 1.1, "terms differ from the torch back end's"),
        pytest.param(lambda adapters: 1.001, "no adapter gets other bits", marks=pytest.mark.slow),
        pytest.param(
            lambda adapters: 1 + 0.001 * (len(adapters) == 1), "with an adapter gets other bits", marks=pytest.mark.slow
        ),
    ],
)
@torch.inference_mode()
def test_the_check_passes_the_kernels_and_notices_a_fault(monkeypatch, fault, message):
    def add(table, gpu, op, context, x, sums, out, add=TermTable.add):
        add(table, gpu, op, context, x, sums * fault(context.adapters), out)

    monkeypatch.setattr(TermTable, "add", add)
    kernels = triton_kernels(torch.float16)
    with pytest.raises(StartupError, match=f"{message}.*--kernels torch") if message else nullcontext():
        check_adapter_kernels(kernels)
    assert (kernels.matrices, kernels._terms) == ({}, {})
