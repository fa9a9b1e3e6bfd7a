import logging
import re

from prometheus_client.parser import text_string_to_metric_families

from nemo_inference.server.app import create_app
from nemo_inference.server.metrics import Throughput
from nemo_inference.server.policy import Policy
from tests.support.runners import Gate
from tests.support.servers import in_process, read_reply, until


def samples(server):
    families = text_string_to_metric_families(server.ok("GET", "/metrics").data.decode())
    ours = [sample for family in families for sample in family.samples if "_process_" not in sample.name]
    assert {sample.labels.pop("model_name") for sample in ours} == {server.frontend.name}
    return {" ".join([it.name.removeprefix("nemo_inference_"), *it.labels.values()]): it.value for it in ours}


def test_the_numbers_follow_a_request_from_the_queue_to_its_end(tiny_model, caplog):
    caplog.set_level(logging.INFO, "nemo_inference")
    with in_process(tiny_model, Gate, max_batch_size=2, kv_cache_tokens=128) as server:
        throughput = Throughput(server.engine)
        throughput.log()
        body = {"prompt": [5] * 7, "n": 3, "max_tokens": 4, "ignore_eos": True}
        caller = server.send("POST", "/v1/completions", body)
        server.runner.held()
        load = {"num_requests_running": 2, "num_requests_waiting": 1, "kv_cache_usage_perc": 0.5}
        assert load.items() <= samples(server).items()
        assert load.items() <= server.stats().items()
        throughput.log()
        server.runner.open()
        assert read_reply(caller).status == 200
        assert server.request("POST", "/v1/completions", {}).status == 400
        until(
            lambda: (
                {"refusals_total invalid_request", "http_requests_total /v1/completions 200"} <= samples(server).keys()
            )
        )
        expected = dict.fromkeys(load, 0) | {
            "prompt_tokens_total": 21,
            "generation_tokens_total": 12,
            "batch_size_bucket 1": 4,
            "batch_size_bucket 2": 8,
            "batch_size_sum": 12,
            "batch_window_seconds_count": 1,
            "request_queue_time_seconds_count": 3,
            "time_to_first_token_seconds_count": 3,
            "inter_token_latency_seconds_count": 9,
            "e2e_request_latency_seconds_count": 3,
            "num_preemptions_total": 0,
            "retries_total": 0,
            "stale_outputs_total": 0,
        }
        assert {name: value for name, value in samples(server).items() if name in expected} == expected
        assert server.stats()["batch_size"] == {"count": 8, "mean": 1.5}
    [line] = [message for message in caplog.messages if "tokens/s" in message]
    assert line.endswith("0.0 out; 2 running, 1 waiting; cache 50% full")


def test_each_request_has_one_line_with_its_id_and_none_of_its_text(tiny, caplog):
    caplog.set_level(logging.INFO, "nemo_inference")
    body = {"prompt": "secret", "user": "secret", "max_tokens": 3, "ignore_eos": True, "stream": True}
    replies = [
        tiny.request("POST", "/v1/completions?secret", body, X_Request_Id="mine-1"),
        tiny.request("GET", "/secret", X_Request_Id="a secret status=200"),
    ]
    ids = [reply.headers["X-Request-Id"] for reply in replies]
    assert ids[0] == "mine-1"
    [streamed], [lost] = (until(lambda id=id: [line for line in caplog.messages if f"id={id} " in line]) for id in ids)
    assert re.fullmatch(
        r"POST /v1/completions 200 id=mine-1 from=127.0.0.1 tokens_in=\d+ tokens_out=3 seconds=\S+", streamed
    )
    assert re.fullmatch(r"GET - 404 id=\w{16} from=127.0.0.1 error=not_found seconds=\S+", lost)
    assert "secret" not in caplog.text


def test_a_request_that_is_not_http_has_a_line_too(tiny, caplog):
    caplog.set_level(logging.INFO, "nemo_inference")
    reply = tiny.request("PUT", "/generate", Content_Length="secret")
    assert f"- - 400 id={reply.headers['X-Request-Id']} from=127.0.0.1 error=unreadable" in caplog.messages


def test_a_stream_s_line_says_that_its_caller_left(tiny_model, caplog):
    caplog.set_level(logging.INFO, "nemo_inference")
    with in_process(tiny_model, Gate) as server:
        server.runner.release()
        body = {"prompt": [5], "max_tokens": 9, "ignore_eos": True, "stream": True}
        with create_app(server.frontend, Policy()).test_client().post("/v1/completions", json=body) as response:
            assert next(response.response).startswith(b"data: ")
        assert "error=cancelled" in caplog.text
        server.runner.open()


def test_user_is_no_unknown_key_on_nemo_s_routes(tiny, caplog):
    tiny.generate("a", user="me", tokens_to_generate=1)
    tiny.ok("PUT", "/api", {"prompts": ["a"], "user": "me", "tokens_to_generate": 1})
    assert "unknown" not in caplog.text
