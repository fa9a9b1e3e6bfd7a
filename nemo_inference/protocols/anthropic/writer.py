"""The front end's events as a message or as the Messages API's stream, and errors in that API's form."""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson

from nemo_inference.frontend.events import Event, GenerationResult, Usage, finish_of
from nemo_inference.frontend.generation import Generation
from nemo_inference.protocols.blocks import BlockChange, BlockReader, OutputBlock, named_sse
from nemo_inference.query import Finish

Json = dict[str, Any]

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class AnthropicWriter:
    def __init__(self, model: str, max_tokens: int, shows_thought: bool) -> None:
        self._max_tokens, self._shows_thought, self._reader = max_tokens, shows_thought, BlockReader()
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}

    def whole(self, result: GenerationResult) -> Json:
        [events] = result.choices
        content = [self._block(it.block) for it in self._reader.add(events) if it.step == "stop"]
        return self._head | {"content": content, **self._ending(events), "usage": _usage(result.usage)}

    def stream(self, generation: Generation) -> Iterator[bytes]:
        """`message_start` waits for the first token, when the prefix cache's hits are known."""
        for count, (_, events) in enumerate(generation.stream()):
            sent = [event for change in self._reader.add(events) for event in self._change(change)]
            if not count:
                usage = generation.usage(generation.call.cached_tokens)._replace(output_tokens=0, reasoning_tokens=0)
                message: Json = self._head | {"content": [], **self._ending([]), "usage": _usage(usage)}
                sent.insert(0, {"type": "message_start", "message": message})
            if finish_of(events):
                usage = generation.usage(generation.call.cached_tokens)
                sent.append({"type": "message_delta", "delta": self._ending(events), "usage": _usage(usage)})
                sent.append({"type": "message_stop"})
            yield b"".join(map(named_sse, sent))

    def failure(self, status: int, body: Json) -> bytes:
        """Ends a stream."""
        return named_sse(anthropic_error(status, body))

    def _change(self, change: BlockChange) -> Iterator[Json]:
        block, place = change.block, {"index": change.block.index}
        if change.step == "start":
            yield {"type": "content_block_start", **place, "content_block": self._block(block)}
        elif change.step == "stop":
            if block.kind == "reasoning":
                delta = {"type": "signature_delta", "signature": _signature(block)}
                yield {"type": "content_block_delta", **place, "delta": delta}
            yield {"type": "content_block_stop", **place}
        elif block.kind != "reasoning" or self._shows_thought:
            kind, key = _DELTAS[block.kind]
            yield {"type": "content_block_delta", **place, "delta": {"type": kind, key: change.delta}}

    def _block(self, block: OutputBlock) -> Json:
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        return {
            "type": "thinking",
            "thinking": block.text if self._shows_thought else "",
            "signature": _signature(block),
        }

    def _ending(self, events: list[Event]) -> Json:
        reason, stop_string = None, None
        if finish := finish_of(events):
            if finish.reason is Finish.LENGTH:
                reason = "max_tokens" if len(finish.token_ids) >= self._max_tokens else "model_context_window_exceeded"
            elif finish.called_tools:
                reason = "tool_use"
            else:
                reason, stop_string = "stop_sequence" if finish.stop_string else "end_turn", finish.stop_string
        return {"stop_reason": reason, "stop_sequence": stop_string}


def _signature(block: OutputBlock) -> str:
    """Some clients send a thought back only if it has one. It is never checked."""
    return hashlib.sha256(block.text.encode()).hexdigest() if block.text else ""


def _input(arguments: str) -> object:
    """The API has no place for arguments that are cut short or are not JSON, so those are wrapped in an object."""
    with suppress(orjson.JSONDecodeError):
        if isinstance(orjson.loads(arguments), dict):
            return orjson.Fragment(arguments)  # as the model wrote it, so that no number is rounded
    return {"INVALID_JSON": arguments} if arguments else {}


def _usage(usage: Usage) -> Json:
    """In this API the three counts of input tokens add up to the prompt's length."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def anthropic_error(status: int, body: Json) -> Json:
    """From the body that the other routes give, whose `param` and `code` it keeps."""
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    error = body["error"] | {"type": kind}
    if error["param"] == "thread":  # on this code, the anthropic package's tool runner goes on without a thread
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}
