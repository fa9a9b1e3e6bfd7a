import json
from itertools import groupby

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel

from tests.support.agents import (
    CALLS,
    CHAT_TOOLS,
    LIMA,
    OSLO,
    PARAMETERS,
    SAMPLED,
    assert_as_chat,
    chat_history,
    fail_after,
    typed_events,
)

PATH = "/v1/messages"
TOOLS = [{"name": "weather", "description": "Forecast.", "input_schema": PARAMETERS}]
RAIN = {"role": "user", "content": "Rain?"}
BODY = {"messages": [RAIN], "max_tokens": 300}


@pytest.fixture(scope="module")
def client(_scripted_server):
    return anthropic.Anthropic(
        base_url=_scripted_server.url, api_key="unused", max_retries=0, _strict_response_validation=True
    )


def create(server, *messages, **fields):
    message = server.ok("POST", PATH, BODY | {"messages": messages or [RAIN]} | fields).json
    Message.model_validate(message, strict=True)
    return message


def stream(server, **fields):
    return typed_events(server.request("POST", PATH, BODY | {"stream": True} | fields), RawMessageStreamEvent)


def answer(server, client, **fields):
    """Each block's text or input, and how the message ended, on which the package's reading of a stream must agree."""

    def summary(message):
        blocks = [block.get("input") or block[block["type"]] for block in message["content"]]
        usage = message["usage"]
        counts = usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]
        return blocks, message["stop_reason"], message.get("stop_sequence"), counts

    whole = summary(create(server, seed=0, **fields))
    stream(server, seed=0, **fields)
    with client.messages.stream(model=server.frontend.name, extra_body={"seed": 0}, **BODY | fields) as events:
        assert summary(events.get_final_message().to_dict()) == whole
    return whole[:3]


def test_a_conversation_with_calls_goes_on_as_chat_s_does(server, client):
    server.say("Wait." + CALLS)
    asked = {"model": server.frontend.name, "system": [{"type": "text", "text": "Be brief."}], "tools": TOOLS}
    first = client.messages.create(**BODY, **asked)
    ids = [block.id for block in first.content[1:]]
    results = [
        {"type": "tool_result", "tool_use_id": ids[0], "content": "sleet", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_result", "tool_use_id": ids[1], "content": [{"type": "text", "text": "sun"}]},
        {"type": "text", "text": "And?"},
    ]
    messages = [RAIN, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    server.say("fox")
    second = client.messages.create(messages=messages, max_tokens=12, extra_body=SAMPLED, **asked)
    assert second.usage.cache_read_input_tokens > 0
    counted = client.messages.count_tokens(messages=messages, **asked).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens == len(server.runner.prompt)
    assert_as_chat(server, second.content[0].text, [*chat_history(*ids), "And?"], tools=CHAT_TOOLS)


def test_a_last_message_of_the_assistant_is_continued(server):
    start = {"role": "assistant", "content": "It"}
    message = create(server, RAIN, RAIN, start, max_tokens=12, **SAMPLED)
    assert_as_chat(server, message["content"][0]["text"], ["Rain?\nRain?", start], continue_final_message=True)


def test_the_model_is_told_that_a_result_is_an_error(server):
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no such city", "is_error": True}
    create(server, {"role": "user", "content": [result]}, max_tokens=1)
    assert "Error:\nno such city" in server.frontend.tokenizer.decode(server.runner.prompt)


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        ("", {}, ([], "end_turn", None)),
        ("a fox", {"max_tokens": 0}, ([], "max_tokens", None)),
        ("xyz", {"max_tokens": 2}, (["xy"], "max_tokens", None)),
        ("a fox. The end", {"stop_sequences": ["end", "."]}, (["a fox"], "stop_sequence", ".")),
        (f"Wait.{CALLS}", {}, (["Wait.", json.loads(OSLO), json.loads(LIMA)], "tool_use", None)),
        (CALLS, {"tool_choice": {"type": "none"}}, ([CALLS], "end_turn", None)),
        (
            CALLS,
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            ([json.loads(OSLO)], "tool_use", None),
        ),
    ],
)
def test_a_reply_is_the_same_blocks_streamed_or_not(server, client, script, fields, expected):
    server.say(script)
    assert answer(server, client, tools=TOOLS, **fields) == expected


def test_a_thought_is_a_block_of_its_own_and_goes_back_to_the_template(server, client):
    server.say("<think>Hmm.</think>No.")
    assert answer(server, client) == (["Hmm.", "No."], "end_turn", None)
    assert answer(server, client, thinking={"type": "adaptive", "display": "omitted"})[0] == ["", "No."]
    first = create(server)
    server.say("fox")
    second = create(server, RAIN, {"role": "assistant", "content": first["content"]}, RAIN, max_tokens=12, **SAMPLED)
    history = [RAIN, {"role": "assistant", "content": "No.", "reasoning_content": "Hmm."}, RAIN]
    assert_as_chat(server, second["content"][0]["text"], history)


