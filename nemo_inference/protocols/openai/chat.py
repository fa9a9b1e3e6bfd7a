"""`/v1/chat/completions`."""

from functools import partial

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.events import (
    Event,
    Token,
    ToolCallEvent,
    finish_of,
    new_ids_of,
    reasoning_of,
    text_of,
    tokens_of,
)
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.request import FunctionSpec, GenerationRequest, Reasoning, ToolChoice
from nemo_inference.protocols.openai.generation import Json, ReplyWriter, alternative_text, common_request
from nemo_inference.protocols.openai.message_schemas import AllowedToolsChoice, Tool
from nemo_inference.protocols.openai.messages import chat_prompt
from nemo_inference.protocols.openai.schemas import ChatBody
from nemo_inference.protocols.turns import choose_tools
from nemo_inference.query import Scoring
from nemo_inference.tokenization.tokenizer import Tokenizer


def translate(frontend: Frontend, body: ChatBody, id_seed: int | None = None) -> tuple[GenerationRequest, ReplyWriter]:
    frontend.check_name(body.model)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs", "it needs logprobs to be true")
    if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
        raise InvalidRequestError("max_tokens", "it differs from max_completion_tokens; give one of them")
    tool_choice = _tool_choice(body)
    request = common_request(body)(
        prompts=[chat_prompt(body, offer_tools=body.tool_choice != "none")],
        prompt_field=lambda _: "messages",
        count_field="n",
        max_tokens=body.max_completion_tokens or body.max_tokens,
        scoring=Scoring(top=body.top_logprobs) if body.logprobs else None,
        tool_choice=tool_choice,
        tool_call_seed=id_seed,
        reasoning=_reasoning(frontend, body),
    )
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    writer = partial(_MessageWriter, frontend.tokenizer, body, bool(tool_choice.functions))
    return request, ReplyWriter(frontend, body, "chatcmpl-", kind, writer)


def _reasoning(frontend: Frontend, body: ChatBody) -> Reasoning:
    if body.separate_reasoning is False and body.include_reasoning is False:
        raise InvalidRequestError("include_reasoning", "only a separate thought can be left out")
    by_default = frontend.separate_reasoning or body.include_reasoning is not None
    budget = None if body.thinking_token_budget == -1 else body.thinking_token_budget
    separate = by_default if body.separate_reasoning is None else body.separate_reasoning
    return Reasoning(separate, effort=body.reasoning_effort, budget=budget)


def _tool_choice(body: ChatBody) -> ToolChoice:
    listed, choice = (tool.function for tool in body.tools), body.tool_choice
    functions = [FunctionSpec(it.name, it.parameters, it.strict) for it in listed]
    if isinstance(choice, Tool):
        return choose_tools(functions, "required", [choice.function.name], parallel=False)
    if isinstance(choice, AllowedToolsChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return choose_tools(functions, choice.allowed_tools.mode, names, body.parallel_tool_calls)
    return choose_tools(functions, choice, None, body.parallel_tool_calls)


class _MessageWriter:
    def __init__(self, tokenizer: Tokenizer, body: ChatBody, may_call: bool) -> None:
        self._tokenizer, self._may_call, self._started = tokenizer, may_call, False
        self._with_logprobs, self._with_ids = body.logprobs, body.return_token_ids
        self._with_reasoning = body.include_reasoning is not False

    def whole(self, events: list[Event]) -> Json:
        content, calls = text_of(events), _calls(events)
        message: Json = {"role": "assistant", "content": (content or None) if calls else content, "refusal": None}
        message |= self._reasoning(events)
        if calls:
            message["tool_calls"] = list(calls.values())
        choice = {"message": message, "logprobs": self._logprobs(events), "finish_reason": _reason(events)}
        return choice | self._ids(events)

    def chunks(self, events: list[Event]) -> list[Json]:
        delta = self._reasoning(events) | ({"content": content} if (content := text_of(events)) else {})
        if self._may_call and (calls := _calls(events)):
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        chunks = [] if self._started else [_chunk({"role": "assistant", "content": None if self._may_call else ""})]
        self._started = True
        if delta or ((self._with_logprobs or self._with_ids) and tokens_of(events)):
            chunks.append(_chunk(delta, self._logprobs(events)) | self._ids(events))
        return [*chunks, _chunk({}, reason=reason)] if (reason := _reason(events)) else chunks

    def _ids(self, events: list[Event]) -> Json:
        return {"token_ids": new_ids_of(events)} if self._with_ids else {}

    def _reasoning(self, events: list[Event]) -> Json:
        """Clients know it by one name or the other."""
        text = reasoning_of(events) if self._with_reasoning else ""
        return {"reasoning_content": text, "reasoning": text} if text else {}

    def _logprobs(self, events: list[Event]) -> Json | None:
        if not self._with_logprobs:
            return None
        content = [
            self._entry(token, token.id, token.logprob)
            | {"top_logprobs": [self._entry(token, id, logprob) for id, logprob in token.top.items()]}
            for token in tokens_of(events)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: Token, id: int, logprob: float | None) -> Json:
        data = self._tokenizer.visible_bytes(id)
        text, data = (token.text, _contributed(token.text, data)) if id == token.id else (alternative_text(data), data)
        return {"token": text, "logprob": logprob, "bytes": list(data)}


def _contributed(text: str, own: bytes) -> bytes:
    """The bytes that a chosen token adds to the reply. Its `text` may stand for those of the tokens before it too."""
    if "\ufffd" in own.decode(errors="replace"):
        return own
    return text.lstrip("\ufffd").encode()


def _calls(events: list[Event]) -> dict[int, Json]:
    """What these events add to each call, by its index."""
    calls: dict[int, Json] = {}
    for event in events:
        if isinstance(event, ToolCallEvent):
            if event.name:
                function = {"name": event.name, "arguments": ""}
                calls[event.call] = {"id": event.id, "type": "function", "function": function}
            calls.setdefault(event.call, {"function": {"arguments": ""}})["function"]["arguments"] += event.arguments
    return calls


def _reason(events: list[Event]) -> str | None:
    if finish := finish_of(events):
        return "tool_calls" if finish.called_tools else finish.reason.value
    return None


def _chunk(delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": reason}
