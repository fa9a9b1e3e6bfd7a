"""Generation through the Triton kernels, in padded steps with two in flight. They run as graphs, or stand-ins."""

import json
import re
import subprocess
import sys
import weakref
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch

from nemo_inference.architecture import LayerSpec, RecurrenceSpec
from nemo_inference.checkpoints.random_weights import random_tensors
from nemo_inference.errors import StartupError, StepError
from nemo_inference.frontend.model import LoadedModel
from nemo_inference.query import LogitBias, Query, Sampling, Scoring
from nemo_inference.runner import draft_choice, loading
from nemo_inference.runner.loading import differing_sizes
from nemo_inference.runner.runner import ModelRunner, rank_facts
from nemo_inference.settings import KernelChoice, Settings
from tests.checkpoints.recordings import assert_gives_recordings, fixture
from tests.runner.triton_engine import CHECKPOINT, QUERIES, VOCAB_SIZE, asking, make_runner
from tests.support.backends import HAS_GPU, TRITON_MARKS, triton_kernels
from tests.support.crowds import replies_alone, replies_together, varied_requests
from tests.support.drafts import free_drafts
from tests.support.graphs import StandInGraph, capturing, stand_in_gpu
from tests.support.quantized_forms import with_forms
from tests.support.servers import PATIENCE, command, in_process

pytestmark = [*TRITON_MARKS, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(scope="module")
def expected():
    with asking(*make_runner(triton=False)) as ask:
        return ask(QUERIES)


@pytest.fixture(scope="module")
def loaded(expected):
    with nullcontext() if HAS_GPU else stand_in_gpu():
        yield make_runner(triton=True)


def assert_close(answers, expected):
    for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(answers, expected, strict=True):
        assert tokens == expected_tokens
        assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)


def test_graphs_carry_recurrent_states_and_the_block_tables_of_several_cache_groups():
    layer = CHECKPOINT.architecture.layers[0]
    full, sliding = (LayerSpec(replace(layer.attention, window=it, output_gate=True), None) for it in (0, 2))
    recurrent = LayerSpec(None, None, recurrence=RecurrenceSpec("gated_delta", 2, 1, 8, 8, 4))
    shape = replace(CHECKPOINT.architecture, layers=(recurrent, sliding, full))
    checkpoint = replace(CHECKPOINT, architecture=shape, tensors=random_tensors(shape))
    with asking(*make_runner(False, checkpoint)) as ask:
        expected = ask(QUERIES[:2])
    with nullcontext() if HAS_GPU else stand_in_gpu(), asking(*make_runner(True, checkpoint)) as ask:
        assert_close(ask(QUERIES[:2]), expected)


def test_graphs_replay_quantised_weights():
    shape = replace(CHECKPOINT.architecture, layers=CHECKPOINT.architecture.layers[:1])
    checkpoint = with_forms(replace(CHECKPOINT, architecture=shape), lambda slot: "gptq")
    with asking(*make_runner(False, checkpoint)) as ask:
        expected = ask(QUERIES[3:])
    with nullcontext() if HAS_GPU else stand_in_gpu(), asking(*make_runner(True, checkpoint)) as ask:
        assert_close(ask(QUERIES[3:]), expected)


def test_triton_generates_what_torch_does_and_the_same_bits_alone(loaded, expected):
    assert [len(tokens) for tokens, _ in expected] == [3, 4, 2, 2]
    assert loaded[1].replicas[0].depth == 2
    with asking(*loaded) as ask:
        assert_close(together := ask(QUERIES), expected)
        assert [ask([query])[0] for query in QUERIES[:2]] == together[:2]
    assert HAS_GPU or all(graph.replays > 1 for graph in loaded[1].stage.graph_runner._graphs.values())


def test_speculation_on_triton_changes_no_bit(loaded):
    settings, runner = loaded
    looping = Sampling(LogitBias(np.array([7]), np.array([30], np.float32)), 1.1, 0.5, temperature=0)
    query, steps = Query([7, 7, 7, 7], 5, looping, Scoring()), []
    with patch.object(runner.replicas[0], "submit", wraps=runner.replicas[0].submit) as submit:
        for speculation in True, False:
            with asking(replace(settings, speculation=speculation), runner) as ask:
                steps.append((ask([query]), [row.drafts for call in submit.call_args_list for row in call.args[0]]))
            submit.reset_mock()
    (answer, drafts), (plain_answer, no_drafts) = steps
    assert (answer, drafts, no_drafts) == (plain_answer, [0, 2, 0], [0] * 5)


