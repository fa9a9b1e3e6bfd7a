import json
import math
import pickle
import socket
import subprocess
import sys
import time
from email.utils import formatdate
from itertools import pairwise

import pytest

from nemo_inference.client import Client, ClientError, set_total_concurrency
from nemo_inference.client.wire import retry_after
from nemo_inference.server.policy import Policy
from tests.support.runners import Faulty
from tests.support.servers import in_process
from tests.support.stand_ins import stand_in

FIXED = {"seed": 1, "max_tokens": 8}
MESSAGES = [{"role": "user", "content": "café 東京"}]
ANSWER = {"choices": [{"text": "yes", "finish_reason": "stop"}]}


@pytest.mark.parametrize("prompt", ["the fox", [5, 6, 7], MESSAGES], ids=["text", "ids", "messages"])
def test_an_answer_is_the_servers_whether_whole_or_streamed(tiny, connect, prompt):
    client, fields = connect(tiny.url), FIXED | {"n": 2}
    expected = tiny.chat(*prompt, **fields) if prompt is MESSAGES else tiny.complete(prompt, **fields)
    first = expected["choices"][0]
    text = first["message"]["content"] if prompt is MESSAGES else first["text"]
    whole = client.generate(prompt, **fields)
    assert (whole.text, whole.finish_reason, whole.raw["choices"]) == (
        text,
        first["finish_reason"],
        expected["choices"],
    )
    pieces = list(client.stream(prompt, **fields, stream_options={"include_usage": True}))
    assert "".join(piece.text for piece in pieces) == text != ""
    assert pieces[-1].usage["total_tokens"] == whole.usage["total_tokens"] == expected["usage"]["total_tokens"]


def test_a_batch_is_in_the_order_of_its_prompts_though_the_first_end_last(tiny, connect):
    client = connect(tiny.url + "/v1/")
    prompts = [{"prompt": [5 + n], "max_tokens": 60 - 5 * n, "ignore_eos": True} for n in range(12)]
    expected = [tiny.complete(**FIXED | prompt)["choices"] for prompt in prompts]
    assert [answer.raw["choices"] for answer in client.batch(iter(prompts), **FIXED)] == expected
    assert client.batch([]) == []


def test_errors_can_be_returned_in_place_and_spoil_no_other_prompt(tiny, connect):
    bad = [[9999], None, ["a", "b"], {"prompt": "a", "top_p": math.nan}, "\ud800", {"prompt": "a", "stream": True}]
    first, *errors, last = connect(tiny.url).batch(["a", *bad, "a"], return_errors=True, **FIXED)
    assert first.text == last.text == tiny.complete("a", **FIXED)["choices"][0]["text"]
    assert [(error.index, error.status) for error in errors] == [*enumerate([400, None, None, None, 400, None], 1)]
    copy = pickle.loads(pickle.dumps(errors[0]))
    assert (copy.code, str(copy)[:47]) == ("invalid_request", "prompt 1: status 400: prompt: the token id 9999")


def test_a_key_is_sent_and_a_failure_inside_a_stream_is_raised(tiny_model, connect):
    def faulty(runner):
        return Faulty(runner, lambda step: RuntimeError() if any(row.stop == 4 for row in step) else None)

    with in_process(tiny_model, faulty, Policy(api_key=("secret",)), speculation=False) as server:
        with pytest.raises(ClientError, match="status 401"):
            connect(server.url).generate("a")
        pieces = connect(server.url, api_key="secret").stream([5], ignore_eos=True)
        with pytest.raises(ClientError) as caught:
            list(pieces)
    assert (caught.value.code, caught.value.status) == ("step_failed", None)


def test_a_server_that_is_absent_or_silent_and_a_closed_client_are_named(connect):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        client = connect(f"http://127.0.0.1:{mute.getsockname()[1]}", timeout=0.2)
        with pytest.raises(ClientError, match=r"127.0.0.1:\d+/v1/models: ConnectError"):
            client.generate("a")
        mute.listen()
        with pytest.raises(ClientError, match=r"silent for the timeout of 0\.2 s"):
            client.generate("a")
        client.close()
        with pytest.raises(ClientError, match="closed"):
            client.batch(["a"])


