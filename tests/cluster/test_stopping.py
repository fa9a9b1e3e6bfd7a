import signal

import pytest

from nemo_inference.parallel import Layout
from tests.support.jobs import HURRIED, serving
from tests.support.servers import read_reply, until

ENDLESS = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True}


def start(server, body, queries):
    caller = server.send("POST", "/v1/completions", body | {"n": queries})
    until(lambda: server.stats()["num_requests_running"])
    return caller


def signal_all(job, server):
    for rank in job.ranks:
        rank.terminate()
    until(lambda: server.request("GET", "/health").status == 503)


@pytest.mark.parametrize("layout", [Layout(), Layout(tensor=2), Layout(pipeline=2), Layout(data=2)], ids=str)
def test_sigterm_refuses_newcomers_lets_the_accepted_finish_and_exits_0(model, layout):
    with serving(model, layout, "--shutdown-grace", 1000) as job:
        holder = start(server := job.client(), ENDLESS, 1)  # it keeps the server up until the test has looked
        caller = server.send("POST", "/v1/completions", ENDLESS | {"max_tokens": 100, "n": 26, "logprobs": 5})
        until(lambda: server.stats()["prompt_tokens_total"] > 1)
        signal_all(job, server)
        assert server.request("POST", "/v1/completions", ENDLESS).status == 503
        holder.close()
        assert read_reply(caller).json["usage"]["completion_tokens"] == 100 * 26
        assert job.codes() == [0] * layout.size


def test_a_reply_that_is_still_being_read_is_not_cut_off(model):
    with serving(model, Layout()) as job:
        body = {"sentences": [[5] * 2000], "tokens_to_generate": 1, "all_probs": True}
        response = (server := job.client()).send("PUT", "/generate", body).getresponse()
        signal_all(job, server)
        assert response.read().endswith(b"]]]}")
        assert job.codes() == [0]


def test_a_query_that_outlasts_the_grace_time_gets_503(model):
    with serving(model, Layout(pipeline=2), "--shutdown-grace", 0.2) as job:
        caller = start(job.client(), ENDLESS, 2)
        job.ranks[0].terminate()
        assert (read_reply(caller).status, job.codes()) == (503, [0, 0])


def test_a_second_signal_ends_it_at_once(model):
    with serving(model, Layout(pipeline=2), "--shutdown-grace", 1000, program=HURRIED) as job:
        caller = start(server := job.client(), ENDLESS, 2)
        signal_all(job, server)
        job.ranks[0].terminate()
        assert job.codes() == [128 + signal.SIGTERM, 1]
        with pytest.raises(ConnectionError):
            caller.getresponse()