def test_a_draft_model_replays_its_own_graphs_and_changes_no_bit(loaded, monkeypatch):
    query = Query([5, 6], 9, Sampling(temperature=0.8, seed=2), Scoring())
    with asking(*loaded) as ask:
        expected = ask([query])
    monkeypatch.setattr(draft_choice, "random_checkpoint", lambda name: CHECKPOINT)
    settings, runner = make_runner(triton=True, draft_model="tiny", random_weights=True)
    with free_drafts() as timed, patch.object(runner.replicas[0], "submit", wraps=runner.replicas[0].submit) as submit:
        runner.replicas = list(map(timed, runner.replicas))
        with asking(settings, runner) as ask:
            assert ask([query]) == expected
    assert submit.call_count < 8
    assert HAS_GPU or all(graph.replays for graph in runner.stage.draft_model.graph_runner._graphs.values())


@pytest.mark.parametrize(
    "read", [torch.Tensor.item, torch.Tensor.tolist, bool, lambda x: x[x > 0], lambda x: x + torch.tensor([1.0])]
)
def test_the_stand_in_graph_refuses_what_needs_the_host(read):
    x = torch.ones(1)
    with pytest.raises(RuntimeError), torch.inference_mode(), capturing(StandInGraph()):
        read(x)


@torch.inference_mode()
def test_the_stand_in_graph_runs_nothing_until_it_is_replayed_on_the_same_storage():
    x, out = torch.ones(2), torch.zeros(2)
    with capturing(graph := StandInGraph()):
        out += x.double().float() * 2
    assert out.tolist() == [0, 0]
    x[1] = 5
    graph.replay()
    assert out.tolist() == [2, 10]


def test_a_triton_row_with_no_token_fails_alone_while_its_next_step_is_in_flight(loaded, expected):
    hopeless = Query([3], 5, min_tokens=5, stop_ids=frozenset(range(VOCAB_SIZE)))
    with asking(*loaded) as ask:
        with pytest.raises(StepError, match="not finite"):
            ask([hopeless])
        assert_close(ask(QUERIES[3:]), expected[3:])


@torch.inference_mode()
def test_the_probe_at_start_up_passes_triton_and_notices_a_size_that_rounds_otherwise(loaded):
    model, graph_runner = loaded[1].stage.model, loaded[1].stage.graph_runner

    def skewed(batch, hidden, size):
        return graph_runner(batch, hidden, size) * (1 + 1e-6 * (size == 4))

    skewed.sizes = graph_runner.sizes
    assert differing_sizes(model, skewed, 3) == [4]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (None, "graphs for steps of 4 tokens give other bits"),
        (RuntimeError("no"), "while a CUDA graph was captured: no"),
    ],
)
@torch.inference_mode()
def test_a_graph_that_differs_or_cannot_be_captured_stops_the_start(loaded, monkeypatch, error, message):
    settings, runner = loaded
    monkeypatch.setattr(loading, "CudaGraphRunner", lambda *_: Mock(capture=Mock(side_effect=error)))
    monkeypatch.setattr(loading, "differing_sizes", lambda *_: [4])
    with pytest.raises(StartupError, match=f"{message}.*--kernels torch"):
        loading._graph_runner(runner.stage.model, settings, runner.ranks, 16, 4)


def test_a_closed_runner_holds_no_memory_and_no_graph():
    with nullcontext() if HAS_GPU else stand_in_gpu(), patch.object(type(triton_kernels(None)), "needs_check", False):
        _, runner = make_runner(triton=True)
    model, graphs = runner.stage.model, runner.stage.graph_runner
    references = list(map(weakref.ref, [model.gpt, model.kernels._cache, graphs, *graphs._graphs.values()]))
    del model, graphs
    runner.close()
    assert [reference() for reference in references] == [None] * len(references)


