import os
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from nemo_inference.cli.main import main
from nemo_inference.parallel import Layout
from nemo_inference.runner.ranks import Ranks
from tests.support.crowds import replies_alone, replies_together, varied_requests
from tests.support.jobs import SMALL, as_torchrun, flags, job, listening_addresses, serving
from tests.support.models import assert_matches_transformers, load_reference, reference_logprobs, save_tiny
from tests.support.processes import processes_of

REQUESTS = varied_requests(12, longest_prompt=600, most_tokens=16)
SMALL_CACHE = ["--kv-cache-tokens", 704]  # so that queries are preempted
PROCESSED = {"max_tokens": 9, "seed": 1, "logprobs": 3, "echo": True, "frequency_penalty": 1, "logit_bias": {"9": 2}}


def other_replies(server):
    choices = [server.complete([5, 6, 7], **PROCESSED, **more)["choices"] for more in ({}, {"guided_regex": "[a-f]+"})]
    return choices, server.generate([5] * 40, tokens_to_generate=2, greedy=True, all_probs=True)


@pytest.fixture(scope="module")
def expected(model):
    """By tensor-parallel size, from one stage and one replica."""
    replies = {}
    for tensor in 1, 2:
        with serving(model, Layout(tensor)) as job:
            assert_matches_transformers(server := job.client(), model)
            replies[tensor] = replies_alone(server, REQUESTS), other_replies(server)
    return replies


def shared_mappings(pid):
    maps = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return [fields[5:] for fields in maps if fields[1] == "rw-s" and fields[5].startswith("/")]


@pytest.mark.parametrize(
    ("layout", "nodes", "shared"),
    [
        (Layout(tensor=2), 1, "2 of 2"),
        (Layout(pipeline=2), 1, "3 of 3"),
        (Layout(pipeline=3), 1, "6 of 6"),
        (Layout(data=2), 1, None),
        (Layout(tensor=2, pipeline=2), 1, "8 of 8"),
        (Layout(tensor=2), 2, "0 of 2"),
        (Layout(tensor=2, pipeline=2), 2, "2 of 8"),
        (Layout(tensor=2, pipeline=2, data=2), 2, "8 of 8"),
    ],
    ids=str,
)
def test_a_layout_changes_no_bit_exposes_only_its_http_port_and_leaves_no_memory_behind(
    model, expected, layout, nodes, shared
):
    is_public = (layout.size, nodes) == (4, 2)  # one is enough to show that --host opens no other port
    draft = ["--draft-model", model] * (layout in (Layout(tensor=2, pipeline=2), Layout(data=2)) and nodes == 1)
    with serving(model, layout, *SMALL_CACHE, *draft, *["--host", "0.0.0.0"] * is_public, nodes=nodes) as job:
        server = job.client()
        assert (replies_together(server, REQUESTS), other_replies(server)) == expected[layout.tensor]
        assert not draft or (server.stats()["spec_decode_num_accepted_tokens_total"] and "failed" not in job.log())
        assert not shared or f"{shared} links are in shared memory" in job.log()
        addresses = {it for rank in job.ranks for pid in processes_of(rank.pid) for it in listening_addresses(pid)}
        assert [it for it in addresses if not it.startswith("0100007F:")] == [f"00000000:{server.port:04X}"] * is_public
        mappings = [name for rank in job.ranks for name in shared_mappings(rank.pid)]
        assert mappings or not shared or shared.startswith("0 of")
        assert [name for name in mappings if name[-1] != "(deleted)"] == []  # no name could outlive the ranks
        job.ranks[0].terminate()
        assert job.codes() == [0] * layout.size
        assert [job.log(rank) for rank in range(1, layout.size)] == [""] * (layout.size - 1)


def serve_as_over_nccl():
    """Gloo's groups stand in for NCCL's."""
    always = property(lambda _: True, lambda *_: None)
    with patch.object(Ranks, "has_nccl", always, create=True), patch("nemo_inference.runner.ranks._check_gpus"):
        main()


def serve_as_over_a_broken_nccl():
    with patch("torch.distributed.send", side_effect=RuntimeError("no route")):
        serve_as_over_nccl()


def test_stages_that_pass_hidden_states_through_a_process_group_change_no_bit(model, expected):
    line = ["serve", model, *SMALL, *SMALL_CACHE, *flags(Layout(tensor=2, pipeline=3))]
    with job(as_torchrun(6), *line, program=f"{__name__}:serve_as_over_nccl") as ranks:
        server = ranks.client()
        assert (replies_together(server, REQUESTS), other_replies(server)) == expected[2]
        assert "10 of 10 links" in ranks.log()  # none is between stages


def test_stages_that_cannot_reach_each_other_never_claim_to_be_ready(model):
    line = ["serve", model, *SMALL, *flags(Layout(pipeline=2))]
    with job(as_torchrun(2), *line, program=f"{__name__}:serve_as_over_a_broken_nccl") as ranks:
        assert ranks.codes() == [1, 1]
        assert "no route" in ranks.log()
        assert "ready at" not in ranks.log()


def test_three_tensor_parallel_ranks_match_transformers_and_are_batch_invariant(tmp_path):
    # With three ranks, the order of a sum matters.
    options = {"num_attention_heads": 6, "num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True}
    folder, replies = save_tiny(tmp_path, spare_rows=4, **options), []
    for nodes in 1, 3:
        with serving(folder, Layout(tensor=3), *SMALL_CACHE, nodes=nodes) as job:
            server = job.client()
            reply = server.generate(list(range(311)) + [9] * 250, tokens_to_generate=4, all_probs=True)
            replies.append((replies_alone if nodes == 1 else replies_together)(server, REQUESTS))
        reference = reference_logprobs(load_reference(folder), reply["token_ids"][0], 311)
        torch.testing.assert_close(torch.tensor(reply["full_logprob"][0]), reference, atol=2e-4, rtol=0)
    assert replies[0] == replies[1]


def test_a_stuck_replica_holds_up_no_other(model, expected):
    with serving(model, Layout(data=2)) as job:
        server = job.client()
        os.kill(job.ranks[1].pid, signal.SIGSTOP)
        body = {"prompt": [5], "max_tokens": 1, "n": 2, "stream": True}
        stream = server.send("POST", "/v1/completions", body).getresponse()
        stream.readline()  # the first replica's choice; the second has the other
        assert replies_alone(server, REQUESTS) == expected[1][0]
        os.kill(job.ranks[1].pid, signal.SIGCONT)
        assert stream.read().endswith(b"data: [DONE]\n\n")
