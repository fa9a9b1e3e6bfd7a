import random

import pytest
import torch

from tests.support.models import (
    SMOL,
    byte_level_tokenizer,
    chosen,
    load_reference,
    reference_logprobs,
    save_tiny,
    sentencepiece_tokenizer,
)
from tests.support.servers import in_process

CHAT = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"

NONE_CACHED = {"prompt_tokens_details": {"cached_tokens": 0}}


def text(reply):
    return reply["choices"][0]["text"]


def test_a_completion_has_the_new_text_and_counts_tokens(smol):
    reply = smol.complete("The capital of France is", temperature=0, max_tokens=2, model=SMOL)
    assert reply["choices"] == [{"index": 0, "text": " Paris.", "logprobs": None, "finish_reason": "length"}]
    assert reply["usage"] == {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7} | NONE_CACHED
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
    assert text(tiny.complete(tiny.frontend.tokenizer.encode("the fox"), seed=4)) == by_text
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
    harmless = {"user": "x", "n": 1, "echo": False, "presence_penalty": 0, "stop": "", "max_tokens": None}
    harmless |= {"suffix": "", "skip_special_tokens": True, "length_penalty": 1.0, "response_format": {"type": "text"}}
    assert text(tiny.complete("the", seed=1, **harmless)) == text(tiny.complete("the", seed=1))


def joined(events, count):
    """The choices of a stream, put together."""
    choices = [{"index": index, "text": "", "logprobs": None, "finish_reason": None} for index in range(count)]
    for part in (part for event in events for part in event["choices"]):
        choice = choices[part["index"]]
        assert choice["finish_reason"] is None
        choice["text"] += part["text"]
        choice["finish_reason"] = part["finish_reason"]
        if part["logprobs"]:
            choice["logprobs"] = {k: (choice["logprobs"] or {}).get(k, []) + v for k, v in part["logprobs"].items()}
    return choices


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def small_batch(request, tmp_path_factory):
    with in_process(save_tiny(tmp_path_factory.mktemp("model"), tokenizer=request.param()), max_batch_size=4) as server:
        yield server


def test_only_this_route_adds_the_tokenizer_s_own_bos(small_batch):
    plain = len(small_batch.generate("the", tokens_to_generate=1)["token_ids"][0]) - 1
    adds_bos = small_batch.frontend.tokenizer.adds_leading_space  # true of the SentencePiece one
    assert small_batch.complete("the")["usage"]["prompt_tokens"] == plain + adds_bos
    assert small_batch.complete("the", add_special_tokens=False)["usage"]["prompt_tokens"] == plain


@pytest.mark.parametrize("prompts", [["the fox", "a", "red stone"], [[5, 6], [7], [8, 9, 10]]], ids=["texts", "ids"])
def test_a_list_with_n_above_the_batch_size_is_in_order_streamed_or_not(small_batch, prompts):
    fields = {"n": 6, "seed": 1, "ignore_eos": True}
    reply, alone = small_batch.complete(prompts, **fields), [small_batch.complete(p, **fields) for p in prompts]
    assert [choice["index"] for choice in reply["choices"]] == list(range(18))
    texts = [choice["text"] for choice in reply["choices"]]
    assert texts == [choice["text"] for one in alone for choice in one["choices"]]
    assert len(set(texts)) == 18
    singles = [small_batch.complete(prompt, **fields | {"n": 1}) for prompt in prompts]
    assert texts[::6] == list(map(text, singles))
    assert reply["usage"]["prompt_tokens"] == sum(one["usage"]["prompt_tokens"] for one in singles)
    assert reply["usage"]["completion_tokens"] == 18 * 16

    *events, last = small_batch.stream(prompts, stream_options={"include_usage": True}, **fields)
    assert joined(events, 18) == reply["choices"]
    assert (last["usage"], {event["id"] for event in events}) == (reply["usage"], {last["id"]})


def test_streams_stops_echoes_and_offsets_agree_over_random_tokens(small_batch):
    rng, stopped = random.Random(0), 0
    for seed in range(60):
        prompt = rng.choice(["the  café 🦊", " a</s>b", rng.choices(range(300), k=6)])
        fields = {"seed": seed, "temperature": 3, "max_tokens": 24, "logprobs": rng.choice([0, 3]), "ignore_eos": True}
        free = text(small_batch.complete(prompt, **fields))
        start = rng.randrange(len(free))
        stop = free[start : start + rng.randint(1, 6)] if seed % 3 else free[-2:] + "never"
        fields |= {"stop": stop, "echo": seed % 2 == 0}
        reply = small_batch.complete(prompt, **fields)
        [choice], echo = reply["choices"], text(small_batch.complete(prompt, **fields | {"max_tokens": 0}))
        assert choice["text"] == echo + free.split(stop)[0]
        assert echo == prompt * fields["echo"] or isinstance(prompt, list)
        assert choice["finish_reason"] == ("stop" if stop in free else "length")
        assert joined(small_batch.stream(prompt, **fields), 1) == [choice]
        scores = choice["logprobs"]
        assert "".join(scores["tokens"]) == choice["text"]
        assert len(scores["tokens"]) == reply["usage"]["total_tokens" if echo else "completion_tokens"]
        for token, logprob, top, offset in zip(*scores.values(), strict=True):
            assert choice["text"].startswith(token, offset)
            assert top is logprob is None or (top[token] == logprob and 0 <= len(top) - fields["logprobs"] <= 1)
        stopped += reply["usage"]["completion_tokens"] < 24
    assert stopped > 25


