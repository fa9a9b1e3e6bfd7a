"""The request fields that come from vLLM, special tokens in text, and fields that are accepted without effect."""

import logging
import re

import pytest

from nemo_inference.protocols.openai import leniency
from tests.support.models import byte_level_tokenizer, save_tiny
from tests.support.runners import Scripted
from tests.support.servers import in_process

PROMPT = "the quick red fox runs over the slow blue river " * 6
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["smörgås", "<think>", "</think>"])
    tokenizer.add_tokens(["<|mine|>"], special_tokens=True)
    folder = save_tiny(tmp_path_factory.mktemp("model"), tokenizer=tokenizer)
    with in_process(folder, Scripted, separate_reasoning=True) as server:
        yield server


def said(server, script, **fields):
    """The text of a chat, on which its stream and a completion must agree."""
    server.runner.script = server.frontend.tokenizer.encode(script)
    [choice] = server.chat("a", **fields)["choices"]
    chunks = [event["choices"][0]["delta"].get("content", "") for event in server.chat("a", stream=True, **fields)]
    assert choice["message"]["content"] == "".join(chunks) == text(server.complete("a", max_tokens=99, **fields))
    return choice["message"]["content"]


def text(reply):
    return reply["choices"][0]["text"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "a\nuser b"),
        ({"stop": "<|mine|>"}, "a\n"),
        ({"stop": "\n<|mine|>user"}, "a"),
        ({"stop": ["<|mine|>system", "|"]}, "a\nuser b"),
        ({"stop": "mine"}, "a\nuser b"),
        ({"stop": "b</s>"}, "a\nuser "),
        ({"skip_special_tokens": False}, "a\n<|mine|>user b"),
        ({"stop": "se", "include_stop_str_in_output": True}, "a\nuse"),
        ({"include_stop_str_in_output": True, "skip_special_tokens": False}, "a\n<|mine|>user b</s>"),
    ],
)
def test_special_tokens_and_stop_strings_in_the_text(scripted, fields, expected):
    assert said(scripted, "a\n<|mine|>user b", **fields) == expected


def test_special_tokens_can_be_sent_back_in_a_chat(scripted):
    body, mine = (
        {"messages": [{"role": "user", "content": "<|mine|>"}]},
        scripted.frontend.tokenizer.special_id("<|mine|>"),
    )
    assert mine not in scripted.ok("POST", "/tokenize", body).json["tokens"]
    scripted.chat("<|mine|>", sanitize_control_tokens=False, max_tokens=1)
    assert mine in scripted.runner.prompt


def test_an_added_token_keeps_its_letters(scripted):
    assert (
        said(scripted, "a smörgås é") == said(scripted, "a smörgås é", guided_choice=["a smörgås é"]) == "a smörgås é"
    )
    assert scripted.generate("smörgås")["sentences"] == ["smörgåsa smörgås é"]


def test_the_flag_separates_a_thought_whose_stream_equals_the_reply(scripted):
    scripted.runner.script = scripted.frontend.tokenizer.encode("<think>\nQ Z\n</think>\n\nYes")
    reply = scripted.openai().chat.completions.create(
        model=scripted.frontend.name, messages=[{"role": "user", "content": "a"}]
    )
    message = reply.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == ("Q Z", "Q Z", "Yes")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 7
    deltas = [event["choices"][0]["delta"] for event in scripted.chat("a", stream=True)]
    assert ["".join(it.get(key, "") for it in deltas) for key in ("reasoning_content", "content")] == ["Q Z", "Yes"]
    assert scripted.chat("a", separate_reasoning=False)["choices"][0]["message"]["content"].startswith("<think>")
    cut = scripted.chat("a", thinking_token_budget=2, max_tokens=9)["choices"][0]["message"]
    assert cut["reasoning_content"] == "Q"


def test_a_bad_word_is_barred_only_as_a_whole(scripted):
    assert said(scripted, "XY QZ", bad_words=["XZ"], seed=0) == "XY QZ"
    scripted.runner.script = scripted.frontend.tokenizer.encode("XY QZ")
    for word, start, barred in ("QZ", "XY Q", "XY QZ"), ("Y", "X", "XY"):
        written = text(scripted.complete("a", bad_words=[word], **GREEDY))
        assert written.startswith(start)
        assert not written.startswith(barred)


@pytest.mark.parametrize("fields", [{}, {"stop": "YZ"}])
def test_token_ids_are_the_sampled_ones_streamed_or_not(scripted, fields):
    tokenizer, fields = scripted.frontend.tokenizer, fields | {"return_token_ids": True, "max_tokens": 99}
    scripted.runner.script = script = tokenizer.encode("<think>\nQ\n</think>\n\n☃<|mine|> XYZ")
    expected, prompt = script if "stop" in fields else [*script, tokenizer.eos_id], tokenizer.encode("a b", True)
    reply, events = scripted.chat("a", **fields), scripted.chat("a", stream=True, **fields)
    assert reply["prompt_token_ids"] == events[0]["prompt_token_ids"] == [*scripted.runner.prompt]
    streamed = [id for event in events for id in event["choices"][0].get("token_ids", ())]
    assert reply["choices"][0]["token_ids"] == streamed == expected
    for echo in False, True:
        [choice] = scripted.complete("a b", echo=echo, **fields)["choices"]
        chunks = [event["choices"][0] for event in scripted.stream("a b", echo=echo, **fields)]
        assert choice["token_ids"] == [id for chunk in chunks for id in chunk["token_ids"]] == expected
        assert [it["prompt_token_ids"] for it in (choice, *chunks) if "prompt_token_ids" in it] == [prompt] * 2
    assert "token_ids" not in scripted.complete("a")["choices"][0]


