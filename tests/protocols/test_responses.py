import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel

from nemo_inference.errors import NotFoundError
from nemo_inference.protocols.openai.responses import translation
from nemo_inference.protocols.openai.responses.store import ResponseStore, StoredResponse
from tests.support import batches
from tests.support.agents import (
    CALLS,
    CHAT_TOOLS,
    LIMA,
    OSLO,
    SAMPLED,
    WEATHER,
    assert_as_chat,
    chat_history,
    fail_after,
    typed_events,
)

PATH = "/v1/responses"
TOOLS = [{"type": "function", **WEATHER}]
ASKED = {"instructions": "Be brief.", "tools": TOOLS}


def respond(server, input="Rain?", **fields):
    response = server.ok("POST", PATH, {"input": input, **fields}).json
    Response.model_validate(response, strict=True)
    return response


def stream(server, **fields):
    events = typed_events(
        server.request("POST", PATH, {"input": "Rain?", "stream": True, **fields}), ResponseStreamEvent
    )
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    return events


def text(item):
    return item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]


def output(server, **fields):
    """Each item's type, status and text, on which the stream's deltas and its last response must agree."""
    items, events = respond(server, seed=0, **fields)["output"], stream(server, seed=0, **fields)
    streamed = events[-1]["response"]["output"]
    assert [it["item"] for it in events if it["type"] == "response.output_item.done"] == streamed
    for index, item in enumerate(streamed):
        its = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in its} == {item["id"]}
        assert "".join(event.get("delta", "") for event in its) == text(item)
    summary, of_stream = ([(it["type"], it["status"], text(it)) for it in each] for each in (items, streamed))
    assert summary == of_stream
    return summary


def results(response):
    ids = [item["call_id"] for item in response["output"] if item["type"] == "function_call"]
    outputs = "sleet", [{"type": "input_text", "text": "sun"}]
    return ids, [
        {"type": "function_call_output", "call_id": id, "output": it} for id, it in zip(ids, outputs, strict=True)
    ]


def test_a_text_is_answered_as_chat_answers_it(server):
    response = respond(server, max_output_tokens=12, **SAMPLED)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (response["usage"]["input_tokens"], response["usage"]["output_tokens"]) == (len(server.runner.prompt), 12)
    assert_as_chat(server, text(response["output"][0]), ["Rain?"])


@pytest.mark.parametrize("history", ["items", "references", "previous_response_id"])
def test_a_conversation_with_calls_goes_on_as_chat_s_does(server, history):
    server.say("Wait." + CALLS)
    first = respond(server, **ASKED)
    ids, outputs = results(first)
    earlier = {
        "items": first["output"],
        "references": [{"type": "item_reference", "id": first["output"][0]["id"]}]
        + [{"id": item["id"]} for item in first["output"][1:]],
    }
    if history in earlier:
        fields = {"input": [{"role": "user", "content": "Rain?"}, *earlier[history], *outputs]}
    else:
        fields = {"input": outputs, "previous_response_id": first["id"]}
    server.say("fox")
    second = respond(server, max_output_tokens=12, **ASKED, **SAMPLED, **fields)
    assert_as_chat(server, text(second["output"][0]), chat_history(*ids), tools=CHAT_TOOLS)

    third = respond(server, "And?", previous_response_id=second["id"], max_output_tokens=12, **SAMPLED)
    answer = {"role": "assistant", "content": text(second["output"][0])}
    assert_as_chat(server, text(third["output"][0]), [*chat_history(*ids)[1:], answer, "And?"])  # no instructions


def test_instructions_and_a_developer_s_message_make_one_system_message(server):
    items = [{"role": "developer", "content": "b"}, {"role": "user", "content": "c"}]
    response = respond(server, items, instructions="a", max_output_tokens=12, **SAMPLED)
    assert_as_chat(server, text(response["output"][0]), [{"role": "system", "content": "a\nb"}, "c"])


@pytest.mark.parametrize(
    ("script", "fields", "items"),
    [
        ("", {}, [("message", "completed", "")]),
        ("a fox. The end", {"stop": "."}, [("message", "completed", "a fox")]),
        (CALLS, {"tool_choice": "none"}, [("message", "completed", CALLS)]),
        (CALLS, {"parallel_tool_calls": False}, [("function_call", "completed", OSLO)]),
        (CALLS, {"stop": "Os"}, [("function_call", "incomplete", '{"city": "')]),
        (
            f"Wait.{CALLS}Done.",
            {},
            [
                ("message", "completed", "Wait."),
                ("function_call", "completed", OSLO),
                ("function_call", "completed", LIMA),
                ("message", "completed", "Done."),
            ],
        ),
    ],
)
def test_a_reply_is_the_same_items_streamed_or_not(server, script, fields, items):
    server.say(script)
    assert output(server, tools=TOOLS, **fields) == items


def test_a_thought_is_an_item_of_its_own_and_goes_back_to_the_template(server):
    server.say(f"<think>Maybe {CALLS}?</think>Wait.{CALLS}")
    items = output(server, **ASKED)
    assert items[:2] == [("reasoning", "completed", f"Maybe {CALLS}?"), ("message", "completed", "Wait.")]
    assert len(items) == 4
    first = respond(server, **ASKED)
    assert 0 < first["usage"]["output_tokens_details"]["reasoning_tokens"] < first["usage"]["output_tokens"]
    ids, outputs = results(first)
    server.say("fox")
    second = respond(server, outputs, previous_response_id=first["id"], max_output_tokens=12, **ASKED, **SAMPLED)
    history = chat_history(*ids, reasoning_content=f"Maybe {CALLS}?")
    assert_as_chat(server, text(second["output"][0]), history, tools=CHAT_TOOLS)