@pytest.mark.parametrize(
    "prompt", ["\0", "\ufffd\ufeff\uffff", "\U0010ffff", " ", "\r\n", "<s>", "e\u0301\u202e", '"\\'], ids=ascii
)
def test_odd_strings_get_an_answer(small_batch, prompt):
    assert text(small_batch.complete(prompt, echo=True, logprobs=2, stop=prompt, temperature=1e308)).startswith(prompt)
    assert small_batch.chat(prompt, stop=prompt, max_tokens=2)["usage"]["completion_tokens"] > 0


def test_scoring_gives_transformers_log_probabilities_a_step_s_worth_at_a_time(tiny_model):
    ids, sizes = random.Random(0).choices(range(3, 311), k=700), []

    def watched(runner):
        submit = runner.submit
        runner.submit = lambda step: sizes.append(sum(row.logits for row in step)) or submit(step)
        return runner

    with in_process(tiny_model, watched) as server:
        reply = server.complete(ids, max_tokens=0, echo=True, logprobs=2)
    assert sizes == [512, 188]
    assert reply["usage"] == {"prompt_tokens": 700, "completion_tokens": 0, "total_tokens": 700} | NONE_CACHED
    scores, expected = reply["choices"][0]["logprobs"], reference_logprobs(load_reference(tiny_model), ids)
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][1:] == pytest.approx(chosen(expected, ids).tolist(), abs=2e-4)
    best = torch.tensor([sorted(top.values())[:-3:-1] for top in scores["top_logprobs"][1:]])
    torch.testing.assert_close(best, expected.topk(2).values, atol=2e-4, rtol=0)


def test_best_of_keeps_the_likeliest_by_token_and_counts_all(tiny):
    every = tiny.complete("the", n=7, seed=1, logprobs=0)
    means = {c["text"]: torch.tensor(c["logprobs"]["token_logprobs"]).mean() for c in every["choices"]}
    best = tiny.complete("the", n=2, best_of=7, seed=1)
    assert [c["text"] for c in best["choices"]] == sorted(means, key=means.get, reverse=True)[:2]
    assert (best["usage"], best["choices"][0]["logprobs"]) == (every["usage"], None)


def test_stop_token_ids_end_the_text_without_their_own_and_wait_for_min_tokens(distilgpt2):
    def run(**fields):
        reply = distilgpt2.complete("The capital of France is", temperature=0, max_tokens=6, **fields)
        return text(reply), reply["choices"][0]["finish_reason"]

    assert run(stop_token_ids=[286]) == run(stop_token_ids=[286], min_tokens=2) == (" the capital", "stop")
    assert not run(stop_token_ids=[286], min_tokens=3)[0].startswith(" the capital of")
    assert run(stop=["the"]) == (" ", "stop")
    assert run(stop=["the"], min_tokens=1) == (" the capital of ", "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {"40": 6, "41": -100}},
        {"presence_penalty": -2},
        {"frequency_penalty": -1.5},
        {"repetition_penalty": 0.5},
        {"logit_bias": {"40": 9}, "repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": 0.5},
    ],
    ids=str,
)
@torch.no_grad()
def test_biases_and_penalties_follow_their_formulas(tiny, tiny_model, fields):
    reference, ids, penalty = load_reference(tiny_model), [5, 40, 7], fields.get("repetition_penalty", 1)
    for _ in range(40):
        logits = reference(torch.tensor([ids])).logits[0, -1]
        for id, bias in fields.get("logit_bias", {}).items():
            logits[int(id)] += bias
        for id in set(ids):
            logits[id] *= penalty if logits[id] < 0 else 1 / penalty
        for id in set(ids[3:]):
            logits[id] -= ids[3:].count(id) * fields.get("frequency_penalty", 0) + fields.get("presence_penalty", 0)
        ids.append(int(logits.argmax()))
    greedy = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
    assert text(tiny.complete(ids[:3], **greedy, **fields)) == tiny.frontend.tokenizer.decode(ids[3:])
    assert text(tiny.complete(ids[:3], **greedy)) != tiny.frontend.tokenizer.decode(ids[3:])


def test_a_vanishing_repetition_penalty_still_samples(tiny):
    assert tiny.complete("the", repetition_penalty=5e-324, ignore_eos=True)["usage"]["completion_tokens"] == 16
