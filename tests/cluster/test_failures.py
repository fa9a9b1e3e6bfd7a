"""A job serves, or it ends with a reason. It never hangs."""

import os
import signal
import subprocess
import time
from http.client import HTTPException
from types import SimpleNamespace

import pytest
from pytorch_lightning import Trainer

from nemo_inference.cluster.job import Job
from nemo_inference.compat import NLPDDPStrategy
from nemo_inference.parallel import Layout
from tests.support.jobs import HURRIED, SCRIPT, as_torchrun, job, serving, until
from tests.support.servers import read_reply

LAYOUTS = [Layout(tensor=2), Layout(pipeline=2), Layout(data=2), Layout(tensor=2, pipeline=2)]
ENDLESS = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True, "n": 2}


def start_callers(server):
    """A plain call and a stream that has begun, each on every replica."""
    plain = server.send("POST", "/v1/completions", ENDLESS)
    stream = server.send("POST", "/v1/completions", ENDLESS | {"stream": True}).getresponse()
    for _ in range(40):
        stream.readline()
    return plain, stream


def assert_callers_are_told(server, plain, stream):
    assert read_reply(plain).status == 503
    assert b'"code":"engine_stopped"' in stream.read()
    try:
        status = server.request("GET", "/health").status
    except (ConnectionError, HTTPException):
        status = "closed"
    assert status in (503, "closed")


@pytest.mark.parametrize(
    ("layout", "nodes", "victim"),
    [(layout, 1, rank) for layout in LAYOUTS for rank in range(layout.size)] + [(LAYOUTS[3], 2, n) for n in (0, 3)],
    ids=str,
)
def test_a_rank_killed_in_mid_generation_ends_every_call_and_every_rank(model, layout, nodes, victim):
    options = "--rank-timeout", 1000, "--exit-on-replica-loss"  # no timeout acts
    with serving(model, layout, *options, nodes=nodes, program=HURRIED) as job:
        plain, stream = start_callers(server := job.client())
        job.ranks[victim].kill()
        if victim:
            assert_callers_are_told(server, plain, stream)
        else:
            with pytest.raises(ConnectionError):
                plain.getresponse()
        assert job.codes() == [-signal.SIGKILL if rank == victim else 1 for rank in range(layout.size)]
        if layout.data == 1:
            assert f"ending the job: rank {victim} on " in job.log(0 if victim else 1)
        assert layout.data == 1 or not victim or "ending the job: replica 1 is lost" in job.log()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_frozen_rank_is_named_and_ended_with_the_rest(model, victim):
    with serving(model, Layout(pipeline=2), "--rank-timeout", 2) as job:
        callers = start_callers(server := job.client())
        os.kill(job.ranks[victim].pid, signal.SIGSTOP)
        if victim:
            assert_callers_are_told(server, *callers)
        assert job.codes() == [-signal.SIGKILL if rank == victim else 1 for rank in range(2)]
        assert f"no sign for 2 s of rank {victim} on " in job.log(1 - victim)


@pytest.mark.parametrize("size", [1, 2])
def test_sigterm_ends_an_offline_run(model, size):
    keys = f"trainer.devices={size} inference.tokens_to_generate=100000 inference.min_tokens_to_generate=100000"
    with job(as_torchrun(size), f"gpt_model_file={model}", *keys.split(), program=SCRIPT) as ranks:
        until(lambda: "Predicting DataLoader" in ranks.log() or ranks.ranks[0].exitcode is not None)
        for rank in ranks.ranks:  # as scancel does
            rank.terminate()
        assert ranks.codes() == [-signal.SIGTERM, 1][:size], ranks.log()


def freeze_in_a_barrier():
    trainer = Trainer(strategy=NLPDDPStrategy(), accelerator="cpu", devices=2, logger=False)
    trainer.strategy.setup_environment()
    if trainer.global_rank:
        os.kill(os.getpid(), signal.SIGSTOP)
    trainer.strategy.barrier()


def test_a_rank_that_freezes_before_one_of_lightning_s_barriers_is_named():
    places = [place | {"NEMO_INFERENCE_JOIN_TIMEOUT": 3} for place in as_torchrun(2)]
    with job(places, program=f"{__name__}:freeze_in_a_barrier") as ranks:
        assert ranks.codes() == [1, -signal.SIGKILL]
        assert "no sign for 3 s of rank 1 on " in ranks.log()


def test_a_rank_that_is_killed_for_outliving_rank_0_s_program_is_named(caplog, monkeypatch):
    monkeypatch.setattr("nemo_inference.cluster.job._EXIT_GRACE_SECONDS", 0)
    with subprocess.Popen(["sleep", "99"]) as child:
        Job._run_exit_hooks(SimpleNamespace(env=SimpleNamespace(rank=0), _children={1: child}, _exit_hooks=[]))
    assert child.returncode == -signal.SIGKILL
    assert "killing rank 1: it has outlived rank 0's program" in caplog.text


def test_an_idle_spell_may_outlast_every_timeout(model):
    with serving(model, Layout(2, 2), "--rank-timeout", 1, "--join-timeout", 10, nodes=4) as job:
        before = (server := job.client()).generate([5, 6], greedy=True)
        time.sleep(11)  # collectives time out after ten times --rank-timeout
        assert server.generate([5, 6], greedy=True) == before
