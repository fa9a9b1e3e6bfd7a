"""Each family's thoughts and calls, through a small template in its format."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json
import random
from functools import cache
from typing import NamedTuple

import jsonschema
import pytest

from tests.support.chats import (
    ARGUMENTS,
    PARAMETERS,
    RING,
    STRICT_RING,
    USER,
    BarredError,
    Chat,
    calling,
    check_round_trip,
)

JSON = "{{ c.function.arguments | tojson }}"
NAME = "{{ c.function.name }}"
OBJECT = "{{ c.function | tojson }}"
COMMA = "{{ '' if loop.last else ', ' }}"
THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
PAIRS = "{% for key, value in c.function.arguments.items() %}"
DEEPSEEK = [f"<｜tool▁{it}｜>" for it in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")]


class CallStyle(NamedTuple):
    call: str
    around: tuple[str, str] = "", ""
    thought: str = ""
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    calls: int = 2
    lists_tools: bool = True
    is_enforced_as_written: bool = True

    @property
    def template(self):
        before, after = self.around
        calls = "{% for c in m.tool_calls %}" + self.call + "{% endfor %}"
        return (
            "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}" * self.lists_tools
            + "{% for m in messages %}<s>{{ m.role }}:"
            + self.thought
            + "{{ m.content if m.content is string }}{% if m.tool_calls %}"
            + (before + calls + after)
            + "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
        )


STYLES = {
    "qwen": CallStyle(
        f"<tool_call>\n{OBJECT}\n</tool_call>", thought=THINK, added=("<think>", "</think>", "<tool_call>")
    ),
    "qwen xml": CallStyle(
        f"<tool_call>\n<function={NAME}>\n{PAIRS}<parameter={{{{ key }}}}>\n"
        "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        "{{ '' if loop.last else '\n' }}",
        thought=THINK,
        added=("<tool_call>", "</tool_call>"),
    ),
    "llama": CallStyle(
        f'{{"name": "{NAME}", "parameters": {JSON}}}', ("<|python_tag|>", ""), special=("<|python_tag|>",), calls=1
    ),
    "llama python": CallStyle(
        f"{NAME}({PAIRS}{{{{ key }}}}={{{{ value | tojson }}}}{COMMA}{{% endfor %}}){COMMA}", ("[", "]")
    ),
    "nemotron": CallStyle(OBJECT + COMMA, ("<TOOLCALL>[", "]</TOOLCALL>"), THINK),
    "mistral list": CallStyle(
        '{"arguments": ' + JSON + f', "name": "{NAME}", "id": "{{{{ c.id }}}}"}}{COMMA}',
        ("[TOOL_CALLS][", "]"),
        special=("[TOOL_CALLS]",),
    ),
    "mistral": CallStyle(
        f"[TOOL_CALLS]{NAME}[ARGS]{JSON}",
        thought="{% for p in m.content if p.type == 'thinking' %}[THINK]{{ p.thinking }}[/THINK]{% endfor %}",
        special=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    "mistral ids": CallStyle(
        f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{JSON}", special=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")
    ),
    "deepseek v3": CallStyle(
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n{{{{ '' + c.function.arguments }}}}\n```"
        "<｜tool▁call▁end｜>{{ '' if loop.last else '\n' }}",
        ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        added=tuple(DEEPSEEK),
        lists_tools=False,
    ),
    "deepseek v3.1": CallStyle(
        f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>",
        ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        THINK,
        special=tuple(DEEPSEEK),
        lists_tools=False,
    ),
    "gemma 4": CallStyle(
        f"<|tool_call>call:{NAME}{{{{ '{{' }}}}{PAIRS}{{{{ key }}}}:"
        """{{ '<|"|>' + value + '<|"|>' if value is string else value | tojson }}"""
        + COMMA
        + "{% endfor %}}<tool_call|>",
        thought="{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}",
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        is_enforced_as_written=False,
    ),
    "harmony": CallStyle(
        f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{JSON}<|call|>",
        thought="{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}",
        special=("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>"),
        calls=1,
    ),
}
THOUGHT = 'Maybe {"name": "ring", "arguments": {"bell": 7}} or [TOOL_CALL'


@pytest.fixture(scope="module")
def chats(tiny):
    return cache(lambda name: Chat(tiny.frontend, (it := STYLES[name]).template, it.special, it.added))


@pytest.mark.parametrize("name", STYLES)
def test_what_a_template_writes_is_read_back(chats, name):
    chat, style = chats(name), STYLES[name]
    thought, arguments = THOUGHT if style.thought else None, ARGUMENTS[: style.calls]
    text = chat.written(calling(arguments, reasoning_content=thought), ["</s>"], tools=[RING])
    expected = check_round_trip(chat, text, thought, arguments)
    assert chat.prompt(tools=[RING]).startswith("TOOLS") == style.lists_tools
    assert "Rings." in chat.prompt(tools=[RING])
    fields = {"separate_reasoning": True}
    assert chat.reply(text, tools=[RING], parallel_tool_calls=False, **fields)[2] == [("ring", ARGUMENTS[0])]
    if style.is_enforced_as_written:
        assert chat.reply(text, tools=[STRICT_RING], **fields) == expected


@pytest.mark.parametrize("name", STYLES)
def test_a_strict_tool_never_gets_arguments_that_break_its_schema(chats, name):
    chat = chats(name)
    try:
        calls = chat.reply(chat.written(calling([{"bell": 77}]), ["</s>"], tools=[RING]), tools=[STRICT_RING])[2]
    except BarredError:
        calls = []
    assert calls == []


@pytest.mark.parametrize("name", STYLES)
def test_a_forced_call_is_valid_whatever_the_model_samples(chats, name):
    properties = {key: PARAMETERS["properties"][key] for key in ("bell", "more")}
    properties |= {
        "side": {"enum": ["1", "left"]},
        "note": {"anyOf": [{"maxLength": 2, "type": "string"}, {"type": "null"}]},
    }
    schema = {"type": "object", "properties": properties, "required": ["bell", "note"]}
    tools, chat = [{"function": {"name": "ring", "parameters": schema}}], chats(name)
    for seed in range(4):
        fields = {"tool_choice": "required", "separate_reasoning": True, "thinking_token_budget": 5}
        _, content, [(called, arguments)] = chat.reply("", rng=random.Random(seed), tools=tools, **fields)
        assert (content, called, chat.finish_reason) == (None, "ring", "tool_calls")
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        ('<TOOLCALL>[{"name": "ring", "arguments": {"bell": 2}}]</TOOLCALL>', None, [{"bell": 2}]),
        ('Now.[TOOL_CALLS]ring[ARGS]{"bell": 2}', "Now.", [{"bell": 2}]),
        ('<|tool_call|>[{"id": "1", "arguments": {"bell": 2}, "name": "ring"}]', None, [{"bell": 2}]),
        ('{"name": "ring", "type": "function", "arguments": {"bell": 2}}', None, [{"bell": 2}]),
        (r'<tool_call>{"name": "ring", "arguments": "{\"bell\": 2}"}</tool_call>', None, [{"bell": 2}]),
        ('<tool_call>\n{"name": "ring"}\n</tool_call>', None, [{}]),
        ('<function=ring>{"bell": 2}</function>', None, [{"bell": 2}]),
        ("<tool_call>\n<function=ring>\n</function>\n</tool_call>", None, [{}]),
        (
            "<function=ring><parameter=more>True</parameter><parameter=x>a</parameter></function>",
            None,
            [{"more": True, "x": "a"}],
        ),
        ("[ring(tune='a]', more=(None, -1)), ring()]", None, [{"tune": "a]", "more": [None, -1]}, {}]),
        (' to=functions.ring<|channel|>commentary json<|message|>{"bell": 2}', None, [{"bell": 2}]),
        *(
            (text, text, [])
            for text in (
                '{"name": "ring"}',
                '{"arguments": {"bell": 2}, "name": "other"}',
                '{"parameters": {"bell": 2}, "name": "ring", "weight": 1}',
                '{"arguments": {"bell": NaN}, "name": "ring"}',
                r'{"arguments": {"tune": "\ud800"}, "name": "ring"}',
                '{"arguments": {"bell": 2',
                "[ring(2)]",
                "[ring(bell=open('x'))]",
                "[ring(bell=2), other()]",
                "I could write [ring(bell=2)].",
                "<function=ring>\n<b>no</parameter></function>",
            )
        ),
    ],
)
def test_other_spellings_are_calls_and_lookalikes_stay_text(chats, text, content, arguments):
    assert chats("nemotron").reply(text, tools=[RING]) == (None, content, [("ring", it) for it in arguments])


def test_a_marker_that_opens_no_call_is_skipped_like_any_special_token(chats):
    text = "[TOOL_CALLS]other[ARGS]{}"
    assert chats("mistral").reply(text, tools=[RING])[1] == "other{}"
    assert chats("mistral").reply(text, tools=[RING], skip_special_tokens=False)[1] == text


def test_a_marker_that_ends_the_reply_is_never_shown(chats):
    end = chats("harmony").tokenizer.special_id("<|end|>")
    assert chats("harmony").reply("Yes.<|end|>", stop_token_ids=[end], skip_special_tokens=False)[1] == "Yes."


def test_harmony_s_channels_never_reach_the_content(chats):
    chat, turn = chats("harmony"), "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>Hm.{turn}"
    assert chat.reply(f"{thought}<|channel|>final<|message|>Yes.") == ("Hm.", "Yes.", [])
    call = "<|channel|>analysis to=functions.ring<|message|>{}"
    text = f"<|channel|>commentary<|message|>Wait.{turn}{thought}{call}"
    assert chat.reply(text, tools=[RING]) == ("Hm.", "Wait.", [("ring", {})])
    assert chat.reply(f"{thought}<|channel|>final<|message|>no", guided_choice=["no", "yes"]) == ("Hm.", "no", [])
    assert chat.reply(f"{thought}<|channel|>final<|message|>No.", tools=[STRICT_RING]) == ("Hm.", "No.", [])


def test_a_template_that_lists_tools_but_writes_no_calls_gets_them_as_a_json_list(tiny):
    template = (
        "{{ tools | tojson }} Begin with <|tool_call|>.{% for m in messages %}|{{ m.role }} {{ m.content }}{% endfor %}"
    )
    result = {"role": "tool", "content": "Dong"}
    assert Chat(tiny.frontend, template).prompt(USER, calling([{}]), result, tools=[RING]) == (
        json.dumps([RING])
        + ' Begin with <|tool_call|>.|user Ring.|assistant [{"name": "ring", "arguments": {}}]|tool Dong'
    )


def test_allowed_tools_are_the_only_ones_called_though_all_are_shown(chats):
    chat, clock = chats("qwen"), {"function": {"name": "clock"}}
    call = '{"name": "clock", "arguments": {}}'

    def fields(mode):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "ring"}}]}
        return {"tools": [RING, clock], "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    assert "clock" in chat.prompt(**fields("auto"))
    assert chat.reply(call, **fields("auto")) == (None, call, [])
    assert chat.reply('{"name": "ring", "arguments": {"bell": 1}}', **fields("required"))[2] == [("ring", {"bell": 1})]
    with pytest.raises(BarredError):
        chat.reply(call, **fields("required"))
