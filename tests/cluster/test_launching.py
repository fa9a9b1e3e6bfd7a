import ast
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from nemo_inference.cluster import job as cluster_job
from nemo_inference.cluster import launcher
from nemo_inference.parallel import Layout
from nemo_inference.runner.ranks import _check_gpus
from tests.compat.recordings import FIXTURES, recorded
from tests.support.jobs import (
    AS_MODULE,
    HURRIED,
    ONE_TASK_IN_ENROOT,
    SCRIPT,
    SMALL,
    as_srun,
    as_torchrun,
    in_enroot,
    job,
    listening_addresses,
    until,
)
from tests.support.models import DISTILGPT2, load_reference, reference_greedy, save_tiny
from tests.support.servers import PATIENCE, command

STAGED = FIXTURES / "legacy_gpt_pp2.nemo"
TWO_STAGES = ["--pipeline-parallel", 2, *SMALL]


def is_rank_1(pid):
    with suppress(OSError):  # imports start short-lived processes too
        return b"LOCAL_RANK=1" in Path(f"/proc/{pid}/environ").read_bytes()


def test_the_command_alone_starts_its_ranks_on_loopback_and_none_outlives_it():
    prompts = ["The capital of France is", "Once upon a time, there"]
    reference, tokenizer = load_reference(DISTILGPT2), AutoTokenizer.from_pretrained(DISTILGPT2)
    with command(DISTILGPT2, "--tensor-parallel", 2, "--kernels", "cpu", env=os.environ | ONE_TASK_IN_ENROOT) as server:
        reply = server.generate(*prompts, greedy=True, tokens_to_generate=24)
        assert reply["token_ids"] == [reference_greedy(reference, tokenizer.encode(prompt), 24) for prompt in prompts]
        leader = server.process.pid
        worker = int(Path(f"/proc/{leader}/task/{leader}/children").read_text())
        assert {address[:9] for pid in (leader, worker) for address in listening_addresses(pid)} == {"0100007F:"}
        pidfd = os.pidfd_open(worker)
        os.kill(worker, signal.SIGSTOP)  # not even a frozen one
        server.process.kill()
        assert select.select([pidfd], [], [], PATIENCE)[0]


def test_a_rank_whose_leader_went_before_they_met_exits():
    code = "from nemo_inference.cluster.parent_watchdog import *; announce_parent(); start(); time.sleep(99)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 1  # its leader is not its parent


def test_srun_s_tasks_are_the_ranks(model):
    with job(as_srun(2), "serve", model, *TWO_STAGES) as ranks:
        reply = ranks.client().generate([5, 6, 7], greedy=True, tokens_to_generate=8)
        for rank in ranks.ranks:  # as scancel does
            rank.terminate()
        assert ranks.codes() == [0, 0]
    assert reply["token_ids"] == [reference_greedy(load_reference(model), [5, 6, 7], 8)]


