"""The forms that an offline run's prompts take, and the form of their results. No torch."""

import re
from collections.abc import Mapping
from typing import Any

from nemo_inference.errors import InvalidRequestError
from nemo_inference.protocols.openai.batches import requests
from nemo_inference.protocols.openai.batches.requests import CHAT, COMPLETIONS, RESPONSES, JobRequest, Json
from nemo_inference.protocols.openai.schemas import ChatBody, CompletionBody, NemoChatBody, NemoCompletionBody
from nemo_inference.protocols.validation import from_parsed


def to_request(position: int, value: object, chat: bool) -> JobRequest:
    """With `chat`, a text is a user's message."""
    if isinstance(value, dict) and type(id := value.get("custom_id")) in (int, float):
        value = value | {"custom_id": str(id).removesuffix(".0") if id == id else None}  # pandas writes null as NaN
    if isinstance(value, dict) and "body" in value:
        return requests.from_batch_line(position, value)
    if isinstance(value, list) and all(isinstance(it, dict) and "role" in it for it in value):
        value = {"messages": value}
    elif isinstance(value, list) and not all(isinstance(it, int) for it in value):
        raise InvalidRequestError(None, "a list is one prompt, of token ids or messages; give each prompt by itself")
    elif isinstance(value, str | list):
        value = {"prompt": value}
    elif isinstance(value, dict) and "prompt_token_ids" in value:
        value = _as_prompt(value)
    if not isinstance(value, dict) or not value.keys() & {"prompt", "messages"}:
        raise InvalidRequestError(None, "it must be a string, a list, or an object with prompt, messages or body")
    body = dict(value)
    if not isinstance(custom_id := body.pop("custom_id", None), str | None):
        raise InvalidRequestError("custom_id", "Input should be a valid string")
    if chat and "messages" not in body:
        if not isinstance(text := body.pop("prompt"), str):
            raise InvalidRequestError("prompt", "for a chat it must be one text")
        body["messages"] = [{"role": "user", "content": text}]
    return JobRequest(position, custom_id, CHAT if "messages" in body else COMPLETIONS, body, is_plain=True)


def _as_prompt(fields: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's form of a tokenised prompt."""
    if other := fields.keys() & {"prompt", "messages"}:
        raise InvalidRequestError("prompt_token_ids", f"it cannot be used together with {min(other)}")
    if not isinstance(ids := fields["prompt_token_ids"], list) or not all(isinstance(it, int) for it in ids):
        raise InvalidRequestError("prompt_token_ids", "it must be one list of token ids")
    return {"prompt" if name == "prompt_token_ids" else name: it for name, it in fields.items()}


def with_defaults(request: JobRequest, fields: Mapping[str, Any]) -> JobRequest:
    own = {name: value for name, value in request.body.items() if value is not None}
    if request.url == RESPONSES:
        fields = {re.sub("^max_(completion_)?tokens$", "max_output_tokens", name): it for name, it in fields.items()}
    overruled = {"max_tokens", "max_completion_tokens"} if own.keys() & {"max_tokens", "max_completion_tokens"} else ()
    return request._replace(body={name: it for name, it in fields.items() if name not in overruled} | own)


def check_defaults(fields: Mapping[str, Any], chat: bool) -> None:
    """The fields must be valid for a completion or for a chat; with `chat`, for a chat."""
    for name in "prompt", "messages", "stream", "timeout":
        if fields.get(name):
            raise InvalidRequestError(name, "it cannot be set for every prompt")
    as_chat = {**fields, "messages": [{"role": "user", "content": ""}]}
    if chat:
        from_parsed(ChatBody, as_chat)
        return
    try:
        from_parsed(CompletionBody, {**fields, "prompt": ""})
    except InvalidRequestError as error:
        try:
            from_parsed(ChatBody, as_chat)
        except InvalidRequestError as other:
            raise (other if fields.keys() <= ChatBody.model_fields.keys() else error) from None


def check_fields(request: JobRequest) -> None:
    """Raises for what every model refuses. NeMo's models take the most."""
    if request.url != RESPONSES:
        from_parsed(NemoChatBody if request.url == CHAT else NemoCompletionBody, request.body)


def to_line(request: JobRequest, response: Json) -> Json:
    if not request.is_plain:
        return requests.batch_line(request, response)
    body, named = response["body"], {} if request.custom_id is None else {"custom_id": request.custom_id}
    choices = body.get("choices", [])
    text = (choices[0]["message"]["content"] if request.url == CHAT else choices[0]["text"]) if choices else None
    outcome = {"text": text, "choices": choices, "usage": body.get("usage"), "error": body.get("error")}
    first = body | (choices[0] if choices else {})
    ids = {name: first[name] for name in ("prompt_token_ids", "token_ids", "weight_version") if name in first}
    scores = {"prompt_logprobs": body["prompt_logprobs"]} if "prompt_logprobs" in body else {}  # of a chat
    return {"index": request.position, **named, **outcome, **ids, **scores}
