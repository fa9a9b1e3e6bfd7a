"""Updates and sleep beside adapters, draft models, packed and quantised weights, CUDA graphs and several replicas."""

import os
import signal
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from nemo_inference import Generator
from nemo_inference.command import Sleep, Wake
from tests.checkpoints.test_gguf import mixed, with_first_scale  # noqa: F401 (a fixture)
from tests.runner.triton_engine import QUERIES, asking, make_runner
from tests.support.adapters import save_adapter
from tests.support.backends import HAS_GPU, ON_TRITON, triton_kernels
from tests.support.graphs import stand_in_gpu
from tests.support.processes import processes_of
from tests.support.servers import command, together, until
from tests.training.ranks import SMALL, answers
from tests.training.test_updates import ADMIN, fresh, save_changed

BODY = {"prompt": list(range(3, 43)), "max_tokens": 2, "logprobs": 0, "seed": 1}


@pytest.mark.parametrize("tp_invariant", [False, True])
def test_adapters_and_a_draft_model_go_on_over_new_weights_that_twelve_bits_cannot_hold(
    tiny_model, tmp_path, tp_invariant
):
    """Zeros are kept in a list beside a packed matrix, which grows here and then shrinks."""
    save_adapter(adapter := tmp_path / "adapter", tiny_model)
    pruned = AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)
    for weight in pruned.parameters():
        weight.view(-1)[::3] = 0
    pruned.save_pretrained(new := tmp_path / "new")
    options = SMALL | {"dtype": "bfloat16", "tp_invariant": tp_invariant}

    def adapted(generator, name):
        return generator.generate([BODY | {"max_tokens": 8, "model": name}])[0]["choices"]

    with Generator(new, tokenizer=tiny_model, lora={"b": adapter}, **options) as generator:
        expected = adapted(generator, "b")
    with Generator(adapter, draft_model=tiny_model, **options) as generator:
        before = adapted(generator, None)
        generator.sleep(weights=True)
        generator.load_lora_adapter("b", adapter)
        generator.update_weights_from_disk(new)
        generator.wake()
        assert adapted(generator, None) == adapted(generator, "b") == expected != before
        generator.update_weights(AutoModelForCausalLM.from_pretrained(tiny_model))
        assert adapted(generator, "b") == before
        with pytest.raises(ValueError, match="holds an adapter"):
            generator.update_weights_from_disk(adapter)


def test_a_quantised_gguf_file_takes_only_another_like_it(mixed, tmp_path):  # noqa: F811
    old, twin = mixed
    new = with_first_scale(old, tmp_path, 0x30)
    with Generator(old, **SMALL) as generator:
        with pytest.raises(ValueError, match=r"stored as .*only such a checkpoint"):
            generator.update_weights({"decoder.final_layernorm.weight": torch.ones(1)})
        with pytest.raises(ValueError, match=r"stores its matrices \(unquantised\)"):
            generator.update_weights_from_disk(twin)
        generator.sleep(weights=True)
        generator.update_weights_from_disk(new)
        generator.wake()
        assert answers(generator) == fresh(new)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("_", ON_TRITON)
def test_wake_captures_the_graphs_again_after_a_large_step(_):
    with nullcontext() if HAS_GPU else stand_in_gpu(), patch.object(type(triton_kernels(None)), "needs_check", False):
        settings, runner = make_runner(triton=True)
        graphs = runner.stage.graph_runner
        with asking(settings, runner) as ask:
            before = ask(QUERIES[:2])
        with torch.inference_mode():
            graphs._buffers.wanted.fill_(graphs.sizes[-1] - 1)
            runner.commands.handlers[Sleep](Sleep())()
            assert not graphs.is_captured
            runner.commands.handlers[Wake](Wake())()
        assert graphs.is_captured
        with asking(settings, runner) as ask:
            assert ask(QUERIES[:2]) == before


@pytest.mark.slow
def test_every_worker_and_a_replica_that_starts_again_have_the_new_weights_and_adapters(tiny_model, tmp_path):
    _, new = save_changed(tiny_model, tmp_path / "new")
    save_adapter(adapter := tmp_path / "adapter", tiny_model)
    with Generator(new, lora={"a": adapter}, **SMALL) as generator:
        expected = generator.generate([BODY], model="a", seed=1)[0]["choices"]
    options = "--kernels", "cpu", "--threads", 1, "--admin-key", "admin", "--data-parallel", 2, "--http-workers", 2

    with command(tiny_model, *options) as server:

        def post(path, body=None):
            assert (reply := server.request("POST", path, body, **ADMIN)).status == 200, reply.data

        def replace(name):
            lives = "".join(server.log).count(" is back")
            os.kill(next(id for id, it in processes_of(server.process.pid).items() if it == name), signal.SIGKILL)
            until(lambda: "".join(server.log).count(" is back") > lives)

        def assert_new():
            replies = together(lambda _: server.complete(**BODY, model="a"), range(8))
            assert [(it["choices"], it["weight_version"]) for it in replies] == [(expected, "1")] * 8

        post("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(adapter)})
        post("/sleep?level=2")
        assert server.request("POST", "/v1/completions", BODY).status == 503
        post("/update_weights_from_disk", {"model_path": new})
        replace("nemo-rank-0")  # it comes back asleep
        post("/wake_up")
        assert_new()
        replace("nemo-rank-1")
        replace("nemo-worker-0")
        assert_new()
        Path(new, "config.json").touch()
        os.kill(next(id for id, it in processes_of(server.process.pid).items() if it == "nemo-rank-0"), signal.SIGKILL)
        until(lambda: f"{new} has changed" in "".join(server.log))
        assert_new()