def test_srun_s_ranks_meet_at_the_first_node_and_a_port_of_their_job_s_own(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.delenv("MASTER_PORT", raising=False)
    monkeypatch.setenv("SLURM_STEP_NODELIST", "gpu-[007-009,012],spare")
    points = set()
    for number in range(4_000_000, 4_000_020):
        monkeypatch.setenv("SLURM_JOB_ID", str(number))
        points.add(launcher.meeting_point(one_host=False))
    assert len(points) == 20
    assert all(host == "gpu-007" and 1024 < port < 32768 for host, port in points)


@pytest.mark.parametrize(
    ("places", "keys"),
    [
        (as_torchrun, "server=False tensor_model_parallel_size=1 pipeline_model_parallel_size=2 trainer.devices=2"),
        (lambda size: as_srun(size, nodes=2), "trainer.devices=1 trainer.num_nodes=2"),
        (as_srun, "tensor_model_parallel_size=1 pipeline_model_parallel_size=1 data_parallel_size=2 trainer.devices=2"),
    ],
    ids=["NeMo's two stages", "a stage for each node", "replicas"],
)
def test_the_script_prints_nemo_s_tokens_once(places, keys):
    request, expected = recorded(STAGED)[0]
    options = "trainer.precision=32 inference.greedy=True inference.add_BOS=False inference.tokens_to_generate=24"
    line = [f"gpt_model_file={STAGED}", *f"{keys} {options}".split(), f"prompts=[{request['sentences'][0]}]"]
    with job(places(2), *line, program=SCRIPT) as ranks:
        assert ranks.codes() == [0, 0], ranks.log()
        [reply] = ast.literal_eval(ranks.output().splitlines()[1])
        assert (reply["token_ids"], ranks.output(1)) == (expected["token_ids"], "")


def test_nemotron_s_line_serves_under_srun_until_its_first_task_is_killed():
    line = (
        f"gpt_model_file={STAGED} pipeline_model_parallel_split_rank=0 server=True tensor_model_parallel_size=2 "
        "trainer.precision=32 pipeline_model_parallel_size=2 trainer.devices=2 trainer.num_nodes=2 web_server=False "
        "port=0 host=127.0.0.1"
    )
    request, expected = recorded(STAGED)[0]
    with job(as_srun(4, nodes=2), *line.split(), program=SCRIPT) as ranks:
        assert ranks.client().ok("PUT", "/generate", request).json == expected
        assert str(Layout(2, 2)) in ranks.log()
        ranks.ranks[0].kill()
        assert ranks.codes() == [-9, 1, 1, 1]


@pytest.mark.parametrize(("places", "source"), [(as_torchrun, "WORLD_SIZE"), (as_srun, "srun's number of tasks")])
def test_a_world_size_that_is_not_the_layout_s_is_named(model, places, source):
    with job(places(3), "serve", model, *TWO_STAGES) as ranks:
        assert ranks.codes() == [1, 1, 1]
        assert f"does not match the layout: {source} is 3, and tensor 1 x pipeline 2 x data 1 is 2" in ranks.log()


@pytest.mark.parametrize(
    ("places", "key", "message"),
    [
        (as_srun(3), "trainer.devices=2", "srun's number of tasks is 3, and the trainer's devices x num_nodes is 2"),
        ([{}], "trainer.num_nodes=2", "2 nodes need a launcher"),
    ],
    ids=["too many tasks", "none"],
)
def test_the_script_says_what_launcher_it_needs(places, key, message):
    with job(places, f"gpt_model_file={STAGED}", key, program=SCRIPT) as ranks:
        assert set(ranks.codes()) == {1}
        assert message in ranks.log()


@pytest.mark.parametrize(
    ("options", "arguments", "fact"),
    [
        ({"intermediate_size": 96}, [], "the model's mlp width"),
        ({"initializer_range": 0.5}, [], "the model's weights"),
        ({}, ["--dtype", "bfloat16"], "the dtype"),
        ({}, ["--max-batch-size", 3], "--max-batch-size"),
        ({}, ["--pipeline-parallel", 1, "--data-parallel", 2], "the layout"),
    ],
    ids=str,
)
def test_ranks_that_disagree_say_about_what(tmp_path, tiny_model, options, arguments, fact):
    first, second = as_torchrun(2)
    with job([first], "serve", tiny_model, *TWO_STAGES) as ranks:
        ranks.start(second, "serve", save_tiny(tmp_path, **options), *TWO_STAGES, *arguments)
        assert ranks.codes() == [1, 1]
        assert all(f"error: the ranks disagree about {fact}: rank 0 on " in ranks.log(rank) for rank in (0, 1))


@pytest.mark.parametrize(
    ("present", "message"),
    [(slice(0, 2), "of 4 ranks, these never arrived in 2 s: 2, 3"), (slice(2, 4), "rank 0 never arrived at 127.0.0.1")],
    ids=["the second node", "the first"],
)
def test_a_node_that_never_arrives_is_named(model, present, message):
    arguments = [*TWO_STAGES, "--tensor-parallel", 2, "--join-timeout", 2]
    with job(as_torchrun(4, nodes=2)[present], "serve", model, *arguments) as ranks:
        assert ranks.codes() == [1, 1]
        assert message in ranks.log()


def test_a_rank_that_ends_while_it_waits_for_the_last_is_named(model):
    first, second, third = as_torchrun(3)
    line = ["serve", model, *SMALL, "--pipeline-parallel", 3, "--join-timeout"]
    with job([first], *line, 3) as ranks:
        ranks.start(second, *line, 1)
        ranks.ranks[1].join(PATIENCE)
        ranks.start(third, *line, 1)
        assert ranks.codes() == [1, 1, 1]
        assert "of 3 ranks, these arrived, and have since ended or frozen: 1" in ranks.log(2)


def test_a_meeting_port_that_never_answers_is_named(model):
    _, second = as_torchrun(2)
    silent = socket.create_server(("127.0.0.1", port := second["MASTER_PORT"]))
    with silent, job([second], "serve", model, *TWO_STAGES, "--join-timeout", 1) as ranks:
        assert ranks.codes() == [1]
        assert f"no answer from 127.0.0.1 port {port} in 1 s" in ranks.log()


@pytest.mark.parametrize(("victim", "code"), [(0, -signal.SIGKILL), (1, 1)])
def test_a_rank_that_freezes_before_the_command_s_own_ranks_meet_is_not_left_behind(model, victim, code):
    with job([{}], "serve", model, *TWO_STAGES, "--join-timeout", 2, program=AS_MODULE) as ranks:
        leader = ranks.ranks[0].pid
        children = Path(f"/proc/{leader}/task/{leader}/children")
        worker = int(until(lambda: next(filter(is_rank_1, children.read_text().split()), None)))
        pidfd = os.pidfd_open(worker)
        os.kill(worker if victim else leader, signal.SIGSTOP)
        assert ranks.codes() == [code]
        assert select.select([pidfd], [], [], PATIENCE)[0]


def test_a_rank_that_cannot_load_ends_the_job(tmp_path, model):
    first, second = as_torchrun(2)
    with job([first], "serve", model, *TWO_STAGES, program=HURRIED) as ranks:
        ranks.start(second, "serve", tmp_path / "absent", *TWO_STAGES)
        assert ranks.codes() == [1, 1]
        assert "ending the job: rank 1 on " in ranks.log()
        assert "absent" in ranks.log(1)


def test_enroot_s_copies_of_slurm_s_variables_hide_neither_the_node_nor_that_there_is_one_host(monkeypatch):
    def assigned(variables):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
        return launcher.assigned()

    ninth = assigned(in_enroot(as_srun(16, nodes=2)[8]) | {"SLURM_STEP_NUM_NODES": 2})
    assert (ninth.rank, ninth.local_rank, ninth.node, ninth.one_host) == (8, 0, 1, False)
    assert launcher.meeting_point(assigned(in_enroot(as_srun(8)[3])).one_host)[0] == "127.0.0.1"
    assert assigned(ONE_TASK_IN_ENROOT) is None
    assert assigned(ONE_TASK_IN_ENROOT | as_torchrun(8)[0]).size == 8


def test_nccl_s_groups_are_destroyed_at_exit_without_waiting_for_ever(monkeypatch):
    calls, stuck = [], threading.Event()
    monkeypatch.setattr(cluster_job, "_DESTROY_SECONDS", 0.2)
    monkeypatch.setattr(cluster_job.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(cluster_job.dist, "destroy_process_group", lambda: (calls.append(1), stuck.wait(PATIENCE)))
    hook = cluster_job._group_destroyer()
    assert not calls
    hook()
    until(lambda: calls)
    stuck.set()


@pytest.mark.parametrize(("visible", "warns"), [(1, True), (2, False)])
def test_ranks_that_cannot_see_each_other_s_gpus_are_told_how_to_ask_slurm(monkeypatch, caplog, visible, warns):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="a"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    _check_gpus(SimpleNamespace(exchange=lambda mine: [mine, "b"], local_ranks=[0, 1]), None, Layout(2))
    assert ("ask for --gpus-per-node" in caplog.text) == warns
