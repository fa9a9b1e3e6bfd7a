import math

import pytest
from pydantic import ValidationError

from nemo_inference.engine import grammar
from nemo_inference.engine.call import Caller
from nemo_inference.protocols.openai import completions
from nemo_inference.protocols.openai.schemas import ChatBody, CompletionBody
from tests.support.runners import Wrapper
from tests.support.servers import in_process


class Unreachable(Wrapper):
    def __init__(self, runner):
        self._runner = runner
        self.steps = 0

    def submit(self, _):
        self.steps += 1


@pytest.fixture(scope="module")
def server(tiny_model):
    with in_process(tiny_model, wrap_runner=Unreachable, max_batch_size=8, max_queue=120 - 8) as client:
        yield client


def assert_refused(server, path, body, field, limit, status=400):
    reply = server.request("POST", path, body)
    assert reply.status == status, reply.data
    error = reply.json["error"]
    assert error["param"] == field
    assert error["message"].startswith(f"{field}: ")
    assert limit in error["message"]
    assert server.runner.steps == 0


@pytest.mark.parametrize(
    ("fields", "field", "limit"),
    [
        ({"sentences": "abc"}, "sentences", "array"),
        ({"sentences": []}, "sentences", "at least 1"),
        ({"sentences": ["a"] * 129}, "sentences", "at most 128"),
        ({"sentences": ["a"] * 121}, "sentences", "at most 120"),
        ({"sentences": ["a", ""]}, "sentences[1]", "at least 1 token"),
        ({"sentences": ["a", 3]}, "sentences[1]", "a string or a list of token ids"),
        ({"sentences": [[1, 2.5]]}, "sentences[0][1]", "integer"),
        ({"sentences": [[True]]}, "sentences[0][0]", "integer"),
        ({"sentences": [[1, 311]]}, "sentences[0]", "0 to 310"),
        ({"sentences": [[-1]]}, "sentences[0]", "0 to 310"),
        ({"sentences": [[10**40]]}, "sentences[0]", "0 to 310"),
        ({"sentences": [[1] * 700], "add_BOS": True}, "sentences[0]", "701 tokens, but the model's context holds 700"),
        ({"sentences": ["x" * 5_000_000]}, "sentences[0]", "5000000 characters"),
        ({"tokens_to_generate": 0}, "tokens_to_generate", "greater than or equal to 1"),
        ({"tokens_to_generate": "5"}, "tokens_to_generate", "integer"),
        ({"min_tokens_to_generate": -1}, "min_tokens_to_generate", "greater than or equal to 0"),
        ({"temperature": 101, "greedy": True}, "temperature", "less than or equal to 100"),
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"temperature": math.nan}, "temperature", "finite"),
        ({"top_k": -1}, "top_k", "greater than or equal to 0"),
        ({"top_k": 2.5}, "top_k", "whole number"),
        ({"top_k": 10**400}, "top_k", "number"),
        ({"top_p": 1.1}, "top_p", "less than or equal to 1"),
        ({"repetition_penalty": 0.9}, "repetition_penalty", "greater than or equal to 1"),
        ({"repetition_penalty": math.inf}, "repetition_penalty", "finite"),
        ({"end_strings": "x"}, "end_strings", "array"),
        ({"end_strings": [1]}, "end_strings[0]", "string"),
        ({"end_strings": ["x" * 1025]}, "end_strings[0]", "1024"),
        ({"random_seed": -1}, "random_seed", "greater than or equal to 0"),
        ({"neighbors": -1}, "neighbors", "greater than or equal to 0"),
        ({"task_ids": [0]}, "task_ids", "not supported"),
        *(({flag: 1}, flag, "boolean") for flag in ("greedy", "add_BOS", "compute_logprob", "all_probs")),
    ],
)
def test_generate_names_the_field_and_the_limit(server, fields, field, limit):
    assert_refused(server, "/generate", {"sentences": ["a"]} | fields, field, limit)


