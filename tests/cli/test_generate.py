import json
import os
import re
import signal
import subprocess
import sys
import weakref
from typing import Annotated

import numpy as np
import pytest
import torch
import typer

from nemo_inference import Generator
from nemo_inference.cli.options import SHARED, with_settings
from nemo_inference.offline.generator import _OPTIONS
from nemo_inference.settings import Settings
from tests.support.batches import batch_file, bodies, jsonl, live_choices, seeded
from tests.support.jobs import as_srun, as_torchrun, job
from tests.support.servers import until

CPU = ["--kernels", "cpu", "--threads", 1]


@pytest.fixture(scope="module")
def generator(tiny_model):
    with Generator(tiny_model, kernels="cpu", threads=1, max_batch_size=64) as generator:
        yield generator


def run(*arguments, places=({},)):
    with job(places, "generate", *arguments, *CPU) as ranks:
        return ranks.codes(), ranks.output(), ranks.log()


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def choices(results):
    return [(result["index"], result["choices"]) for result in results]


def test_a_run_stopped_again_and_again_ends_with_an_uninterrupted_run_s_choices(tiny_model, generator, tmp_path):
    asked, input, output = bodies(200, max_tokens=30, ignore_eos=True), tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    input.write_bytes(jsonl(asked))
    arguments, sizes = [tiny_model, "-i", input, "-o", output], [0]
    for number, code in (signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGKILL, -9):
        with job([{}], "generate", *arguments, *CPU, "--max-batch-size", 1) as ranks:
            until(lambda: output.exists() and output.stat().st_size > sizes[-1])
            os.kill(ranks.ranks[0].pid, number)
            assert ranks.codes() == [code]
            sizes.append(output.stat().st_size)
            if len(sizes) == 2:
                seed = int(ranks.log().partition("the seed is ")[2].split()[0])
    input.write_bytes(jsonl(asked[1:]))
    assert "the input has changed" in run(*arguments)[2]
    input.write_text(jsonl(asked).decode(), "utf-8-sig", newline="\r\n")
    assert "temperature has changed" in run(*arguments, "--temperature", 0.5)[2]
    assert output.stat().st_size == sizes[-1]
    codes, _, log = run(*arguments, "--pipeline-parallel", 2, places=as_srun(2))
    assert (codes, "200 of 200 lines," in log, "bits may differ" in log) == ([0, 0], True, False)
    assert choices(parsed(whole := output.read_text())) == choices(generator.generate(asked, seed=seed))
    codes, _, log = run(*arguments)
    assert (codes, "200 of 200 lines are done already" in log, output.read_text()) == ([0], True, whole)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl", "out.jsonl.progress"]


def test_arguments_are_answered_on_standard_output_under_torchrun(tiny_model, tiny):
    options = ["--chat", "--seed", 3, "--max-tokens", 5, "--fields", '{"n": 2}', "--data-parallel", 2]
    codes, output, _ = run(tiny_model, "fox", "{dog", *options, places=as_torchrun(2))
    expected = [tiny.chat(text, n=2, max_tokens=5, seed=3 + n * 2**32) for n, text in enumerate(["fox", "{dog"])]
    assert (codes, choices(parsed(output))) == ([0, 0], [(n, it["choices"]) for n, it in enumerate(expected)])
    assert parsed(output)[0]["text"] == expected[0]["choices"][0]["message"]["content"]


def test_vllm_s_spellings_name_the_same_settings():
    app, seen = typer.Typer(), []

    @app.command()
    @with_settings
    def command(settings, prompts: Annotated[list[str] | None, typer.Argument()] = None):
        seen.append((settings, prompts))

    ours = "m a b --tensor-parallel 2 --pipeline-parallel 3 --max-batch-size 5 --expert-parallel --no-prefix-cache"
    theirs = "--model m a b --tensor-parallel-size 2 -pp 3 --max-num-seqs 5 --enable-expert-parallel"
    for arguments in ours, theirs + " --no-enable-prefix-caching":
        app(arguments.split(), standalone_mode=False)
    sizes = {"tensor_parallel": 2, "pipeline_parallel": 3, "max_batch_size": 5}
    assert seen == [(Settings("m", expert_parallel=True, prefix_cache=False, **sizes), ["a", "b"])] * 2