def test_ranks_and_stored_jobs_know_triton_s_version(loaded):
    settings, runner = loaded
    version = f"Triton {sys.modules['triton'].__version__}"
    assert version in rank_facts(CHECKPOINT, settings, runner.stage.model.kernels).values()
    with patch("nemo_inference.frontend.model.ModelRunner", lambda *_: runner):
        model = LoadedModel(settings, CHECKPOINT)
    model.start()
    assert model.stop()
    assert model.fingerprint().arithmetic["compiler"] == version


@pytest.mark.slow
def test_triton_on_two_ranks_generates_what_torch_does_on_one_in_each_layout(expected, tmp_path):
    program = [sys.executable, "-m", "tests.runner.triton_engine"]
    ranks = [subprocess.Popen([*program, rank, tmp_path / "store"], stdout=subprocess.PIPE) for rank in "01"]
    try:
        output, _ = [rank.communicate(timeout=2 * PATIENCE)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    tensor, pipeline, data = (json.loads(line) for line in output.splitlines()[-3:])
    for together, alone in tensor, pipeline, data:
        assert_close(together, expected)
        assert alone == together[1:2]
    assert pipeline == data


@pytest.mark.gpu
def test_a_triton_step_is_one_copy_each_way_and_one_graph(loaded):
    queries = [replace(query, max_tokens=20, scoring=None, stop_ids=frozenset()) for query in QUERIES[1:]]
    with asking(*loaded) as ask, torch.profiler.profile() as profile:
        ask(queries)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert {key: count for key, count in counts.items() if re.search("HtoD|DtoH", key)} == {
        "Memcpy HtoD (Pinned -> Device)": 21,  # the last step's sampling has no next step to travel with
        "Memcpy DtoH (Device -> Pinned)": 20,
    }
    assert counts["cudaGraphLaunch"] == 20


@pytest.mark.gpu
def test_the_command_is_batch_invariant_on_triton_under_preemption():
    requests = varied_requests(24, 600, 40)
    with command("llama-3.2-1b", "--random-weights", "--kv-cache-tokens", 1024, "--max-batch-size", 16) as server:
        assert replies_together(server, requests) == replies_alone(server, requests)
        assert "triton kernels on cuda" in "".join(server.log)
        assert "WARNING" not in "".join(server.log)


@pytest.mark.gpu
def test_a_gpu_refuses_what_does_not_fit_and_caches_no_more_than_a_full_batch_needs():
    settings = Settings("tiny", gpu_memory_fraction=1e-6)
    with pytest.raises(StartupError, match="the model does not fit"):
        ModelRunner(CHECKPOINT, settings)
    with pytest.raises(StartupError, match=r"--kv-cache-tokens 10000000000 needs \d+ MiB"):
        ModelRunner(CHECKPOINT, Settings("tiny", kv_cache_tokens=10**10, max_batch_size=2))
    runner = ModelRunner(CHECKPOINT, Settings("tiny", max_batch_size=2))
    with asking(Settings("tiny", max_batch_size=2), runner) as ask:
        assert len(ask([Query([1] * 8000, 3, Sampling(temperature=0))])[0][0]) == 3
    assert runner.replicas[0].cache_blocks * 32 == 2 * 8192


@pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU")
def test_asking_for_triton_without_a_gpu_is_refused():
    with pytest.raises(StartupError, match="--kernels triton: torch finds no CUDA device"):
        ModelRunner(CHECKPOINT, Settings("tiny", kernels=KernelChoice.TRITON))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["legacy_gpt_tp2", "mcore_nemotron_zarr"])
def test_triton_gives_nemo_s_replies(name):
    with in_process(fixture(name), kernels=KernelChoice.TRITON, kv_cache_tokens=1024) as server:
        assert_gives_recordings(server, name)


@pytest.mark.gpu
def test_nemo_s_launch_line_predicts_on_triton_at_its_default_precision():
    line = [f"gpt_model_file={fixture('mcore_llama_torch_dist')}", "inference.greedy=True", "prompts=[a,b,c]"]
    done = subprocess.run([sys.executable, "scripts/megatron_gpt_eval.py", *line], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "float16, triton kernels on cuda" in done.stderr
    assert "'sentences': ['a" in done.stdout
