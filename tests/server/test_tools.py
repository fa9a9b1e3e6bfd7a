import json
import random

import jsonschema
import pytest

from nemo_inference.frontend.events import ToolCallEvent, text_of
from nemo_inference.frontend.request import FunctionSpec
from nemo_inference.frontend.tool_calls import CallReader, CallRules, call_ids
from tests.support.models import byte_level_tokenizer, save_tiny
from tests.support.runners import Scripted
from tests.support.servers import in_process

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "{Lima}"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Forecast.", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock.now"}}
STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
OSLO, TRICKY = '{"city": "Oslo"}', r'{"a": {"b": "}\"{\\"}}'
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'
NATIVE_TEMPLATE = (
    "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}{% for m in messages %}<s>{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)
HISTORY = [
    {"role": "user", "content": "Rain?"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": OSLO}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "sleet"},
]
REPLIES = [
    ("Just {text}, [1] <tool> ", "Just {text}, [1] <tool> ", []),
    ('{"name": "other", "arguments": {}}', '{"name": "other", "arguments": {}}', []),
    ('<tool_call>\n{"name": "wea', '<tool_call>\n{"name": "wea', []),
    (f"<tool_call>\n{CALL}\n</tool_call>", "", [OSLO]),
    (f"Wait.\n<tool_call>{CALL}</tool_call>\n<tool_call>\n{CALL}\n</tool_call>\nDone.", "Wait.Done.", [OSLO] * 2),
    (f'{{"name":"weather","parameters":{TRICKY}}}', "", [TRICKY]),
    (f'[{CALL[:-1]}, "id": "abc123xyz"}}, {CALL}]', "", [OSLO] * 2),
    (f'{{"type": "function", {CALL[1:]}', "", [OSLO]),
    (f'[{{"arguments": {TRICKY}, "name": "weather"}}, {CALL}] Done.', "Done.", [TRICKY, OSLO]),
    ("[weather(city='Oslo')]", "", [OSLO]),
    (CALL[:-5], "", [OSLO[:-4]]),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])  # single tokens, as Qwen's are
    tokenizer.add_special_tokens({"additional_special_tokens": ["[TOOL_CALLS]"]})
    folder = save_tiny(tmp_path_factory.mktemp("model"), tokenizer=tokenizer, max_position_embeddings=2000)
    with in_process(folder, Scripted) as server:
        yield server


def answer(server, script, **fields):
    """The content, the (name, arguments) of each call and the finish reason, on which a stream must agree."""
    server.runner.script = server.frontend.tokenizer.encode(script) if script else [0]
    fields = {"tools": [WEATHER, CLOCK], "seed": 0, "max_tokens": 900} | fields
    [choice] = server.chat("Rain?", **fields)["choices"]
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in choice["message"].get("tool_calls", [])
    ]
    chunks = [event["choices"][0] for event in server.chat("Rain?", stream=True, **fields)]
    streamed = []
    for part in (part for chunk in chunks for part in chunk["delta"].get("tool_calls", [])):
        if "id" in part:
            streamed.append((part["function"]["name"], ""))
        assert part["index"] == len(streamed) - 1
        streamed[-1] = (streamed[-1][0], streamed[-1][1] + part["function"]["arguments"])
    assert (streamed, chunks[-1]["finish_reason"]) == (calls, choice["finish_reason"])
    assert "".join(chunk["delta"].get("content") or "" for chunk in chunks) == (choice["message"]["content"] or "")
    return choice["message"]["content"], calls, choice["finish_reason"]


@pytest.mark.parametrize(("text", "content", "arguments"), REPLIES)
def test_calls_are_read_the_same_however_the_text_is_cut(text, content, arguments):
    rng = random.Random(0)
    for _ in range(100):
        cuts = [0, *sorted(rng.sample(range(len(text)), rng.randrange(len(text)))), len(text)]
        reader = CallReader(CallRules({"weather": FunctionSpec("weather", None, False)}, call_ids()))
        parts = [
            part for n in range(1, len(cuts)) for part in reader.add(text[cuts[n - 1] : cuts[n]], n == len(cuts) - 1)
        ]
        assert text_of(parts) == content
        calls = [part for part in parts if isinstance(part, ToolCallEvent)]
        assert ["".join(p.arguments for p in calls if p.call == n) for n in range(reader.calls)] == arguments


