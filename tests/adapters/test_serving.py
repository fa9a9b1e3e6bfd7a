"""Choosing, loading and unloading adapters through the routes and `Generator`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nemo_inference import Generator
from nemo_inference.adapter import adapter_name
from nemo_inference.errors import UnknownModelError
from nemo_inference.query import Query
from nemo_inference.server.policy import Policy
from tests.bench.test_command import QUICK, measure
from tests.support.adapters import save_adapter
from tests.support.models import chosen, edit_json, reference_logprobs
from tests.support.servers import command, in_process, together

PROMPT = list(range(3, 80))
SCORED = {"max_tokens": 6, "ignore_eos": True, "seed": 0, "logprobs": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    folders = {name: str(tmp_path_factory.mktemp(name)) for name in "ab"}
    return folders, {name: save_adapter(it, tiny_model, ord(name)) for name, it in folders.items()}


@pytest.fixture(scope="module")
def server(tiny_model, saved):
    with in_process(tiny_model, policy=Policy(admin_key="root"), lora=(f"a={saved[0]['a']}",)) as client:
        yield client


def admin(server, action, name, path=None, key="root"):
    body = {"lora_name": name, "lora_path": path}
    return server.request("POST", f"/v1/{action}_lora_adapter", body, Authorization=f"Bearer {key}")


def choice(server, model):
    return server.complete(PROMPT, model=model, **SCORED)["choices"][0]


def assert_peft_s(choice, reference):
    ids = PROMPT + choice["token_ids"]
    expected = chosen(reference_logprobs(reference, ids), ids)[len(PROMPT) - 1 :]
    torch.testing.assert_close(torch.tensor(choice["logprobs"]["token_logprobs"]), expected, atol=1e-4, rtol=0)


def names(server):
    return [card["id"] for card in server.ok("GET", "/v1/models").json["data"]]


def test_model_chooses_an_adapter_that_shares_no_prefix(server, saved, tiny):
    replies = [server.complete(PROMPT, model=it, cache_salt="x", **SCORED) for it in (None, "a", "a")]
    assert [it["usage"]["prompt_tokens_details"]["cached_tokens"] for it in replies] == [0, 0, 64]
    assert replies[0]["choices"][0] == choice(tiny, None)
    assert (replies[1]["model"], replies[1]["choices"]) == ("a", replies[2]["choices"])
    assert_peft_s(replies[1]["choices"][0], saved[1]["a"])
    assert names(server) == [server.frontend.name, "a"]
    assert server.ok("GET", "/v1/models/a").json["parent"] == server.frontend.name


def test_bench_gives_its_requests_the_models_in_turn(server, monkeypatch):
    put, seen = server.engine.buffer.put, []

    def note(queries, *rest, **options):
        seen.append(adapter_name(queries[0].adapter))
        return put(queries, *rest, **options)

    monkeypatch.setattr(server.engine.buffer, "put", note)
    [run] = measure(server.url, *QUICK, "--model", "a", "--model", server.frontend.name)
    assert (seen, run["model"]) == (["a", "a", "", "a"], f"a, {server.frontend.name}")  # after one that warms up


def test_every_chat_api_takes_an_adapter(server):
    def texts(model):
        fields, messages = {"model": model, "temperature": 0}, [{"role": "user", "content": "fox"}]
        anthropic = server.ok("POST", "/v1/messages", fields | {"messages": messages, "max_tokens": 16}).json
        response = server.ok("POST", "/v1/responses", fields | {"input": messages, "max_output_tokens": 16}).json
        chat = server.chat("fox", max_tokens=16, **fields)["choices"][0]["message"]["content"]
        return {anthropic["content"][0]["text"], response["output"][0]["content"][0]["text"], chat}

    [adapted], [plain] = texts("a"), texts(server.frontend.name)
    assert adapted != plain


def test_loading_and_unloading_change_no_other_caller_s_bits(server, saved):
    alone = {model: choice(server, model) for model in ("a", None)}
    with ThreadPoolExecutor() as pool:
        meanwhile = pool.submit(together, lambda model: choice(server, model), [*alone] * 4)
        assert admin(server, "load", "b", saved[0]["b"]).status == 200
        assert meanwhile.result() == [*alone.values()] * 4
    assert_peft_s(b := choice(server, "b"), saved[1]["b"])
    assert together(lambda model: choice(server, model), ["b", *alone] * 3) == [b, *alone.values()] * 3
    stale = Query(PROMPT, 1, adapter=server.frontend.adapters["a"])
    assert admin(server, "unload", "a").status == 200
    assert (names(server)[1:], choice(server, "b")) == (["b"], b)
    assert server.request("POST", "/v1/completions", {"prompt": "x", "model": "a"}).status == 404
    with pytest.raises(UnknownModelError, match="was unloaded"):
        server.engine.buffer.put([stale]).results()
    assert [admin(server, "unload", "b").status, admin(server, "load", "b", saved[0]["a"]).status] == [200, 200]
    assert choice(server, "b") == alone["a"]  # and so had no prefix from the last adapter of that name
    assert [admin(server, "unload", "b").status, admin(server, "load", "a", saved[0]["a"]).status] == [200, 200]


def test_a_bad_command_names_its_cause_and_changes_nothing(server, saved, tiny, tiny_model):
    before, path = choice(server, "a"), saved[0]["b"]
    for arguments, status, message in [
        (("load", "a", path), 400, "is taken"),
        (("load", server.frontend.name, path), 400, "is taken"),
        (("load", "", path), 400, "lora_name"),
        (("load", "c", "no/such"), 400, "no file or folder"),
        (("load", "c", tiny_model), 400, "has no adapter_config.json"),
        (("load", "c", path, "other"), 401, "admin key"),
        (("unload", "c"), 404, "no adapter is named c"),
    ]:
        reply = admin(server, *arguments)
        assert (reply.status, message in reply.json["error"]["message"]) == (status, True), reply.data
    assert admin(tiny, "load", "c", path).status == 404
    assert (names(server)[1:], choice(server, "a")) == (["a"], before)


def test_an_adapter_as_the_model_runs_on_its_base_beside_others(server, saved):
    folders, references = saved
    with Generator(folders["a"], kernels="cpu", lora={"b": folders["b"]}) as generator:
        generator.load_lora_adapter("c", folders["a"])
        asked = [{"prompt": PROMPT, "model": model, "seed": 0} for model in (None, folders["a"], "c", "b", "d")]
        *results, unknown = generator.generate(asked, **SCORED)
        assert [it["choices"][0] for it in results[:3]] == [choice(server, "a")] * 3
        assert_peft_s(results[3]["choices"][0], references["b"])
        assert unknown["error"]["param"] == "model"
        generator.unload_lora_adapter("c")
        with pytest.raises(ValueError, match="no adapter is named c"):
            generator.unload_lora_adapter("c")
        refusal = server.model.fingerprint().refusal(generator._loaded.fingerprint())
    assert refusal.endswith("differs in its adapter, adapter a")


def test_a_bad_adapter_stops_the_start(tiny_model, saved, tmp_path):
    path = saved[0]["a"]
    for entries, message in ([path], "takes NAME=PATH"), ([f"a={path}"] * 2, "is taken"), (["a=/absent"], "/absent"):
        with pytest.raises(ValueError, match=message):
            Generator(tiny_model, kernels="cpu", lora=entries)
    save_adapter(tmp_path, tiny_model)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/moved")
    with pytest.raises(ValueError, match=r"base model: .*/moved; give the base as MODEL, with --lora"):
        Generator(tmp_path, kernels="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--tensor-parallel", "--pipeline-parallel", "--data-parallel"])
def test_every_rank_loads_its_part(tiny_model, saved, layout):
    options = "--kernels", "cpu", "--threads", 1, "--admin-key", "root", "--lora", f"a={saved[0]['a']}"
    options += ("--http-workers", 2) if layout == "--data-parallel" else ()
    with command(tiny_model, layout, 2, *options) as server:
        assert admin(server, "load", "b", saved[0]["b"]).status == 200
        alone = [choice(server, model) for model in ("a", "b", None)]
        assert together(lambda model: choice(server, model), ["a", "b", None] * 3) == alone * 3
        for found, reference in zip(alone, saved[1].values(), strict=False):
            assert_peft_s(found, reference)
        assert admin(server, "unload", "a").status == 200
        assert together(lambda model: choice(server, model), ["b"] * 4) == alone[1:2] * 4
