"""The front end's events as a response object, or as the Responses API's stream of typed events."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

import orjson

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.events import Event, FinishEvent, GenerationResult, TextEvent, Usage, finish_of
from nemo_inference.frontend.generation import Generation
from nemo_inference.protocols.blocks import BlockChange, BlockReader, OutputBlock, named_sse
from nemo_inference.protocols.openai.responses.schemas import ResponseBody
from nemo_inference.query import Finish

Json = dict[str, Any]
Keep = Callable[[str, bytes, dict[str, bytes]], None]
"""Stores a response, given its id, its JSON, and that of its output items by their ids."""

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_DELTA_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter:
    def __init__(self, body: ResponseBody, model: str, keep: Keep | None) -> None:
        self._keep, self._reader, self._numbers = keep, BlockReader(), count()
        self._stem = uuid.uuid4().hex  # of the response's id and its items' ids
        self._output: list[Json] = []  # the items that are done
        self._head = {
            "id": f"resp_{self._stem}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": keep is not None,
            **_echo(body),
        }

    def whole(self, result: GenerationResult) -> Json:
        [events] = result.choices
        self._events(events)
        return self._finished(events, result.usage)

    def stream(self, generation: Generation) -> Iterator[bytes]:
        """Nothing is sent before the first token, so that an error until then has its own status."""
        waiting = [{"type": kind, "response": self._response("in_progress")} for kind in ("created", "in_progress")]
        for _, events in generation.stream():
            waiting += self._events(events)
            if finish_of(events):
                response = self._finished(events, generation.usage(generation.call.cached_tokens))
                waiting.append({"type": response["status"], "response": response})
            yield self._sse(event | {"type": f"response.{event['type']}"} for event in waiting)
            waiting = []

    def failure(self, _: int, body: Json) -> bytes:
        """Ends a stream. Some clients read the error's fields at the event's top, and others within `error`."""
        error = body["error"]
        failed = self._response("failed") | {"error": {"code": "server_error", "message": error["message"]}}
        return self._sse([error | body | {"type": "error"}, {"type": "response.failed", "response": failed}])

    def _sse(self, events: Iterable[Json]) -> bytes:
        return b"".join([named_sse(event | {"sequence_number": next(self._numbers)}) for event in events])

    def _response(self, status: str) -> Json:
        return self._head | {
            "status": status,
            "output": [*self._output],
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "completed_at": int(time.time()) if status == "completed" else None,
            "usage": None,
        }

    def _finished(self, events: list[Event], usage: Usage) -> Json:
        """The response is stored before the caller sees its end, and so can be continued at once."""
        is_cut = (finish := finish_of(events)) and finish.reason is Finish.LENGTH
        response: Json = self._response("incomplete" if is_cut else "completed") | {"usage": _usage(usage)}
        if self._keep:
            self._keep(response["id"], orjson.dumps(response), {it["id"]: orjson.dumps(it) for it in self._output})
        return response

    def _events(self, events: list[Event]) -> list[Json]:
        """The stream's events, whose types still lack their prefix."""
        if not (finish := finish_of(events)):
            return [event for change in self._reader.add(events) for event in self._change(change, None)]
        changed = self._events(events[:-1])
        ending: list[Event] = [finish] if self._reader.blocks else [TextEvent(""), finish]  # clients expect an item
        return changed + [event for change in self._reader.add(ending) for event in self._change(change, finish)]

    def _change(self, change: BlockChange, finish: FinishEvent | None) -> Iterator[Json]:
        block, kind = change.block, _DELTA_EVENTS[change.block.kind]
        is_call, index = block.kind == "call", {"output_index": block.index}
        place: Json = index | {"item_id": self._id(block)} | ({} if is_call else {"content_index": 0})
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if change.step == "start":
            yield {"type": "output_item.added", **index, "item": self._item(block, "in_progress")}
            if not is_call:
                yield {"type": "content_part.added", **place, "part": _part(block)}
        elif change.step == "delta":
            yield {"type": f"{kind}.delta", **place, "delta": change.delta, **logprobs}
        else:
            is_cut = finish and (finish.reason is Finish.LENGTH or (is_call and not finish.called_tools))
            self._output.append(self._item(block, "incomplete" if is_cut else "completed"))
            if is_call:
                yield {"type": f"{kind}.done", **place, "name": block.name, "arguments": block.text}
            else:
                yield {"type": f"{kind}.done", **place, "text": block.text, **logprobs}
                yield {"type": "content_part.done", **place, "part": _part(block)}
            yield {"type": "output_item.done", **index, "item": self._output[-1]}

    def _id(self, block: OutputBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._stem}{block.index}"

    def _item(self, block: OutputBlock, status: str) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        item["content"] = [] if status == "in_progress" else [_part(block)]
        return item | (
            {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        )


def _part(block: OutputBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _echo(body: ResponseBody) -> Json:
    """The request's fields that a response repeats. A sampling parameter that was left to the server is null."""
    format, choice = body.text.format, body.tool_choice
    named = {"name": "response"} | format.model_dump(by_alias=True, exclude_none=True)
    echo = {
        **body.model_dump(include={"instructions", "previous_response_id", "max_output_tokens", "metadata", "user"}),
        **body.model_dump(include={"background", "truncation", "top_logprobs", "reasoning"}),
        **{name: getattr(body, name) if name in body.model_fields_set else None for name in ("temperature", "top_p")},
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
        "tools": [tool.model_dump() for tool in body.tools],
        "text": {"format": named if format.type == "json_schema" else {"type": format.type}},
    }
    for field in "tools", "text":
        try:
            orjson.dumps(echo[field])
        except TypeError:
            raise InvalidRequestError(field, "a schema has an integer of more than 64 bits") from None
    return echo


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }
