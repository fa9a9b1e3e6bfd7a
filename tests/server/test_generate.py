import json
import logging

import pytest
import torch

from tests.support.models import chosen, load_reference, reference_greedy, save_tiny
from tests.support.servers import in_process

CHAT = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"
FRANCE = "The capital of France is"
LONG = {"tokens_to_generate": 20, "min_tokens_to_generate": 20}


def test_a_reply_has_nemo_s_fields(distilgpt2):
    assert distilgpt2.generate(FRANCE, greedy=True, tokens_to_generate=2) == {
        "sentences": ["The capital of France is the capital"],
        "tokens": [["The", " capital", " of", " France", " is", " the", " capital"]],
        "token_ids": [[464, 3139, 286, 4881, 318, 262, 3139]],
        "offsets": [[0, 3, 11, 14, 21, 24, 28]],
        "logprob": None,
    }


def test_other_tokenizers_show_their_pieces_and_bos_has_no_length(tiny):
    reply = tiny.generate("the the", add_BOS=True, tokens_to_generate=1)
    assert reply["tokens"][0][:3] == ["<s>", "the", "Ġthe"]
    assert reply["offsets"] == [[0, 0, 3, 7]]
    assert reply["sentences"][0].startswith("the the")


def test_the_defaults_are_64_tokens_at_top_p_0_9(tiny):
    fields = {"random_seed": 1, "min_tokens_to_generate": 99}
    reply = tiny.generate([5], **fields)
    assert len(reply["token_ids"][0]) == 65
    assert reply == tiny.generate([5], top_p=0.9, temperature=1, top_k=0, repetition_penalty=1, **fields)
    assert reply != tiny.generate([5], top_p=1, **fields) == tiny.generate([5], top_p=0, **fields)


def test_each_row_of_a_list_is_as_it_is_alone(tiny):
    prompts, fields = ["a", "the quick red fox runs", [7, 8]], {"random_seed": 3, "all_probs": True, **LONG}
    reply, alone = tiny.generate(*prompts, **fields), [tiny.generate(prompt, **fields) for prompt in prompts]
    assert reply == {key: [one[key][0] for one in alone] for key in reply}


def test_equal_prompts_give_different_samples_and_a_seed_repeats_them(tiny):
    def sample(**fields):
        return [tuple(ids) for ids in tiny.generate(*[""] * 8, add_BOS=True, **LONG, **fields)["token_ids"]]

    assert sample(random_seed=0) == sample(random_seed=0)
    assert len({*sample(random_seed=0), *sample(random_seed=10**30), *sample(), *sample(random_seed=None)}) == 32


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 1e-8},
        {"top_k": 1, "top_p": 1},
        {"top_k": 1.0, "temperature": 100},
        {"greedy": True, "top_k": 2.5, "temperature": 9, "repetition_penalty": 5},
        {"greedy": True, "neighbors": 2, "stream": True},
    ],
    ids=str,
)
def test_the_ways_in_which_clients_ask_for_greedy_text(tiny, fields):
    assert tiny.generate("the", **LONG, **fields) == tiny.generate("the", greedy=True, **LONG)


def test_a_top_k_above_the_vocabulary_is_off(tiny):
    assert tiny.generate("the", top_k=1e30, random_seed=1) == tiny.generate("the", random_seed=1)


def test_the_repetition_penalty_is_transformers(tiny, tiny_model):
    reference, prompt = load_reference(tiny_model), [5, 6, 7]
    expected = reference_greedy(reference, prompt, 60, repetition_penalty=1.5)
    assert expected != reference_greedy(reference, prompt, 60)
    assert tiny.generate(prompt, top_k=1, repetition_penalty=1.5, tokens_to_generate=60)["token_ids"] == [expected]


def test_an_enormous_penalty_still_samples(tiny):
    assert len(tiny.generate(list(range(311)), repetition_penalty=1e308, **LONG)["token_ids"][0]) == 331


def test_log_probabilities_are_the_model_s_own_whatever_the_sampling(tiny):
    reply = tiny.generate("the fox", temperature=0.3, top_k=3, repetition_penalty=2, all_probs=True, **LONG)
    ids, full = reply["token_ids"][0], torch.tensor(reply["full_logprob"][0])
    assert full.shape == (len(ids) - 1, 311)
    torch.testing.assert_close(full.exp().sum(1), torch.ones(len(full)))
    assert reply["logprob"] == [chosen(full, ids).tolist()]
    scored = tiny.generate(ids, tokens_to_generate=1, compute_logprob=True)
    assert scored["logprob"][0][:-1] == reply["logprob"][0]
    assert "full_logprob" not in scored


def test_eos_ends_a_row_and_stays_in_it_unless_barred(smol):
    reply = smol.generate(CHAT, greedy=True, end_strings=[])
    ids = reply["token_ids"][0]
    assert (ids[-1], reply["tokens"][0][-1]) == (2, "<|im_end|>")
    assert "<|im_end|>" not in reply["sentences"][0]
    new = len(ids) - len(smol.frontend.tokenizer.encode(CHAT))
    assert smol.generate(CHAT, greedy=True, min_tokens_to_generate=new - 1)["token_ids"] == [ids]
    barred = smol.generate(CHAT, greedy=True, min_tokens_to_generate=new, tokens_to_generate=new)["token_ids"][0]
    assert barred[:-1] == ids[:-1]
    assert barred[-1] != 2


@pytest.mark.parametrize(
    ("end_string", "continuation"),
    [
        (" French", " the capital of the French"),  # one token
        ("the Fr" + "ench Republic", " the capital of the French Republic"),
        ("France is the", " the"),  # begins in the prompt
        ("capital of the Fre", " the capital of the French Republic. The"),  # ends inside a token, so it is missed
        ("ch", " the capital of the French Republic. The"),  # matched by its id alone
    ],
)
def test_end_strings_follow_nemo_s_rules_even_under_the_minimum(distilgpt2, end_string, continuation):
    fields = {"greedy": True, "tokens_to_generate": 8, "min_tokens_to_generate": 8, "end_strings": [end_string]}
    assert distilgpt2.generate(FRANCE, **fields)["sentences"] == [FRANCE + continuation]


def test_output_ends_at_the_model_s_context(tmp_path):
    with in_process(save_tiny(tmp_path, "gpt2")) as server:
        reply = server.generate([5] * 120, [5] * 128, tokens_to_generate=10**30, min_tokens_to_generate=99)
    assert list(map(len, reply["token_ids"])) == [129, 129]


def test_the_cache_limits_prompts_and_output(tiny_model):
    with in_process(tiny_model, kv_cache_tokens=64) as server:
        assert len(server.generate([5] * 60, **LONG)["token_ids"][0]) == 65
        reply = server.request("PUT", "/generate", {"sentences": [[5] * 65]})
    assert reply.status == 400
    assert "65 tokens, but the KV cache (--kv-cache-tokens) holds 64" in reply.json["error"]["message"]


def test_post_and_a_body_saved_on_windows_work_too(tiny):
    body = {"sentences": ["café 東京"], "greedy": True}
    saved = json.dumps(body, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    assert tiny.ok("POST", "/generate", saved).json == tiny.ok("PUT", "/generate", body).json


def test_unknown_keys_are_logged_and_prompts_are_not(tiny, caplog):
    with caplog.at_level(logging.DEBUG):
        tiny.generate("a private matter", **{"odd\nkey": "a private value"})
    assert r"odd\nkey" in caplog.text
    assert "private" not in caplog.text