def test_an_effort_of_none_turns_thinking_off(server):
    response = respond(server, reasoning={"effort": "none", "summary": "auto"}, max_output_tokens=12, **SAMPLED)
    assert_as_chat(server, text(response["output"][0]), ["Rain?"], chat_template_kwargs={"enable_thinking": False})


def test_a_stream_has_the_events_in_order(server):
    server.say("Wait." + CALLS)
    call = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]
    assert [
        kind.removeprefix("response.") for kind, _ in groupby(it["type"] for it in stream(server, tools=TOOLS))
    ] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", *call, *call, "completed"),
    ]
    assert stream(server, max_output_tokens=1)[-1]["type"] == "response.incomplete"


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_a_call_can_be_forced(server, choice):
    tools = [{"type": "function", "name": "clock"}, *TOOLS]
    [call] = respond(server, tools=tools, tool_choice=choice, seed=0, reasoning={"effort": "none"})["output"]
    assert (call["name"], json.loads(call["arguments"]).keys()) == ("weather", {"city"})


def test_the_openai_package_streams_parses_retrieves_and_deletes(server):
    class Verdict(BaseModel):
        rains: bool

    api = server.openai()
    server.say('<think>Clouds.</think>{"rains": true}')
    with api.responses.stream(model=server.frontend.name, input="Rain?", text_format=Verdict) as events:
        response = events.get_final_response()
    assert isinstance(response.output_parsed, Verdict)
    assert api.responses.retrieve(response.id).output_text == response.output_text
    again = [{"role": "user", "content": "Rain?"}, *response.output, {"role": "user", "content": "Sure?"}]
    unstored = api.responses.create(input=again, max_output_tokens=1, store=False)
    api.responses.delete(response.id)
    for id in response.id, unstored.id:
        with pytest.raises(openai.NotFoundError, match="nothing with this id is stored"):
            api.responses.retrieve(id)


def test_a_failure_ends_a_stream_with_its_own_events(server):
    server.fault = fail_after(3)
    *_, error, failed = stream(server, ignore_eos=True)
    assert (error["type"], error["code"], error["error"]["code"]) == ("error", "step_failed", "step_failed")
    assert (failed["type"], failed["response"]["error"]["message"]) == ("response.failed", error["message"])


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"input": []}, "input", "must hold a message"),
        ({"input": "x" * 1001}, "input", "1000 tokens"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "'function_call'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]", "'input_text'"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id", "required"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "nothing with this id"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "nothing with this id"),
        ({"tools": [{"type": "web_search", "filters": {}}]}, "tools[0]", "web_search is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search is not supported"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "f is not in tools"),
        ({"tools": TOOLS * 2}, "tools", "same name"),
        ({"tools": [{"name": "f", "parameters": {"maximum": 2**70}}]}, "tools", "64 bits"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "json_schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}, "strict": True}}}, "text.format", "not"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]", "not supported"),
        ({"background": True}, "background", "only False"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"model": "other"}, "model", "has only"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, field, cause):
    reply = server.request("POST", PATH, {"input": "a", "stream": True} | fields)
    assert reply.status == (404 if field == "model" or "nothing" in cause else 400)
    assert reply.json["error"]["param"] == field
    assert cause in reply.json["error"]["message"]


def test_references_cannot_multiply_a_stored_item_without_limit(server, monkeypatch):
    monkeypatch.setattr(translation, "MAX_RECALLED_BYTES", 1000)
    [item] = respond(server, max_output_tokens=1)["output"]
    reply = server.request("POST", PATH, {"input": [{"id": item["id"]}] * 20})
    assert (reply.status, "more than 1000 bytes" in reply.json["error"]["message"]) == (400, True)


def test_a_full_store_drops_the_least_recently_used_response_of_the_largest_tenant():
    def stored(id):
        return StoredResponse(b"{}", b"[]", {f"item {id}": b"{}"})

    store = ResponseStore(most_bytes=4 * stored("").size)
    for tenant, id in ("small", "a"), ("large", "b"), ("large", "c"), ("large", "d"):
        store.add(tenant, id, stored(id))
    store.item("large", "item b", "")
    store.add("large", "e", stored("e"))
    for tenant, id in ("small", "a"), ("large", "b"), ("large", "d"), ("large", "e"):
        assert store.get(tenant, id, "") == stored(id)
    for find, id in (store.get, "c"), (store.item, "item c"), (store.get, "a"), (store.item, "item a"):
        with pytest.raises(NotFoundError):
            find("large", id, "")


def test_a_batch_answers_each_line_as_the_route_does(server):
    server.say("<think>")
    api, bodies = server.openai(), [{"input": "Rain?", "max_output_tokens": 8, "ignore_eos": True}] * 2
    refused = {"input": "a", "previous_response_id": respond(server, max_output_tokens=1)["id"]}
    batch = batches.ended(api, batches.submit(api, batches.batch_file([*bodies, refused], PATH), PATH))
    answers = [line["response"]["body"] for line in batches.lines(api, batch.output_file_id)]
    live = [respond(server, **body) for body in batches.seeded(bodies, batch.seed)]
    assert [text(it["output"][0]) for it in answers] == [text(it["output"][0]) for it in live]
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (2 * len(server.runner.prompt), 16)
    assert [Response.model_validate(it).store for it in answers] == [False, False]
    assert (
        batch.usage.output_tokens_details.reasoning_tokens
        == 2 * live[0]["usage"]["output_tokens_details"]["reasoning_tokens"]
        > 0
    )
    [error] = batches.lines(api, batch.error_file_id)
    assert error["response"]["body"]["error"]["param"] == "previous_response_id"