def test_a_token_that_is_part_of_a_character_has_its_own_bytes(scripted):
    snowman, letter = (scripted.frontend.tokenizer.encode(text) for text in "☃Q")
    scripted.runner.script = [*snowman, snowman[0], *letter]
    entries = scripted.chat("a", logprobs=True)["choices"][0]["logprobs"]["content"]
    assert [entry["bytes"] for entry in entries] == [[0xE2], [0x98], [0x83], [0xE2], [*b"Q"], []]
    assert "".join(entry["token"] for entry in entries) == "☃\ufffdQ"


def test_only_allowed_tokens_are_sampled(tiny):
    ids = tiny.frontend.tokenizer.encode("QZ")
    assert set(text(tiny.complete("a", allowed_token_ids=ids, max_tokens=40, temperature=9, seed=0))) == {"Q", "Z"}
    reply = tiny.request("POST", "/v1/completions", {"prompt": "a", "allowed_token_ids": ids, "guided_regex": "Qa"})
    assert (reply.status, reply.json["error"]["param"]) == (400, "allowed_token_ids")


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_grammar": 'root ::= "(" root ")" | answer\nanswer ::= [0-9]'},
        {"structured_outputs": {"grammar": 'start: "(" start ")" | answer\nanswer: /[0-9]/'}},
    ],
)
def test_a_grammar_in_gbnf_or_lark_is_enforced(tiny, fields):
    bias = {str(tiny.frontend.tokenizer.encode("(")[0]): 2}
    texts = [it["text"] for it in tiny.complete("a", n=8, seed=0, max_tokens=99, logit_bias=bias, **fields)["choices"]]
    assert all(re.fullmatch(r"\(*\d\)*", it) and it.count("(") == it.count(")") for it in texts)
    assert any("(" in it for it in texts)


def test_prompt_logprobs_are_those_that_echo_gives(tiny):
    ids, fields = list(range(260, 300)), {"seed": 0, "max_tokens": 3}
    echoed = tiny.complete(ids, echo=True, logprobs=3, **fields)["choices"][0]["logprobs"]
    [choice] = tiny.complete(ids, prompt_logprobs=3, logprobs=1, **fields)["choices"]
    first, *scores = choice.pop("prompt_logprobs")
    assert [choice] == tiny.complete(ids, logprobs=1, **fields)["choices"]
    assert first is None
    assert [it[str(id)]["logprob"] for id, it in zip(ids[1:], scores, strict=True)] == echoed["token_logprobs"][1:40]
    for position, top in zip(scores, echoed["top_logprobs"][1:], strict=False):
        ranked = sorted((it["rank"], it["logprob"]) for it in position.values() if it["rank"])
        assert ranked == list(enumerate(sorted(top.values(), reverse=True)[:3], 1))
    reply = tiny.chat("a", prompt_logprobs=0, **fields)
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    assert reply["choices"] == tiny.chat("a", **fields)["choices"]


def test_a_truncated_prompt_answers_as_its_kept_tokens_do(tiny):
    ids = tiny.frontend.tokenizer.encode(long := PROMPT * 40)
    for fields, kept in [
        ({"truncate_prompt_tokens": 5}, ids[-5:]),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, ids[:5]),
        ({"truncate_prompt_tokens": -1}, ids[-688:]),
    ]:
        assert text(tiny.complete(long, echo=True, **fields, **GREEDY)) == text(
            tiny.complete(kept, echo=True, **GREEDY)
        )
    assert tiny.chat(long, truncate_prompt_tokens=9, **GREEDY)["usage"]["prompt_tokens"] == 9


def test_only_requests_with_one_salt_share_cached_blocks(tiny):
    def hits(salt):
        return tiny.complete(PROMPT, cache_salt=salt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [hits(salt) > 0 for salt in ("a", "b", "a")] == [False, False, True]


def test_continuous_usage_counts_up_in_every_chunk(tiny):
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [
        it["usage"]["completion_tokens"] for it in tiny.stream("a", stream_options=options, ignore_eos=True, **GREEDY)
    ]
    assert 0 < counts[0] < 12 == counts[-2] == counts[-1]
    assert counts == sorted(counts)


def test_a_field_without_effect_is_logged_once_and_any_other_is_refused_and_logged(tiny, caplog):
    caplog.set_level(logging.INFO)
    leniency.log_once.cache_clear()
    plain = {"role": "assistant", "content": "b"}
    for _ in range(2):
        reply = tiny.chat("a", plain | {"provider_specific_fields": {}, "id": "1"}, "c", cache_prompt=True, **GREEDY)
    assert reply["choices"] == tiny.chat("a", plain, "c", **GREEDY)["choices"]
    assert [caplog.text.count(f"field {it} is") for it in ("cache_prompt", "provider_specific_fields", "id")] == [
        1,
        1,
        1,
    ]
    assert tiny.request("POST", "/v1/completions", {"prompt": "a", "mirostat": 2}).status == 400
    assert "unsupported field 'mirostat'" in caplog.text
