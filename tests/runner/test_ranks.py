import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from nemo_inference.errors import StartupError
from nemo_inference.runner.ranks import Ranks
from tests.support.crowds import replies_alone, replies_together, varied_requests
from tests.support.models import (
    DISTILGPT2,
    FAMILIES,
    assert_matches_transformers,
    load_reference,
    reference_greedy,
    reference_logprobs,
    save_tiny,
)
from tests.support.pairs import check_on_two_ranks
from tests.support.servers import PATIENCE, command

TWO_RANKS = ["--tensor-parallel", 2, "--kernels", "cpu"]


def workers(server):
    return list(map(int, Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split()))


def exits(pidfd):
    return bool(select.select([pidfd], [], [], PATIENCE)[0])


def listening_addresses(pids):
    sockets = {os.readlink(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def test_two_ranks_give_transformers_greedy_tokens_listen_on_loopback_and_stop_together():
    prompts = ["The capital of France is", "Once upon a time, there"]
    reference, tokenizer = load_reference(DISTILGPT2), AutoTokenizer.from_pretrained(DISTILGPT2)
    with command(DISTILGPT2, *TWO_RANKS) as server:
        reply = server.generate(*prompts, greedy=True, tokens_to_generate=24)
        assert reply["token_ids"] == [reference_greedy(reference, tokenizer.encode(prompt), 24) for prompt in prompts]
        [worker] = workers(server)
        assert listening_addresses([server.process.pid, worker]) == {"0100007F"}
        pidfd = os.pidfd_open(worker)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert exits(pidfd)


def test_three_ranks_match_transformers_keep_the_promise_and_do_not_outlive_rank_0(tmp_path):
    # With three parts, the order of a sum matters.
    options = {"num_attention_heads": 6, "num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True}
    folder = save_tiny(tmp_path, spare_rows=4, **options)
    with command(folder, "--tensor-parallel", 3, "--kernels", "cpu", "--kv-cache-tokens", 640) as server:
        reply = server.generate(list(range(311)) + [9] * 250, tokens_to_generate=4, all_probs=True)
        expected = reference_logprobs(load_reference(folder), reply["token_ids"][0], 311)
        torch.testing.assert_close(torch.tensor(reply["full_logprob"][0]), expected, atol=2e-4, rtol=0)
        requests = varied_requests(16, longest_prompt=600, most_tokens=16)
        assert replies_together(server, requests) == replies_alone(server, requests)
        pidfds = [os.pidfd_open(worker) for worker in workers(server)]
        server.process.kill()
        assert list(map(exits, pidfds)) == [True, True]


def test_each_family_matches_transformers_on_two_ranks(tmp_path):
    # Two of them have one key-value head, which both ranks then hold.
    folders = [save_tiny(tmp_path / family, **options) for family, options in FAMILIES.items()]
    check_on_two_ranks(assert_matches_transformers, folders)


def test_a_rank_s_death_ends_a_stream_with_an_error_and_the_server_with_a_failure(tiny_model):
    with command(tiny_model, *TWO_RANKS) as server:
        body = {"prompt": [5], "max_tokens": 690, "ignore_eos": True, "stream": True}
        connection = server.send("POST", "/v1/completions", body)
        stream = connection.getresponse()
        stream.readline()
        os.kill(workers(server)[0], signal.SIGKILL)
        assert b'"code":"engine_stopped"' in stream.read()
        assert server.process.wait(PATIENCE) != 0


def test_a_rank_s_death_while_idle_is_named_and_ends_the_server(tiny_model):
    with command(tiny_model, *TWO_RANKS) as server:
        os.kill(workers(server)[0], signal.SIGKILL)
        assert server.process.wait(PATIENCE) != 0
        server.reader.join(PATIENCE)
    assert "rank 1 ended with code -9" in "".join(server.log)


def test_a_rank_whose_leader_went_before_they_met_exits():
    code = "from nemo_inference.runner import lifeline; import time; lifeline.offer(); lifeline.hold(); time.sleep(99)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 1  # its leader is not its parent


def test_a_launcher_with_another_number_of_ranks_is_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    with pytest.raises(StartupError, match="WORLD_SIZE is 1 and not 2"):
        Ranks(2, on_gpu=False)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_gpu_ranks_give_transformers_greedy_tokens(tiny_model, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    with command(tiny_model, "--tensor-parallel", ranks) as server:
        reply = server.generate([5, 6, 7], greedy=True, tokens_to_generate=24)
        assert "on cuda" in "".join(server.log)
    assert reply["token_ids"] == [reference_greedy(load_reference(tiny_model), [5, 6, 7], 24)]
