import json
import sys
from http.client import HTTPConnection

import openai
import pytest

from nemo_inference.jobs import lines as reading
from nemo_inference.server.policy import Policy
from tests.support.batches import CHAT, batch_file, bodies, choices, ended, jsonl, lines, live_choices, once, submit
from tests.support.runners import Faulty, Gate, Scripted
from tests.support.servers import PATIENCE, in_process, read_reply, until


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with in_process(tiny_model, state_dir=tmp_path_factory.mktemp("state"), max_batch_size=4, threads=1) as server:
        yield server


@pytest.fixture(scope="module")
def api(server):
    return server.openai()


def test_a_batch_answers_each_line_as_the_route_does(server, api):
    asked = [*bodies(20), {"prompt": ["a", "the fox"], "n": 9}, {"prompt": "a", "n": 2, "best_of": 3, "echo": True}]
    batch = submit(api, batch_file(asked), metadata={"run": "7"})
    assert (batch.status, batch.metadata) == ("validating", {"run": "7"})
    batch = ended(api, batch)
    assert (batch.status, batch.error_file_id, batch.errors, batch.warnings) == ("completed", None, None, [])
    assert batch.request_counts.to_dict() == {"total": 22, "completed": 22, "failed": 0}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert choices(api, batch) == live_choices(server, asked, batch.seed)
    usages = [line["response"]["body"]["usage"] for line in lines(api, batch.output_file_id)]
    assert batch.usage.input_tokens == sum(usage["prompt_tokens"] for usage in usages)
    assert batch.usage.output_tokens == sum(usage["completion_tokens"] for usage in usages)
    with pytest.raises(openai.ConflictError, match="is completed"):
        api.batches.cancel(batch.id)
    with pytest.raises(openai.BadRequestError, match="a batch's output"):
        api.batches.create(input_file_id=batch.output_file_id, endpoint=CHAT, completion_window="24h")


def test_equal_unseeded_chats_get_different_answers(server, api):
    asked = [{"messages": [{"role": "user", "content": "fox"}], "max_tokens": 9, "ignore_eos": True}] * 3
    batch = ended(api, submit(api, batch_file(asked, CHAT), CHAT))
    assert choices(api, batch) == live_choices(server, asked, batch.seed, CHAT)
    assert len({str(choice) for _, choice in choices(api, batch)}) == 3


def test_a_line_that_fails_goes_to_the_error_file_and_spoils_no_other(tiny_model, tiny, tmp_path):
    def fault(step):
        return RuntimeError("poison") if any(list(row.query.prompt) == [7, 7] for row in step) else None

    good = bodies(3)
    bad = [{"prompt": "a", "top_p": 2}, {"prompt": [5] * 701}, {"prompt": "a", "model": "other"}]
    bad += [
        {"prompt": "a", "stream": True},
        {"prompt": [[8], [7, 7], [9]], "n": 5},
        {"prompt": "a", "top_p": float("nan")},
    ]
    with in_process(tiny_model, lambda it: Faulty(it, fault), state_dir=tmp_path, max_batch_size=4) as server:
        batch = ended(api := server.openai(), submit(api, batch_file(good + bad)))
        assert (batch.status, batch.request_counts.completed, batch.request_counts.failed) == ("completed", 3, 6)
        assert choices(api, batch) == live_choices(tiny, good, batch.seed)
        failures = [(it["custom_id"], it["response"]) for it in lines(api, batch.error_file_id)]
        assert not len(server.engine.buffer)
    assert [(id, it["status_code"], it["body"]["error"]["param"]) for id, it in failures] == [
        ("r3", 400, "top_p"),
        ("r4", 400, "prompt"),
        ("r5", 404, "model"),
        ("r6", 400, "stream"),
        ("r7", 500, None),
        ("r8", 400, "top_p"),
    ]


def test_a_malformed_file_is_reported_with_line_numbers(api):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "é"}}
    data = jsonl([line]) + b"\n{broken\n" + jsonl([line, line | {"url": CHAT}, [1], line | {"custom_id": 5}])
    data += jsonl([line]).decode().encode("cp1252") + b"[" * 5000 + b"\n" + jsonl([line | {"method": "GET"}])
    batch = ended(api, submit(api, data))
    assert (batch.status, batch.output_file_id) == ("failed", None)
    assert [(error.line, error.code, error.param) for error in batch.errors.data] == [
        (3, "invalid_json_line", None),
        (4, "duplicate_custom_id", "custom_id"),
        (5, "mismatched_url", "url"),
        (6, "invalid_json_line", None),
        (7, "invalid_request", "custom_id"),
        (8, "invalid_encoding", None),
        (9, "invalid_json_line", None),
        (10, "invalid_request", "method"),
    ]
    assert "line 1 has 'a' too" in batch.errors.data[1].message