def test_a_batch_file_gets_a_batch_s_lines_and_a_failure_sets_the_exit_code(tiny_model, tiny, tmp_path):
    (tmp_path / "in").write_bytes(batch_file([*bodies(3), {"prompt": [999]}]))
    codes, output, log = run(tiny_model, "-i", tmp_path / "in", "--seed", 5)
    *good, bad = parsed(output)
    assert [(it["custom_id"], it["response"]["body"]["choices"]) for it in good] == live_choices(tiny, bodies(3), 5)
    assert (codes, bad["response"]["status_code"], "index 3 failed: prompt: the token id" in log) == ([3], 400, True)


def test_standard_input_and_the_output_are_checked_before_torch_is_loaded(tmp_path):
    (output := tmp_path / "out").write_text("mine")
    line = [sys.executable, "-X", "importtime", "-m", "nemo_inference", "generate", "-o", output]
    for data, words in {"a": f"{output} exists", "\n": "standard input: it holds no request"}.items():
        done = subprocess.run(line, input=data, capture_output=True, text=True)
        assert (done.returncode, done.stderr.splitlines()[-1].startswith(f"error: {words}")) == (1, True)
        assert " torch\n" not in done.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "mine")]


def test_bad_options_are_named(tiny_model):
    assert run(tiny_model, "a", "--top-p", 2)[2].startswith("error: top_p: ")
    assert run(tiny_model, "-i", "absent")[2] == "error: cannot read absent: No such file or directory\n"
    assert "--fields" in run(tiny_model, "a", "--fields", "[1]")[2]
    assert run(tiny_model, "a", "--chat", "--fields", '{"logprobs": 2}')[2].startswith("error: logprobs: ")


def test_the_class_refuses_a_launcher_s_other_size_and_has_no_use_for_a_key(tiny_model, monkeypatch):
    monkeypatch.setenv("NEMO_INFERENCE_API_KEY", "")
    Generator(tiny_model, kernels="cpu").close()
    for name, value in as_torchrun(2)[0].items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ValueError, match="world size does not match"):
        Generator(tiny_model)


def test_the_class_takes_every_form_of_prompt_and_gives_errors_in_place(generator, tiny):
    message = [{"role": "user", "content": "fox"}]
    own = {"messages": message, "max_completion_tokens": 2, "custom_id": "x"}
    results = generator.generate(["the fox", [5, 6], message, own, [999]], max_tokens=4, seed=9)
    asked = [{"prompt": "the fox"}, {"prompt": [5, 6]}, {"messages": message}, {"messages": message, "max_tokens": 2}]
    for result, body in zip(results, seeded(asked, 9), strict=False):
        url = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        assert result["choices"] == tiny.ok("POST", url, {"max_tokens": 4} | body).json["choices"]
    assert (results[0]["text"], results[3]["custom_id"]) == (results[0]["choices"][0]["text"], "x")
    assert [result["error"] and result["error"]["param"] for result in results] == [None] * 4 + ["prompt"]
    assert generator.generate([]) == []


