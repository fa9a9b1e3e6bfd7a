import pytest

from tests.support.runners import Scripted
from tests.support.servers import in_process

FRANCE = "The capital of France is"


def api(server, *prompts, **fields):
    return server.ok("PUT", "/api", {"prompts": prompts, **fields}).json


def test_a_reply_has_megatron_s_fields(distilgpt2):
    assert api(distilgpt2, FRANCE, top_k=1, tokens_to_generate=2, no_log=True, top_p_decay=0.0, length_penalty=1.0) == {
        "text": ["The capital of France is the capital"],
        "segments": [["The", " capital", " of", " France", " is", " the", " capital"]],
        "logprobs": None,
    }


def test_it_samples_as_generate_does_but_with_top_p_off(tiny):
    fields = {"random_seed": 4, "temperature": 2, "add_BOS": True}
    expected = tiny.generate("", "the fox", top_p=1, compute_logprob=True, **fields)
    reply = api(tiny, "", "the fox", logprobs=True, **fields)
    assert list(reply.values()) == [expected[key] for key in ("sentences", "tokens", "logprob")]
    assert (
        api(tiny, "the fox", top_p=0.3, **fields)["text"] == tiny.generate("the fox", top_p=0.3, **fields)["sentences"]
    )


def test_no_new_tokens_scores_the_prompts(tiny):
    expected = tiny.generate("the red fox", tokens_to_generate=1, compute_logprob=True)
    assert api(tiny, "the red fox", tokens_to_generate=0, logprobs=True) == {
        "text": ["the red fox"],
        "segments": [expected["tokens"][0][:-1]],
        "logprobs": [expected["logprob"][0][:-1]],
    }


def test_a_line_s_end_or_a_blank_line_can_stop_the_text(tiny_model):
    with in_process(tiny_model, wrap_runner=Scripted) as server:
        server.runner.script = server.frontend.tokenizer.encode(" fox\nruns\n\nover")
        assert api(server, "the")["text"] == ["the fox\nruns\n\nover"]
        assert api(server, "the", stop_on_eol=True)["text"] == ["the fox\n"]
        assert api(server, "the", stop_on_double_eol=True)["text"] == ["the fox\nruns\n\n"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"sentences": ["a"]}, "sentences: this route takes prompts"),
        ({"prompts": ["a"], "max_len": 5}, "max_len: this route takes tokens_to_generate"),
        ({"prompts": ["a"], "beam_width": 2}, "beam_width: beam search is not supported"),
        ({"prompts": ["a"], "top_p": 0.5, "top_p_decay": 0.5}, "top_p_decay: only 0 is supported"),
        ({"prompts": ["a"], "prevent_newline_after_colon": True}, "prevent_newline_after_colon: only False"),
        ({"prompts": ["a"], "top_k": 2, "top_p": 0.5}, "top_p: it cannot be used together with top_k"),
        ({"prompts": ["a"], "top_k": 1001}, "top_k: Input should be less than or equal to 1000"),
        ({"prompts": ["a"], "tokens_to_generate": 0}, "tokens_to_generate: 0 scores the prompts"),
        ({"prompts": ["a", ""]}, "prompts[1]: a prompt needs at least 1 token"),
        ({"prompts": ["a"] * 129}, "prompts: List should have at most 128"),
    ],
)
def test_an_error_is_in_message_where_megatron_s_client_looks(tiny, body, message):
    reply = tiny.request("PUT", "/api", body)
    assert reply.status == 400
    assert reply.json["message"].startswith(message)