def test_an_empty_file_an_endless_line_and_a_flood_of_problems_fail_in_few_words(api, monkeypatch):
    monkeypatch.setattr(reading, "LONGEST_LINE", 1000)
    for data, codes in {
        b"\r\n": ["empty_file"],
        b"x" * 1001: ["line_too_long"],
        b"x\n" * 999: ["invalid_json_line"] * 100,
    }.items():
        assert [error.code for error in ended(api, submit(api, data)).errors.data] == codes


def test_a_file_as_windows_saves_it_gives_the_same_answers(api):
    text = batch_file(bodies(3, seed=1, prompt="café\u2028東京")).decode()
    saved = [text.encode(), text.replace("\n", "\r\n \r\n").rstrip().encode("utf-8-sig"), text.encode("utf-16")]
    clean, *others = (choices(api, ended(api, batch)) for batch in [submit(api, data) for data in saved])
    assert (len(clean), others) == (3, [clean, clean])


def test_the_ids_of_tool_calls_follow_from_the_seed(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_inference.protocols.openai.batches.manager.new_seed", lambda: 1)
    body = {"messages": [{"role": "user", "content": "a"}], "tools": [{"function": {"name": "f"}}], "n": 2}
    with in_process(tiny_model, Scripted, state_dir=tmp_path) as server:
        server.runner.script = server.frontend.tokenizer.encode(
            '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
        )
        api = server.openai()
        first, second = (choices(api, ended(api, submit(api, batch_file([body] * 2, CHAT), CHAT))) for _ in range(2))
    assert first == second
    assert len({choice["message"]["tool_calls"][0]["id"] for _, line in first for choice in line}) == 4


def test_cancelling_keeps_what_is_answered_and_accounts_for_the_rest(tiny_model, tiny, tmp_path):
    asked = bodies(30, max_tokens=1)
    with in_process(tiny_model, Gate, state_dir=tmp_path, max_batch_size=2) as server:
        batch = submit(api := server.openai(), batch_file(asked))
        assert all(row.query.owner.background for row in server.runner.held())
        until(lambda: len(server.engine.buffer) == 4)
        server.runner.release()
        done = once(api, batch, lambda it: it.request_counts.completed).request_counts.completed
        assert len(server.engine.buffer) <= 4
        api.files.delete(batch.input_file_id)
        assert api.batches.cancel(batch.id).status == "cancelling"
        batch = ended(api, batch)
        assert (batch.status, api.batches.cancel(batch.id).status) == ("cancelled", "cancelled")
        assert choices(api, batch) == live_choices(tiny, asked[:done], batch.seed)
        rest = [(line["custom_id"], line["error"]["code"]) for line in lines(api, batch.error_file_id)]
        assert rest == [(f"r{n}", "batch_cancelled") for n in range(done, 30)]
        assert not len(server.engine.buffer)
        until(lambda: {it.name for it in (tmp_path / "data").iterdir()} == {batch.output_file_id, batch.error_file_id})
        server.runner.open()


def test_a_key_s_batches_wait_their_turn_and_can_be_cancelled_meanwhile(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_inference.protocols.openai.batches.manager.RUNNING_FOR_A_KEY", 2)
    with in_process(tiny_model, Gate, Policy(api_key=("one", "two"), max_per_client=1), state_dir=tmp_path) as server:
        one, two = (server.openai().with_options(api_key=key) for key in ("one", "two"))
        *running, waiting, unwanted = (submit(one, batch_file(bodies(2))) for _ in range(4))
        other = once(two, submit(two, batch_file(bodies(2))), lambda it: it.status == "in_progress")
        one.batches.cancel(unwanted.id)
        assert (ended(one, unwanted).status, one.batches.retrieve(waiting.id).status) == ("cancelled", "validating")
        server.runner.open()
        assert [ended(one, it).request_counts.completed for it in [*running, waiting]] == [2] * 3
        assert ended(two, other).status == "completed"


def test_a_batch_with_nothing_more_to_submit_leaves_its_share_to_the_others(tiny_model, tmp_path):
    with in_process(tiny_model, Gate, state_dir=tmp_path, max_batch_size=4) as server:
        submit(api := server.openai(), batch_file(bodies(1)))
        server.runner.held()
        submit(api, batch_file(bodies(20)))
        until(lambda: len(server.engine.buffer) >= 8)
        server.runner.open()


def test_files_and_batches_are_listed_in_pages(tiny_model, tmp_path):
    with in_process(tiny_model, state_dir=tmp_path) as server:
        api = server.openai()
        batches = [ended(api, submit(api, batch_file(bodies(1)))) for _ in range(3)]
        assert list(api.batches.list(limit=2)) == batches[::-1]
        assert (len((page := api.batches.list(limit=2)).data), page.has_more) == (2, True)
        inputs = [file.id for file in api.files.list(limit=1, purpose="batch", order="asc")]
        assert inputs == [batch.input_file_id for batch in batches]
        assert len([api.files.delete(file.id) for file in api.files.list(limit=2)]) == 6
        assert api.files.list().data == []
        until(lambda: not any((tmp_path / "data").iterdir()))
        for query, field in {"limit=0": "limit", "limit=x": "limit", "sort=1": "sort", "after=x": "after"}.items():
            assert server.request("GET", f"/v1/batches?{query}").json["error"]["param"] == field


def test_a_file_comes_back_as_it_was_until_it_expires(api, monkeypatch):
    data, expiry = bytes(range(256)) * 3000, {"anchor": "created_at", "seconds": 3600}
    file = api.files.create(file=("../é.jsonl", data), purpose="batch", expires_after=expiry)
    assert (file.filename, file.bytes, file.expires_at) == ("../é.jsonl", len(data), file.created_at + 3600)
    assert (api.files.retrieve(file.id), api.files.content(file.id).content) == (file, data)
    output = ended(api, submit(api, batch_file(bodies(1)), output_expires_after=expiry)).output_file_id
    later = api.files.retrieve(output).expires_at
    monkeypatch.setattr(sys.modules["nemo_inference.jobs.state"], "time", type("", (), {"time": lambda: later}))
    for id in file.id, output:
        with pytest.raises(openai.NotFoundError):
            api.files.content(id)


def test_bad_uploads_and_batches_name_the_field_and_leave_nothing(server, api):
    before = api.files.list().data
    with pytest.raises(openai.BadRequestError, match="purpose: only 'batch'"):
        api.files.create(file=b"a", purpose="fine-tune")
    form = "multipart/form-data; boundary=x"
    part = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\na\r\n'
    for data, kind, field in (
        (b"{}", "application/json", "file"),
        (part, form, "body"),
        (part * 2 + b"--x--", form, "file"),
    ):
        reply = server.request("POST", "/v1/files", data, Content_Type=kind)
        assert (reply.status, reply.json["error"]["param"]) == (400, field)
    for body, field in ({"endpoint": "/v1/embeddings"}, "endpoint"), ({"endpoint": CHAT}, "input_file_id"):
        assert server.request("POST", "/v1/batches", {"input_file_id": "x"} | body).json["error"]["param"] == field
    assert api.files.list().data == before


def test_only_uploads_have_the_larger_limit(server, api):
    form = [b'--x\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n']
    form += [b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n', *[b"a" * (1 << 20)] * 65]
    (connection := HTTPConnection("127.0.0.1", server.port, PATIENCE)).request(
        "POST", "/v1/files", [*form, b"\r\n--x--"], {"Content-Type": "multipart/form-data; boundary=x"}
    )
    file = read_reply(connection).json
    assert (file["bytes"], api.files.delete(file["id"]).deleted) == (65 << 20, True)
    for path, limit in {"/v1/files": 1 << 30, "/v1/batches": 32 << 20}.items():
        reply = server.request("POST", path, Content_Length=str(limit + 1))
        assert (reply.status, reply.json["error"]["message"]) == (413, f"body: the limit is {limit} bytes")


def test_the_description_has_the_routes(server):
    paths = server.ok("GET", "/openapi.json").json["paths"]
    assert (sorted(paths["/v1/files"]), sorted(paths["/v1/files/{id}"])) == (["get", "post"], ["delete", "get"])
    assert [it["name"] for it in paths["/v1/batches"]["get"]["parameters"]] == ["after", "limit"]
    assert "purpose" in json.dumps(paths["/v1/files"]["post"]["requestBody"]["content"]["multipart/form-data"])
