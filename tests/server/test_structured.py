import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from nemo_inference.engine import grammar
from tests.support.models import byte_level_tokenizer, save_tiny, sentencepiece_tokenizer
from tests.support.servers import PATIENCE, in_process

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["東京", 'a"b', None]}},
}
AS_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}}


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def server(request, tmp_path_factory):
    """Random weights know no JSON, so whatever form the text has is the grammar's doing."""
    with in_process(save_tiny(tmp_path_factory.mktemp("model"), tokenizer=request.param())) as server:
        yield server


def texts(server, **fields):
    choices = server.chat("fox", n=16, seed=0, temperature=3, **fields)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


@pytest.mark.parametrize(
    "fields", [AS_FORMAT, {"guided_json": json.dumps(SCHEMA)}, {"structured_outputs": {"json": SCHEMA}}]
)
def test_text_follows_a_schema(server, fields):
    values = list(map(json.loads, texts(server, **fields)))
    for value in values:
        jsonschema.validate(value, SCHEMA)
    assert len({value["age"] for value in values}) > 4


def test_json_object_gives_an_object(smol):
    reply = smol.chat(
        "Reply in JSON with the one key 'capital': what is the capital of France?",
        response_format={"type": "json_object"},
        temperature=0,
        max_tokens=80,
    )
    assert isinstance(json.loads(reply["choices"][0]["message"]["content"]), dict)


def test_whitespace_is_bounded_though_the_model_wants_nothing_else(server):
    tokenizer = server.frontend.tokenizer
    blanks = {str(id): 100 for id in range(tokenizer.size) if tokenizer.token_bytes(id).isspace()}
    for text in texts(server, logit_bias=blanks, **AS_FORMAT):
        assert max(map(len, re.findall(r"\s+", text))) == 20


@pytest.mark.parametrize("pattern", [r"[0-9]{3}-[a-f]{2}", r"a/b\\c|é🦊", r" the\.\n?", "^(yes|no)$", "a\nb", ""])
def test_text_follows_a_regex(server, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(server, structured_outputs={"regex": pattern}))
    assert re.fullmatch(pattern, server.complete("fox", guided_regex=pattern, max_tokens=30)["choices"][0]["text"])


@pytest.mark.parametrize(
    "choices",
    [["yes", "no", " maybe"], ["🦊", 'a" | "b', "x\\y\nstart: /./", "\x7f\0"], ["a", "ab", ""], ["</s>", "x<s>y"]],
)
def test_text_is_one_of_the_choices_whatever_they_hold(server, choices):
    found = set(texts(server, guided_choice=choices))
    assert len(found) > 1 and found <= set(choices)  # noqa: PT018


def test_thousands_of_choices_pass_the_trial_compilation(server):
    choices = [f"item {n}" for n in range(5000)]
    assert set(texts(server, guided_choice=choices)) <= set(choices)


def test_others_are_served_while_a_grammar_compiles(server, monkeypatch):
    entered, finish, compile = threading.Event(), threading.Event(), grammar.GrammarCompiler.compile

    def slow(*arguments):
        entered.set()
        assert finish.wait(PATIENCE)
        return compile(*arguments)

    monkeypatch.setattr(grammar.GrammarCompiler, "compile", slow)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(texts, server, guided_choice=["a"])
        assert entered.wait(PATIENCE)
        assert server.complete("fox", ignore_eos=True)["usage"]["completion_tokens"] == 16
        finish.set()
        assert set(waiting.result()) == {"a"}


def test_a_grammar_that_fails_midway_is_an_error_and_not_a_short_text(server):
    dead_end = {
        "type": "array",
        "prefixItems": [{"const": 1}, {"$ref": "#/$defs/a"}],
        "minItems": 2,
        "$defs": {"a": {"$ref": "#/$defs/a"}},
    }
    events = server.stream("fox", guided_json=dead_end, max_tokens=200)
    assert events[-1]["error"]["param"] == "guided_json"
    assert server.ok("GET", "/health")
