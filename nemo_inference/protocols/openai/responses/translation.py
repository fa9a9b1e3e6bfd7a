"""A Responses request, with the stored items that it names, as the front end's request."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial

from pydantic import TypeAdapter

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.constraints import Constraint, json_value
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.request import FunctionSpec, GenerationRequest, ImageInput, Reasoning, ToolChoice
from nemo_inference.protocols.openai.responses import schemas
from nemo_inference.protocols.openai.responses.schemas import MAX_ITEMS, Item, ItemReference, MessageItem, ResponseBody
from nemo_inference.protocols.openai.responses.store import ResponseStore, StoredResponse
from nemo_inference.protocols.openai.responses.writer import ResponseWriter
from nemo_inference.protocols.turns import Part, Turns, choose_tools, listed_tool

MAX_RECALLED_BYTES = 64 << 20  # of stored items in one request
_PREVIOUS = "previous_response_id"


def translate(
    frontend: Frontend,
    body: ResponseBody,
    store: ResponseStore | None = None,
    tenant: str = "",
    id_seed: int | None = None,
) -> tuple[GenerationRequest, ResponseWriter]:
    """A line of a job has no `store`: its answer must be the same after a restart."""
    frontend.check_name(body.model)
    items, turns, tool_choice = _conversation(body, store, tenant), Turns(), _tool_choice(body)
    if body.instructions:
        turns.add_message("system", [body.instructions])
    for field, item in items:
        _add(turns, field, item)
    tools = [listed_tool(it.name, it.description, it.parameters) for it in body.tools if body.tool_choice != "none"]
    request = body.request("input", body.max_output_tokens)(
        prompts=[turns.prompt("input", tools, body)],
        stop=[body.stop] if isinstance(body.stop, str) else body.stop,
        constraint=_constraint(body.text.format),
        tool_choice=tool_choice,
        tool_call_seed=id_seed,
        reasoning=Reasoning(separate=True, effort=body.reasoning.effort, effort_field="reasoning.effort"),
    )
    keep = partial(_keep, store, tenant, [item for _, item in items]) if store and body.store else None
    return request, ResponseWriter(body, body.model or frontend.name, keep)


def _keep(
    store: ResponseStore, tenant: str, items: list[Item], id: str, response: bytes, output: dict[str, bytes]
) -> None:
    store.add(tenant, id, StoredResponse(response, _item_list().dump_json(items), output))


@cache
def _item_list() -> TypeAdapter[list[Item]]:
    return TypeAdapter(list[schemas.InputItem])  # type: ignore[arg-type]  # no reference is ever stored


def _conversation(body: ResponseBody, store: ResponseStore | None, tenant: str) -> list[tuple[str, Item]]:
    """All its items, each with the field that brought it."""
    items: list[tuple[str, Item]] = []
    recalled = 0
    for field, found in _sources(body, store, tenant):
        if isinstance(found, bytes):
            if (recalled := recalled + len(found)) > MAX_RECALLED_BYTES:
                raise InvalidRequestError(field, f"the stored items take more than {MAX_RECALLED_BYTES} bytes")
            items += ((field, item) for item in _item_list().validate_json(found))
        else:
            items.append((field, found))
        if len(items) > MAX_ITEMS:
            raise InvalidRequestError("input", f"the conversation has more than {MAX_ITEMS} items")
    return items


def _sources(body: ResponseBody, store: ResponseStore | None, tenant: str) -> Iterator[tuple[str, Item | bytes]]:
    """An item, or a stored JSON list of items."""

    def stored(field: str) -> ResponseStore:
        if store is None:
            raise InvalidRequestError(field, "a line of a job cannot refer to a stored response")
        return store

    if body.previous_response_id is not None:
        previous = stored(_PREVIOUS).get(tenant, body.previous_response_id, _PREVIOUS)
        yield _PREVIOUS, previous.input
        yield _PREVIOUS, b"[%s]" % b",".join(previous.output.values())
    for n, item in enumerate(
        [MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    ):
        field = f"input[{n}]"
        yield field, b"[%s]" % stored(field).item(tenant, item.id, field) if isinstance(item, ItemReference) else item


def _add(turns: Turns, field: str, item: Item) -> None:
    if isinstance(item, MessageItem):
        turns.add_message("system" if item.role == "developer" else item.role, _parts(f"{field}.content", item.content))
    elif isinstance(item, schemas.ReasoningItem):
        turns.add_thought("\n".join(part.text for part in item.content or item.summary))
    elif isinstance(item, schemas.CallItem):
        arguments = item.arguments or "{}"
        with suppress(ValueError, RecursionError):  # templates want an object; a call that was cut short stays text
            arguments = json.loads(arguments)
        turns.add_call(item.call_id, item.name, arguments)
    else:
        turns.add_result(item.call_id, _parts(f"{field}.output", item.output))


def _parts(field: str, content: str | list[schemas.ResponsePart]) -> Iterator[Part]:
    if isinstance(content, str):
        yield content
        return
    for n, part in enumerate(content):
        if isinstance(part, schemas.ResponseImage):
            yield ImageInput(f"{field}[{n}]", f"{field}[{n}].image_url", part.image_url, part.detail == "low")
        else:
            yield part.refusal if isinstance(part, schemas.ResponseRefusal) else part.text


def _tool_choice(body: ResponseBody) -> ToolChoice:
    functions, choice = [FunctionSpec(it.name, it.parameters, it.strict) for it in body.tools], body.tool_choice
    if isinstance(choice, str):
        return choose_tools(functions, choice, None, body.parallel_tool_calls)
    if isinstance(choice, schemas.AllowedFunctions):
        return choose_tools(functions, choice.mode, [it.name for it in choice.tools], body.parallel_tool_calls)
    return choose_tools(functions, "required", [choice.name], parallel=False)


def _constraint(format: schemas.TextFormat) -> Constraint | None:
    if (format.type == "json_schema") != ("json_schema" in format.model_fields_set):
        raise InvalidRequestError("text.format.schema", "it goes with the type json_schema, and with no other")
    if format.type == "text":
        return None
    schema = format.json_schema if format.type == "json_schema" else {"type": "object"}
    return Constraint("text.format", json_value("text.format", schema, format.strict))
