import pytest

from tests.support.models import SMOL, save_tiny, sentencepiece_tokenizer
from tests.support.servers import in_process

CHAT = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"


def text(reply):
    return reply["choices"][0]["text"]


def test_a_completion_has_the_new_text_and_counts_tokens(smol):
    reply = smol.complete("The capital of France is", temperature=0, max_tokens=2, model=SMOL)
    assert reply["choices"] == [{"index": 0, "text": " Paris.", "logprobs": None, "finish_reason": "length"}]
    assert reply["usage"] == {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
    assert (reply["object"], reply["model"], reply["id"][:5]) == ("text_completion", SMOL, "cmpl-")


def test_eos_stops_unless_ignored(smol):
    stopped = smol.complete(CHAT, temperature=0, max_tokens=40)
    assert stopped["choices"][0]["finish_reason"] == "stop"
    assert "<|im_end|>" not in text(stopped)
    more = stopped["usage"]["completion_tokens"] + 3
    assert smol.complete(CHAT, temperature=0, max_tokens=more, ignore_eos=True)["usage"]["completion_tokens"] == more


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-300}], ids=str)
def test_each_sampling_field_reaches_the_sampler(tiny, fields):
    assert text(tiny.complete("the", seed=1, **fields)) == text(tiny.complete("the", temperature=0))
    assert text(tiny.complete("the", seed=1)) != text(tiny.complete("the", temperature=0))


def test_a_seed_gives_the_same_text_from_ids_from_text_and_from_generate(tiny):
    reply = tiny.generate("the fox", random_seed=4, top_p=1, tokens_to_generate=16)
    by_text = text(tiny.complete("the fox", seed=4, top_k=-1))
    assert ["the fox" + by_text] == reply["sentences"]
    assert text(tiny.complete(tiny.service.tokenizer.encode("the fox"), seed=4)) == by_text
    assert text(tiny.complete("the fox", seed=-4)) != by_text


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_has_one_id_one_finish_and_usage_only_if_asked(tiny, include_usage):
    fields = {"seed": 2, "max_tokens": 40, "ignore_eos": True}
    whole = tiny.complete("the", **fields)
    events = tiny.stream("the", stream_options={"include_usage": include_usage}, **fields)
    assert len({event["id"] for event in events}) == 1
    if include_usage:
        last = events.pop()
        assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert not any(event.get("usage") for event in events)
    assert "".join(map(text, events)) == text(whole)
    assert [event["choices"][0]["finish_reason"] for event in events] == [None] * (len(events) - 1) + ["length"]


def test_nulls_and_harmless_fields_are_accepted(tiny):
    harmless = {"user": "x", "n": 1, "echo": False, "presence_penalty": 0, "stop": None, "max_tokens": None}
    assert text(tiny.complete("the", seed=1, **harmless)) == text(tiny.complete("the", seed=1))


def test_only_this_route_adds_the_tokenizer_s_own_bos(tmp_path):
    with in_process(save_tiny(tmp_path, tokenizer=sentencepiece_tokenizer())) as server:
        assert server.complete("the", max_tokens=1)["usage"]["prompt_tokens"] == 2
        assert len(server.generate("the", tokens_to_generate=1)["token_ids"][0]) == 2


def test_models_and_health(smol):
    [card] = smol.ok("GET", "/v1/models").json["data"]
    assert (card["id"], card["object"], card["max_model_len"]) == (SMOL, "model", 8192)
    assert smol.ok("GET", "/health").json == {"status": "ok"}
