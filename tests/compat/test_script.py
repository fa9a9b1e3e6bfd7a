"""`megatron_gpt_eval.py` on one rank, in this process."""

import ast
import contextlib
import io
import json
import logging
import re
import shlex
import socket
import subprocess
import sys

import pytest
import torch

from nemo_inference.compat import prompts
from nemo_inference.compat.megatron_gpt_eval import main
from tests.compat.recordings import FIXTURES, LLAMA, ROOT, recorded

RULE = "*" * 27
CASES = recorded(LLAMA)
MODEL = f"gpt_model_file={LLAMA}"
PAGE = f"{MODEL} server=True web_server=True"
GREEDY = "inference.greedy=True inference.add_BOS=False inference.tokens_to_generate=24"


@pytest.fixture
def run(monkeypatch, capsys, caplog, tmp_path):
    """Takes a line as a shell would, and gives what was printed between the two rules."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)
    caplog.set_level(logging.INFO, "nemo_inference")

    def run(line, read=ast.literal_eval):
        monkeypatch.setattr(sys, "argv", ["megatron_gpt_eval.py", *shlex.split(line)])
        main()
        first, *lines, last = capsys.readouterr().out.splitlines()
        assert first == last == RULE
        return read("".join(lines))

    return run


def test_nemo_s_ci_line_prints_one_list_and_leaves_no_trace_of_its_prompts(run, caplog, tmp_path):
    [reply] = run(
        f'{MODEL} prompts=["How to fix GPU memory? A:"] tensor_model_parallel_size=1 '
        "inference.tokens_to_generate=32 trainer.precision=32"
    )
    assert list(reply) == ["sentences", "tokens", "logprob", "full_logprob", "token_ids", "offsets"]
    assert reply["sentences"][0].startswith("How to fix GPU memory? A:")
    assert reply["tokens"][0][0] == "<s>"
    assert "memory?" not in caplog.text
    assert not list(tmp_path.iterdir())


def test_nemo_s_usage_line_runs_on_the_cpu_and_says_so_once(run, caplog):
    request, expected = CASES[2]
    [reply] = run(
        f"{MODEL} inference.greedy=True inference.add_BOS=True trainer.devices=1 trainer.num_nodes=1 "
        f"tensor_model_parallel_size=-1 pipeline_model_parallel_size=-1 'prompts=[{request['sentences'][0]},prompt2]'"
    )
    assert reply["sentences"][0].startswith(expected["sentences"][0])
    if not torch.cuda.is_available():
        [line] = [message for message in caplog.messages if "runs as float32" in message]
        assert "trainer.accelerator=gpu runs on the CPU" in line


def test_the_file_s_prompts_follow_the_config_s_in_dicts_of_two(run, tmp_path):
    request, expected = recorded(LLAMA, "/v1/chat/completions")[0]
    lines = ["When the class", CASES[0][1]["token_ids"][0][:6], request["messages"]]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    replies = run(f"{MODEL} {GREEDY} trainer.precision=32 prompts_jsonl=in.jsonl")
    assert [len(reply["offsets"]) for reply in replies] == [2, 2, 1]
    assert replies[0]["sentences"][1].startswith("Q: How big is the universe?")
    assert replies[1]["sentences"] == CASES[0][1]["sentences"] * 2
    theirs = expected["choices"][0]["tokens"]
    assert replies[2]["tokens"][0][: len(theirs)] == theirs


def test_an_ascii_terminal_gets_escapes(run, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["megatron_gpt_eval.py", MODEL, 'prompts=["café"]'])
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as terminal:
        main()
    [reply] = ast.literal_eval(terminal.buffer.getvalue().decode().splitlines()[1])
    assert reply["sentences"][0].startswith("café")


def test_compute_logprob_prints_scores(run):
    printed = run(f"{MODEL} trainer.precision=32 inference.compute_logprob=True prompts=[If]", read=str)
    expected = CASES[4][1]
    assert printed.startswith(f"[{{'sentences': ['If'], 'tokens': [{expected['tokens'][0][:-1]}], 'token_ids': ")
    scores = ast.literal_eval(re.search(r"'logprob': \[tensor\((.*?)\)", printed)[1])
    assert scores == pytest.approx(expected["logprob"][0], abs=2e-4)  # printed to four places


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("legacy_gpt_pp2", "gpt_model_file={0}.nemo"),
        (
            "legacy_gpt_tp2_lightning",
            "checkpoint_dir={0}/checkpoints hparams_file={0}/hparams.yaml "
            r"'checkpoint_name=megatron_gpt--step\=0-last.ckpt'",
        ),
    ],
    ids=["two stages", "lightning"],
)
def test_a_checkpoint_saved_on_two_ranks_runs_on_one(run, name, source):
    request, expected = recorded(name)[0]
    [prompt] = request["sentences"]
    [reply] = run(f"{source.format(FIXTURES / name)} {GREEDY} trainer.precision=32 'prompts=[{prompt}]'")
    assert reply["token_ids"] == expected["token_ids"]


def test_keys_without_effect_are_listed_in_one_line(run, caplog):
    keys = "megatron_amp_O2=True +inference.use_flash_attention=True +sequence_parallel=False +trainer.max_steps=5"
    run(f"{MODEL} {keys} password=secret ++port=1 +trainer.enable_progress_bar=False +expert_model_parallel_size=1")
    [line] = [message for message in caplog.messages if "no effect" in message]
    expected = {key.strip("+").partition("=")[0] for key in keys.split()} | {"password", "port"}
    assert set(line.partition(": ")[2].split(", ")) == expected
    assert "secret" not in caplog.text


def test_a_config_file_of_the_user_s_own_needs_only_its_changes(run, tmp_path):
    config = {"gpt_model_file": str(LLAMA), "prompts": ["When the class"], "trainer": {"precision": 32}}
    (tmp_path / "mine.yaml").write_text(json.dumps(config | {"inference": {"greedy": True, "add_BOS": False}}))
    [reply] = run("--config-path=. --config-name=mine +inference.tokens_to_generate=24")
    assert reply["sentences"] == CASES[0][1]["sentences"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "need at least a nemo file or checkpoint dir"),
        ("checkpoint_dir=a", "checkpoint_dir needs checkpoint_name"),
        (f"{MODEL} pipeline_model_parallel_size=3 trainer.devices=3", "pipeline_model_parallel_size=3 needs as many"),
        (f"{MODEL} tensor_model_parallel_size=2", "tensor 2 x pipeline 1 x data 1 must equal the trainer's devices"),
        (f"{MODEL} trainer.devices=3", "tensor_model_parallel_size=3 cannot split this model; those that can: 1, 2, 4"),
        (f"{MODEL} ~prompts", "prompts: Field required"),
        (f"{MODEL} +expert_model_parallel_size=2", "expert_model_parallel_size=2 needs a mixture of experts"),
        (f"{PAGE} share=True", "share=True: a public link is not supported"),
        (f"{PAGE} web_port=5555", "web_port=5555 must differ from port"),
        (f"{PAGE} web_port=70000", "web_port: Input should be less than or equal to 65535"),
        (f"{PAGE} password=1.50", "password: it must be text, and not empty; quote it twice"),
        (f"{PAGE} password=", "password: it must be text, and not empty"),
        (f"{PAGE} username=a:b", "username: a browser cannot send a name with a colon"),
        (f"{PAGE} chat=True chatbot_config.value=True", "chatbot_config.value=True: SteerLM's labels"),
        (f"{MODEL} +fp8=True", "the key fp8 is not supported"),
        (f"{MODEL} +trainer.limit_predict_batches=1", "the key trainer.limit_predict_batches is not supported"),
        (f"{MODEL} +trainer.gpus=1", "unexpected keyword argument 'gpus'"),
        (f"{MODEL} +inference.beam_size=4", "inference.beam_size: this field is not supported"),
        (f"{MODEL} inference.top_p=2", "inference.top_p: Input should be less than or equal to 1"),
        (f"{MODEL} trainer.precision=8", "trainer.precision=8 is not supported"),
        (f"{MODEL} promts=[a]", "Could not override 'promts'"),
        (f"{MODEL} prompts=[café]", "cannot parse the argument for prompts"),
        (f"{MODEL} prompts=text", "prompts: Input should be a valid list"),
        (f"{MODEL} prompts=null", "there is no prompt"),
        (f"{MODEL} prompts_jsonl=absent", "cannot read prompts_jsonl absent: No such file"),
    ],
    ids=lambda value: value.removeprefix(MODEL),
)
def test_a_bad_line_is_one_line_that_names_the_key(run, line, message):
    with pytest.raises(SystemExit, match=f"^error: .*{re.escape(message)}[^\n]*$"):
        run(line)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"plain text", "it is not one JSON value"),
        (b'"a" "b"', "it is not one JSON value"),
        (b'{"input": "a"}', "Input should be a string or a list"),
        (b'"caf\xe9"', "it is not UTF-8"),
        (b'"' + b"x " * 600 + b'"', "the prompt has"),
    ],
    ids=range(5),
)
def test_a_bad_line_of_the_prompts_file_is_reported_by_its_number(run, tmp_path, bad, message):
    (tmp_path / "in.jsonl").write_bytes(b'\xef\xbb\xbf"a"\r\n\r\n' + bad + b'\r\n"b"')
    with pytest.raises(SystemExit, match=f"^error: in.jsonl, line 3: {message}"):
        run(f"{MODEL} prompts_jsonl=in.jsonl")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_prompts_file_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    texts = ["café 東京", " two\nlines ", "one\u2028line", "${not.a.key}"]
    saved = "\n \n".join(json.dumps(text, ensure_ascii=False) + " " for text in texts) + "\n\n"
    (file := tmp_path / "in.jsonl").write_text(saved, encoding, newline=newline)
    assert list(prompts.read_file(str(file)).values()) == texts


def test_the_checkout_s_script_finds_a_busy_port_before_it_imports_torch():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = [MODEL, "server=True", "host=127.0.0.1", f"port={taken.getsockname()[1]}"]
        script = [sys.executable, "-X", "importtime", ROOT / "scripts" / "megatron_gpt_eval.py"]
        done = subprocess.run([*script, *line], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: cannot listen on 127.0.0.1 port ")
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