@pytest.mark.parametrize(
    ("fields", "field", "limit"),
    [
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": ""}, "prompt", "at least 1 token"),
        ({"prompt": [311], "stream": True}, "prompt", "0 to 310"),
        ({"prompt": [1] * 701}, "prompt", "holds 700"),
        ({"max_tokens": -1}, "max_tokens", "greater than or equal to"),
        ({"temperature": -0.1}, "temperature", "greater than or equal to 0"),
        ({"top_p": 2}, "top_p", "less than or equal to 1"),
        ({"top_k": -2}, "top_k", "greater than or equal to -1"),
        ({"min_p": 2}, "min_p", "less than or equal to 1"),
        ({"seed": 1.5}, "seed", "integer"),
        ({"stream": "yes"}, "stream", "boolean"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "stream"),
        ({"stream": True, "stream_options": {"include_usage": 1}}, "stream_options.include_usage", "boolean"),
        ({"suffix": "x"}, "suffix", "only '' is supported"),
        ({"prompt": []}, "prompt", "at least 1 token"),
        ({"prompt": ["a", 1]}, "prompt[1]", "string"),
        ({"prompt": [[1], [311]]}, "prompt[1]", "0 to 310"),
        ({"prompt": ["a"] * 121}, "prompt", "at most 120"),
        ({"prompt": ["a"] * 11, "n": 11}, "n", "121 sequences; at most 120"),
        ({"best_of": 10**30}, "best_of", "at most 120"),
        ({"n": 3, "best_of": 2}, "best_of", "at least n"),
        ({"best_of": 2, "stream": True}, "best_of", "streamed"),
        ({"logprobs": 21}, "logprobs", "20"),
        ({"stop": "x" * 1025}, "stop", "1024"),
        ({"use_beam_search": True}, "use_beam_search", "False"),
        ({"guided_json": "{"}, "guided_json", "EOF"),
        ({"stop": ["a", 1]}, "stop[1]", "string"),
        ({"stop_token_ids": [311]}, "stop_token_ids", "0 to 310"),
        ({"min_tokens": 17}, "min_tokens", "16"),
        ({"logit_bias": {"311": 1}}, "logit_bias", "0 to 310"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1", "100"),
        ({"logit_bias": {"one": 1}}, "logit_bias.one", "pattern"),
        ({"presence_penalty": 3}, "presence_penalty", "2"),
        ({"repetition_penalty": 0}, "repetition_penalty", "greater than 0"),
    ],
)
def test_completions_names_the_field_and_the_limit(server, fields, field, limit):
    assert_refused(server, "/v1/completions", {"prompt": "a"} | fields, field, limit)


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)} | {"9000": {}}}


def tool(name="f", **more):
    return {"type": "function", "function": {"name": name, **more}}


def schema(**keywords):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": keywords, "strict": True}}}


@pytest.mark.parametrize(
    ("fields", "field", "limit"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role", "'user'"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0]", "'text'"),
        ({"messages": [{"role": "user", "content": "x" * 800}]}, "messages", "holds 700"),
        ({"messages": [{"role": "user", "content": "x" * 5_000_000}]}, "messages", "characters"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens", "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"n": 121}, "n", "at most 120"),
        ({"audio": {}}, "audio", "not supported"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "chat_template cannot"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "json_schema"),
        (schema(type="thing"), "response_format", "Invalid type: thing"),
        (schema(type="array", uniqueItems=True), "response_format", "uniqueItems"),
        (schema(type="array", uniqueItems=True, **{"x-guidance": {"lenient": True}}), "response_format", "uniqueItems"),
        (schema(type="integer", minimum=2, maximum=1), "response_format", "Unsatisfiable"),
        (schema(const="x" * 2_000_000), "response_format", "the limit is 1048576"),
        (schema() | {"guided_regex": "a"}, "guided_regex", "together with response_format"),
        (schema() | {"min_tokens": 1}, "min_tokens", "together with response_format"),
        (schema() | {"stop_token_ids": [5]}, "stop_token_ids", "together with response_format"),
        (schema(enum=[2**53 + 1]), "response_format", "2^53"),
        (schema(properties={str(n): {} for n in range(1025)}), "response_format", "1025 optional properties"),
        (schema(**CHAIN), "response_format", "nested too deeply"),
        ({"guided_regex": "["}, "guided_regex", "unclosed character class"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "at least 1"),
        ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar", "neither GBNF nor Lark"),
        ({"guided_grammar": "start: missing"}, "guided_grammar", "missing"),
        ({"guided_grammar": '%llguidance {"no_forcing": false}\nstart: "a"'}, "guided_grammar", "not supported"),
        ({"allowed_token_ids": [311]}, "allowed_token_ids", "outside the vocabulary"),
        ({"allowed_token_ids": [2], "min_tokens": 1}, "allowed_token_ids", "min_tokens"),
        ({"bad_words": [" "]}, "bad_words[0]", "pattern"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "stream"),
        (
            {"messages": [{"role": "user", "content": "x" * 800}]},
            "messages",
            "this model's maximum context length is 700",
        ),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tools": [tool()], "tool_choice": tool("g")}, "tool_choice", "g is not in tools"),
        ({"tools": [tool(), tool()]}, "tools", "same name"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name", "pattern"),
        ({"tools": [tool(parameters={"type": "string"})], "tool_choice": "required"}, "tools", "type object"),
        ({"tools": [tool(parameters={"not": {}}, strict=True)]}, "tools", '"not"'),
    ],
)
def test_chat_names_the_field_and_the_limit(server, fields, field, limit):
    body = {"messages": [{"role": "user", "content": "a"}]} | fields
    assert_refused(server, "/v1/chat/completions", body, field, limit)


