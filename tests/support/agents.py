"""One conversation with a tool, in chat's form, against which the Responses and Messages APIs are compared."""

from typing import get_args

from tests.support.servers import strict_json

THINKING_TEMPLATE = (
    "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}{% for m in messages %}<s>{{ m.role }} {{ m.tool_call_id }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Forecast.", "parameters": PARAMETERS}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
OSLO, LIMA = '{"city": "Oslo"}', '{"city": "Lima"}'
CALLS = "".join(f'<tool_call>{{"name": "weather", "arguments": {it}}}</tool_call>' for it in (OSLO, LIMA))
SAMPLED = {"seed": 7, "temperature": 0.9, "top_k": 50, "ignore_eos": True}


def chat_history(first_id="a", second_id="b", **thought):
    ids = {first_id: OSLO, second_id: LIMA}
    calls = [{"id": id, "function": {"name": "weather", "arguments": arguments}} for id, arguments in ids.items()]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "Wait.", "tool_calls": calls, **thought},
        {"role": "tool", "tool_call_id": first_id, "content": "sleet"},
        {"role": "tool", "tool_call_id": second_id, "content": "sun"},
    ]


def assert_as_chat(server, text, messages, **fields):
    """The last request had the prompt that chat makes of these messages, and 12 tokens of the same text."""
    prompt = server.runner.prompt
    reply = server.chat(*messages, max_tokens=12, **SAMPLED | fields)
    decode = server.frontend.tokenizer.decode
    assert decode(prompt, special_tokens=True) == decode(server.runner.prompt, special_tokens=True)
    assert (prompt, text) == (server.runner.prompt, reply["choices"][0]["message"]["content"])


def typed_events(reply, union):
    """A stream's events, each checked against its class in a package's union."""
    assert (reply.status, reply.headers.get_content_type()) == (200, "text/event-stream"), reply.data
    classes = {get_args(it.model_fields["type"].annotation)[0]: it for it in get_args(get_args(union)[0])}
    *blocks, rest = reply.data.decode().split("\n\n")
    assert not rest
    events = []
    for name, data in (block.split("\n") for block in blocks):
        events.append(event := strict_json(data.removeprefix("data: ")))
        assert name == f"event: {event['type']}"
        if event["type"] != "error" or "error" in classes:
            classes[event["type"]].model_validate(event, strict=True)
    return events


def fail_after(count):
    """For the `server` fixture's `fault`."""
    return lambda step: RuntimeError("broken") if step[0].stop >= len(step[0].query.prompt) + count else None