@pytest.mark.parametrize("tools", [[WEATHER], [STRICT, CLOCK]], ids=["free", "strict"])
@pytest.mark.parametrize(
    ("script", "content", "count"),
    [
        ("No need.", "No need.", 0),
        (f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>", "Let me see.", 1),
        (f"[TOOL_CALLS][{CALL}, {CALL}]", None, 2),
    ],
)
def test_auto_lets_the_model_answer_or_call(server, tools, script, content, count):
    assert answer(server, script, tools=tools) == (
        content,
        [("weather", OSLO)] * count,
        "tool_calls" if count else "stop",
    )


def test_only_a_strict_tool_s_arguments_are_enforced_under_auto(server):
    wrong = CALL.replace("Oslo", "Rome")
    assert answer(server, wrong)[1] == [("weather", '{"city": "Rome"}')]
    jsonschema.validate(json.loads(answer(server, wrong, tools=[STRICT])[1][0][1]), PARAMETERS)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_can_be_turned_off(server, choice):
    assert len(answer(server, f"{CALL}\n{CALL}", tool_choice=choice, parallel_tool_calls=True)[1]) == 2
    assert len(answer(server, f"{CALL}\n{CALL}", tool_choice=choice)[1]) == (2 if choice == "auto" else 1)
    assert answer(server, f"{CALL}\n{CALL}", tool_choice=choice, parallel_tool_calls=False) == (
        None,
        [("weather", OSLO)],
        "tool_calls",
    )


def test_a_call_drafted_while_thinking_is_neither_enforced_nor_returned(server):
    thought = f"<think>{CALL.replace('Oslo', 'Rome')}</think>"
    fields = {"tools": [STRICT], "parallel_tool_calls": False}
    assert answer(server, thought + CALL, **fields) == (thought, [("weather", OSLO)], "tool_calls")


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_made(server):
    assert answer(server, CALL, stop="Oslo")[2] == "stop"


def test_markers_in_a_message_are_tokenised_as_the_model_learned_them(server):
    tokens = server.ok("POST", "/tokenize", {"messages": HISTORY, "tools": [WEATHER]}).json["tokens"]
    assert server.frontend.tokenizer.encode("<tool_call>")[0] in tokens


def test_a_history_is_reshaped_for_a_template_that_takes_single_calls_with_short_ids(tiny_model):
    strict = (
        "{% for m in messages if m.tool_calls %}"
        "{{ raise_exception('no') if m.tool_calls | length > 1 or m.tool_calls[0].id | length != 9 }}{% endfor %}"
    )
    calls = [{"id": f"call_{n}", "function": {"name": "weather", "arguments": OSLO}} for n in range(2)]
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": str(n)} for n in range(2)]
    with in_process(tiny_model, chat_template=strict + NATIVE_TEMPLATE) as server:
        body = {"messages": [{"role": "assistant", "tool_calls": calls}, *results]}
        text = server.frontend.tokenizer.decode(server.ok("POST", "/tokenize", body).json["tokens"])
    assert text == "".join(f"assistant <tool_call>{CALL}</tool_call>tool {n}" for n in range(2))


def test_none_offers_no_tool_and_reads_no_call(server):
    assert answer(server, CALL, tool_choice="none") == (CALL, [], "stop")
    assert "weather" not in server.frontend.tokenizer.decode(server.runner.prompt)


def test_required_and_named_calls_are_valid_from_random_weights(server):
    seen = set()
    for seed in range(8):
        content, calls, reason = answer(server, None, tool_choice="required", seed=seed, temperature=5)
        assert (content, reason) == (None, "tool_calls")
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), PARAMETERS if name == "weather" else {"const": {}})
            seen.add(name)
        assert [name for name, _ in answer(server, None, tool_choice=CLOCK, seed=seed)[1]] == ["clock.now"]
    assert seen == {"weather", "clock.now"}


def test_a_response_format_binds_the_answer_and_still_allows_a_call(server):
    fields = {"guided_choice": ["dry", "wet"]}
    assert answer(server, CALL, **fields)[1] == [("weather", OSLO)]
    assert answer(server, "wet", **fields) == ("wet", [], "stop")
    assert answer(server, "windy", **fields)[0] == "wet"


@pytest.mark.parametrize(
    ("more", "extra"), [({}, False), ({"additionalProperties": True}, True), ({"required": ["x"]}, True)]
)
def test_a_forced_call_invents_no_argument_unless_the_schema_invites_one(server, more, extra):
    tool = {"function": {"name": "weather", "parameters": {"properties": PARAMETERS["properties"]} | more}}
    [(_, arguments)] = answer(server, CALL.replace('"Oslo"', '"Oslo", "x": 1'), tools=[tool], tool_choice=tool)[1]
    assert ("x" in json.loads(arguments)) == extra


def test_a_call_cut_short_says_length(server):
    assert answer(server, CALL, max_tokens=len(server.frontend.tokenizer.encode(CALL)) - 4)[2] == "length"


def prompt_of(server):
    tokens = server.ok("POST", "/tokenize", {"messages": HISTORY, "tools": [WEATHER]}).json["tokens"]
    return server.ok("POST", "/detokenize", {"tokens": tokens}).json["prompt"]


def test_a_template_that_knows_tools_is_given_them(tiny_model):
    with in_process(tiny_model, chat_template=NATIVE_TEMPLATE) as server:
        expected = f"TOOLS {json.dumps([WEATHER])}<s>user Rain?<s>assistant <tool_call>{CALL}</tool_call><s>tool sleet"
        assert prompt_of(server) == expected


def test_any_other_template_gets_tools_calls_and_results_as_text(tiny):
    prompt = prompt_of(tiny)
    assert json.dumps(WEATHER["function"]) in prompt
    assert f"Rain?</s><s>assistant\n<tool_call>\n{CALL}\n</tool_call></s><s>user\n<tool_response>\nsleet\n" in prompt
    assert "sleet\n</tool_response>\nNow answer" in prompt