def test_a_grammar_that_compiles_too_slowly_is_refused(server, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 0.01)
    assert_refused(
        server, "/v1/completions", {"prompt": "a", "guided_regex": "a?" * 200_000}, "guided_regex", "0.01 seconds"
    )


def test_too_many_log_probabilities_are_refused(smol):
    reply = smol.request("POST", "/v1/completions", {"prompt": "a", "max_tokens": 8000, "n": 100, "logprobs": 20})
    assert (reply.status, reply.json["error"]["param"]) == (400, "logprobs")


def test_another_model_s_name_is_a_404(server):
    assert_refused(server, "/v1/completions", {"prompt": "a", "model": "other"}, "model", server.frontend.name, 404)


@pytest.mark.parametrize("path", ["/generate", "/v1/completions", "/v1/chat/completions", "/tokenize"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "Invalid JSON"),
        (b'{"a": ', "Invalid JSON"),
        (b"[1]", "object"),
        (b'{"a": "\xff"}', "UTF-8"),
        (rb'{"a": "\ud800"}', "Invalid JSON"),
        pytest.param(b'{"a":' * 100_000, "more than 200 levels", id="nested"),
    ],
)
def test_a_body_that_is_no_json_object_is_a_400(server, path, data, cause):
    assert_refused(server, path, data, "body", cause)


def test_a_reply_too_large_to_hold_is_refused(smol):
    reply = smol.request("PUT", "/generate", {"sentences": ["a"], "all_probs": True, "tokens_to_generate": 8000})
    assert (reply.status, reply.json["error"]["param"]) == (400, "all_probs")


def test_http_errors_have_the_same_body(server):
    replies = [
        server.request("PUT", "/nowhere"),
        server.request("GET", "/generate"),
        server.request("PUT", "/generate", b" " * (33 << 20)),
    ]
    assert [reply.status for reply in replies] == [404, 405, 413]
    assert all(reply.json["error"]["type"] == "invalid_request_error" for reply in replies)
    assert "PUT" in replies[1].headers["Allow"]
    assert "33554432 bytes" in replies[2].json["error"]["message"]


@pytest.mark.parametrize("headers", [{}, {"Expect": "100-continue"}])
def test_a_large_body_is_refused_on_its_headers(server, headers):
    assert server.request("PUT", "/generate", Content_Length=str(1 << 40), **headers).status == 413


def test_a_caller_that_sends_a_large_body_whole_gets_its_413_and_keeps_its_connection(server):
    connection = server.send("PUT", "/generate", b" " * (70 << 20), Connection="close")
    assert b"33554432 bytes" in connection.getresponse().read()
    connection.request("GET", "/health")
    assert connection.getresponse().status == 200


def test_too_many_biases_are_refused(server):
    biases = {str(id).zfill(width): 1 for id in range(300) for width in range(1, 10)}
    for fields in {"logit_bias": dict.fromkeys(range(300_000), "bad")}, {"logit_bias": biases, "n": 120}:
        assert_refused(server, "/v1/completions", {"prompt": "a"} | fields, "logit_bias", "the limit is 262144")


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/generate"])
def test_an_enormous_prompt_is_refused_before_it_is_tokenised_whole(smol, monkeypatch, path):
    text, tokenizer, sizes = "word 1 " * 90_000, smol.frontend.tokenizer, []
    assert len(text) < smol.frontend.prompts.longest_text
    monkeypatch.setattr(tokenizer, "encode", lambda part, real=tokenizer.encode: sizes.append(len(part)) or real(part))
    messages = [{"role": "user", "content": text}]
    body = (
        {"sentences": [messages]}
        if path == "/generate"
        else {"messages": messages}
        if "chat" in path
        else {"prompt": text}
    )
    assert "characters, but the model's context holds 8192" in smol.request("POST", path, body).json["error"]["message"]
    assert sum(sizes) < len(text) / 10


def test_a_long_text_of_few_tokens_is_a_prompt(smol):
    body = CompletionBody(prompt=("-" * 32 + " ") * 4000)
    [query] = smol.frontend.prepare(completions.translate(smol.frontend, body)[0], Caller()).queries
    assert len(query.prompt) <= 8192


def test_a_body_of_too_many_parts_is_refused_before_it_is_parsed(server):
    for parts in [[]] * (1 << 19), dict.fromkeys(range(1 << 19), 1):
        assert_refused(server, "/v1/completions", {"user": '"\\', "prompt": parts}, "body", "the limit is 524288")


def test_brackets_in_a_string_are_no_parts(server):
    assert_refused(server, "/v1/completions", {"user": "\\", "prompt": '"[{:' * (1 << 19)}, "prompt", "characters")


def test_only_the_first_of_a_list_s_faults_is_looked_at():
    with pytest.raises(ValidationError) as caught:
        ChatBody.model_validate({"messages": [{"role": "user"}], "modalities": ["audio"] * 3})
    assert caught.value.error_count() == 1