def test_the_class_takes_and_returns_token_ids_and_scores_its_rollouts_exactly(generator):
    ids, fields = [5, 6, 7], {"max_tokens": 40, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    forms = [ids, np.array(ids), torch.tensor(ids), [*np.array(ids)], {"prompt_token_ids": torch.tensor(ids)}]
    rollouts = generator.generate(forms, seed=np.int64(3), **fields)
    assert [(it["prompt_token_ids"], len(it["token_ids"])) for it in rollouts] == [(ids, 40)] * 5
    whole = torch.tensor([ids + it["token_ids"] for it in rollouts])
    for rollout, scored in zip(rollouts, generator.generate(whole, echo=True, logprobs=0, max_tokens=0), strict=True):
        sampled, found = (it["choices"][0]["logprobs"]["token_logprobs"] for it in (rollout, scored))
        assert found[len(ids) :] == sampled
    [chat] = generator.generate(["fox"], chat=True, max_tokens=2, return_token_ids=True, prompt_logprobs=0)
    assert len(chat["prompt_token_ids"]) == len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    for wrong in {"prompt_token_ids": "fox"}, {"prompt_token_ids": ids, "prompt": "fox"}, torch.ones(2), object():
        with pytest.raises(ValueError, match=r"prompts\[0\]"):
            generator.generate([wrong])


def test_the_class_yields_results_as_they_finish(generator):
    asked = [{"prompt": "fox", "max_tokens": count, "ignore_eos": True} for count in (60, 1)]
    assert choices(generator.as_completed(asked, seed=1)) == choices(generator.generate(asked, seed=1))[::-1]
    with pytest.raises(ValueError, match="max_token"):
        generator.as_completed(["fox"], max_token=1)


def test_a_line_gets_the_error_that_the_route_gives(generator, tiny):
    wrong = [{"stop_token_ids": 5}, {"logit_bias": []}, {"response_format": "json"}, {"n": "2"}, {"messages": [3]}]
    asked = [{"messages": [{"role": "user", "content": "a"}]} | fields for fields in wrong]
    errors = [tiny.request("POST", "/v1/chat/completions", body).json["error"] for body in asked]
    assert [result["error"] for result in generator.generate(asked)] == errors


def test_the_class_refuses_what_it_cannot_use(generator, tiny_model):
    with pytest.raises(TypeError, match="a list"):
        generator.generate("fox")
    with pytest.raises(ValueError, match="max_token: this field is not supported"):
        generator.generate(["fox"], max_token=1)
    with pytest.raises(ValueError, match=r"prompts\[1\]"):
        generator.generate(["fox", None])
    with pytest.raises(TypeError, match="no option port"):
        Generator(tiny_model, port=1)
    for threads in 0, 10**6:
        with pytest.raises(ValueError, match="threads must be from 1 to 1024"):
            Generator(tiny_model, threads=threads)
    with pytest.raises(ValueError, match="one of tiny, "):
        Generator("huge", random_weights=True)


def test_the_class_has_the_command_s_options():
    assert {"model", *_OPTIONS} == SHARED.keys()


def test_a_variable_that_only_serve_reads_is_said_to_have_no_effect(tiny_model, monkeypatch):
    monkeypatch.setenv("NEMO_INFERENCE_MAX_QUEUE", "1")
    monkeypatch.setenv("NEMO_INFERENCE_THREADS", "1")
    assert re.findall(r"(\w+) is not a setting of generate", run(tiny_model, "-i", "absent")[2]) == [
        "NEMO_INFERENCE_MAX_QUEUE"
    ]


@pytest.mark.parametrize("command", [["bench", "absent.json"], ["inspect", "absent"], ["convert", "absent", "out"]])
def test_a_command_that_reads_no_variable_says_so(command, tmp_path):
    arguments = [command[0], *(tmp_path / name for name in command[1:])]
    with job([{"NEMO_INFERENCE_DTYPE": "float32"}], *arguments) as ranks:
        assert ranks.codes() == [1]
        assert re.search(rf"NEMO_INFERENCE_DTYPE is not a setting of .*{command[0]}", ranks.log())


def test_the_package_loads_no_torch_and_the_class_no_web_framework(tiny_model):
    program = f"""
import sys, nemo_inference
assert "torch" not in sys.modules
with nemo_inference.Generator({tiny_model!r}, kernels="cpu") as generator:
    results = generator.generate(["fox", [{{"role": "user", "content": "fox"}}]], max_tokens=2)
assert [result["error"] for result in results] == [None, None]
assert not sys.modules.keys() & {{"flask", "werkzeug", "waitress"}}
"""
    as_a_user = {name: value for name, value in os.environ.items() if name != "TORCHDYNAMO_DISABLE"}
    subprocess.run([sys.executable, "-c", program], check=True, env=as_a_user)


def test_closing_the_class_frees_its_model_at_once(tiny_model):
    generator = Generator(tiny_model, kernels="torch")
    model = generator._loaded.runner.stage.model
    references = [weakref.ref(it) for it in (model.gpt, model.kernels._cache)]
    del model
    generator.close()
    assert [reference() for reference in references] == [None, None]