def refusing(*replies):
    """Gives these and then an answer. Also returns the times of the requests."""
    times, left = [], list(replies)

    def answer(path, body):
        times.append(time.monotonic())
        return left.pop(0) if left else (200, {}, ANSWER)

    return stand_in(answer), times


def test_429_and_503_are_retried_no_sooner_than_asked_and_with_backoff():
    server, times = refusing((429, {"Retry-After": "1"}, {}), (503, {}, "<html>"))
    with server as url, Client(url, model="m") as client:
        assert client.generate("a").text == "yes"
    assert [after - before >= 1 for before, after in pairwise(times)] == [True, True]


@pytest.mark.parametrize(
    ("reply", "tries", "cause"),
    [
        ((503, {}, {"message": "loading"}), 2, "status 503: loading"),
        ((429, {"Retry-After": "3600"}, {}), 1, "a wait of 3600 s"),
        ((500, {}, "<html>"), 1, "status 500: '<html>'"),
        ((307, {"Location": "/elsewhere"}, ""), 1, "status 307"),
        ((200, {}, {"choices": []}), 1, "not a completion"),
        ((200, {}, "<html>"), 1, "not a completion"),
    ],
)
def test_what_waiting_does_not_mend_is_an_error(reply, tries, cause):
    server, times = refusing(*[reply] * 3)
    with server as url, Client(url, model="m", retries=1) as client, pytest.raises(ClientError, match=cause):
        client.generate("a")
    assert len(times) == tries


def test_retry_after_is_seconds_or_a_date():
    assert retry_after(formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=10)
    others = "2.5", "", "-1", "nan", "soon", formatdate(0), "Mon, 01 Jan 99999999999 00:00:00 GMT"
    assert list(map(retry_after, others)) == [2.5, 0, 0, 0, 0, 0, 0]


def test_a_stream_is_whole_only_if_it_says_so(connect):
    begun = ': ping\r\n\r\ndata:{"choices": [{"text": "a\u2028"}]}\r\n\r\n'
    server, _ = refusing((200, {}, f"{begun}data: {json.dumps(ANSWER)}\n\n"), (200, {}, begun))
    with server as url:
        client = connect(url, model="m")
        assert [piece.text for piece in client.stream("a")] == ["a\u2028", "yes"]
        with pytest.raises(ClientError, match="ended before its answer"):
            list(client.stream("a"))


def test_the_only_model_is_asked_for_once_and_one_of_several_is_never_guessed():
    seen, models = [], [{"id": "one"}, {"id": "two"}]

    def answer(path, body):
        seen.append((path, body and body["model"]))
        return 200, {}, ANSWER if body else {"data": models}

    with stand_in(answer) as url, Client(url + "/api") as client:
        with pytest.raises(ClientError, match="name one with model="):
            client.generate("a")
        client.generate("a", model="two")
        models[1]["parent"] = "one"  # an adapter
        client.batch(["a"] * 3)
    listing, path = ("/api/models", None), "/api/completions"
    assert seen == [listing, (path, "two"), listing, *[(path, "one")] * 3]


def test_bad_settings_are_refused_by_name(tiny):
    for name, value in [("retries", -1), ("timeout", math.nan), ("api_key", "a\nb")]:
        with pytest.raises(ValueError, match=name):
            Client(tiny.url, **{name: value})
    for url in tiny.url.removeprefix("http://"), tiny.url + "x", tiny.url + "0000", tiny.url + "?a=b":
        with pytest.raises(ValueError, match="URL"):
            Client(url)
    with pytest.raises(ValueError, match="total"):
        set_total_concurrency(0)
    with pytest.raises(ValueError, match="concurrency"):
        Client(tiny.url).batch(["a"], concurrency=0)
    with pytest.raises(TypeError, match="several prompts"):
        Client(tiny.url).batch("abc")


def test_a_program_needs_nothing_else_of_the_package_and_may_fork_and_end_without_closing(tiny):
    program = f"""
import os, sys
from nemo_inference.client import Client
assert not [name for name in sys.modules if name.startswith(("torch", "nemo_inference.")) and ".client" not in name]
client = Client({tiny.url!r})
expected = client.generate("a", seed=1).text
child = os.fork()
assert [answer.text for answer in client.batch(["a"] * 5, seed=1)] == [expected] * 5
assert not child or os.wait()[1] == 0
next(unfinished := client.stream("a", max_tokens=600, ignore_eos=True))
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