def test_thinking_can_be_limited_or_turned_off(server, client):
    server.say("<think>xxxxxxxxxxxx</think>No.")
    message = create(server, thinking={"type": "enabled", "budget_tokens": 4}, max_tokens=12, **SAMPLED)
    assert [block["type"] for block in message["content"]] == ["thinking", "text"]
    assert 0 < len(message["content"][0]["thinking"]) <= 4
    server.say("fox")
    off = {"thinking": {"type": "disabled"}}
    message = create(server, max_tokens=12, **off, **SAMPLED)
    assert_as_chat(server, message["content"][0]["text"], [RAIN], chat_template_kwargs={"enable_thinking": False})
    counted = client.messages.count_tokens(model=server.frontend.name, messages=[RAIN], **off)
    assert counted.input_tokens == len(server.runner.prompt)


def test_the_anthropic_package_s_tool_runner_goes_on_without_a_thread(server, client):
    cities = []

    @anthropic.beta_tool
    def weather(city: str):
        cities.append(city)
        server.say("Sleet.")
        return "sleet"

    server.say(CALLS)
    last = client.beta.messages.tool_runner(model=server.frontend.name, tools=[weather], **BODY).until_done()
    assert (cities, last.content[0].text) == (["Oslo", "Lima"], "Sleet.")


def test_a_full_context_has_its_own_stop_reason(server):
    message = create(server, {"role": "user", "content": "x" * 970}, ignore_eos=True)
    assert message["stop_reason"] == "model_context_window_exceeded"


def test_arguments_that_are_not_json_are_not_passed_off_as_none(server):
    server.say('<tool_call>{"name": "weather", "arguments": {city: Oslo}}</tool_call>')
    assert create(server, tools=TOOLS)["content"][0]["input"] == {"INVALID_JSON": "{city: Oslo}"}


def test_a_stream_has_the_events_in_order(server):
    server.say("Wait." + CALLS)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    kinds = [kind for kind, _ in groupby(event["type"] for event in stream(server, tools=TOOLS))]
    assert kinds == ["message_start", *block * 3, "message_delta", "message_stop"]


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_call_can_be_forced(server, choice):
    [call] = create(server, tools=TOOLS, tool_choice=choice, seed=0, thinking={"type": "disabled"})["content"]
    assert (call["name"], call["input"].keys()) == ("weather", {"city"})


def test_the_anthropic_package_parses_structured_output(server, client):
    class Outlook(BaseModel):
        rains: bool

    server.say('{"rains": true}')
    message = client.messages.parse(model=server.frontend.name, output_format=Outlook, **BODY)
    assert message.parsed_output == Outlook(rains=True)


def test_a_failure_ends_a_stream_with_an_error_event(server):
    server.fault = fail_after(3)
    assert ErrorResponse.model_validate(stream(server, ignore_eos=True)[-1]).error.type == "api_error"


def test_the_anthropic_package_reads_an_error(client):
    with pytest.raises(anthropic.NotFoundError, match="this server has only") as caught:
        client.messages.create(model="other", **BODY)
    assert caught.value.request_id == caught.value.body["request_id"] is not None
    assert caught.value.body["error"]["type"] == "not_found_error"


def blocks(role, *content):
    return {"messages": [{"role": role, "content": content}]}


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"max_tokens": None}, "max_tokens", "required"),
        ({"messages": []}, "messages", "at least 1"),
        (blocks("user"), "messages", "must hold a message"),
        (blocks("user", {"type": "document"}), "messages[0].content[0]", "'tool_result'"),
        (blocks("user", {"type": "thinking", "thinking": ""}), "messages[0].content[0]", "of the assistant"),
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "tools[0]", "web_search_20250305 is not supported"),
        ({"tool_choice": {"type": "any"}}, "tool_choice", "needs tools"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name", "the type tool"),
        ({"thinking": {"type": "disabled", "budget_tokens": 5}}, "thinking.budget_tokens", "the type enabled"),
        ({"container": "a"}, "container", "not supported"),
    ],
)
def test_a_bad_request_names_its_field_in_anthropic_s_form(server, fields, field, cause):
    reply = server.request("POST", PATH, BODY | {"stream": True} | fields)
    error = ErrorResponse.model_validate(reply.json, strict=True).error
    assert (reply.status, error.type) == (400, "invalid_request_error")
    assert error.message.startswith(f"{field}: ")
    assert cause in error.message


def test_another_server_s_hints_are_accepted_here_and_in_responses(server):
    hints = {"priority": 1, "request_id": "a"}
    assert create(server, seed=0, **hints)["content"] == create(server, seed=0)["content"]
    assert server.request("POST", "/v1/responses", {"input": "Rain?", "max_output_tokens": 1} | hints).status == 200
