"""A Messages request as the front end's request, and the count of its tokens."""

from collections.abc import Sequence

from nemo_inference.engine.call import Caller
from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.constraints import Constraint, json_value
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.request import (
    ChatPrompt,
    FunctionSpec,
    GenerationRequest,
    ImageInput,
    Reasoning,
    ToolChoice,
)
from nemo_inference.protocols.anthropic import schemas
from nemo_inference.protocols.anthropic.schemas import CountTokensBody, ImageBlock, MessagesBody, TextBlock
from nemo_inference.protocols.anthropic.writer import AnthropicWriter
from nemo_inference.protocols.turns import Part, Turns, choose_tools, listed_tool

_FORMAT = "output_config.format"
_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_ROLE_OF_BLOCK = {
    "tool_use": "assistant",
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_result": "user",
}


def translate(frontend: Frontend, body: MessagesBody) -> tuple[GenerationRequest, AnthropicWriter]:
    frontend.check_name(body.model)
    tool_choice, format = _tool_choice(body), body.output_config.format
    request = body.request("messages", body.max_tokens)(
        prompts=[_prompt(body, tool_choice)],
        stop=body.stop_sequences,
        constraint=Constraint(_FORMAT, json_value(_FORMAT, format.json_schema)) if format else None,
        tool_choice=tool_choice,
        reasoning=_reasoning(body),
    )
    shows_thought = not (body.thinking and body.thinking.display == "omitted")
    return request, AnthropicWriter(body.model or frontend.name, body.max_tokens, shows_thought)


def count_tokens(frontend: Frontend, body: CountTokensBody, caller: Caller) -> dict[str, int]:
    frontend.check_name(body.model)
    prompt = _prompt(body, _tool_choice(body))
    return {
        "input_tokens": len(frontend.prompts.tokenize("messages", prompt, caller, frontend.engine, _reasoning(body)))
    }


def _prompt(body: CountTokensBody, tool_choice: ToolChoice) -> ChatPrompt:
    """A last message that is the assistant's is continued."""
    turns = Turns()
    if body.system:
        turns.add_message("system", _parts("system", body.system))
    for m, message in enumerate(body.messages):
        if isinstance(message.content, list):
            for n, block in enumerate(message.content):
                _add(turns, f"messages[{m}].content[{n}]", message.role, block)
        elif message.content or message.role != "assistant":
            turns.add_message(message.role, [message.content], merge=True)
    tools = [listed_tool(it.name, it.description, it.input_schema) for it in body.tools if tool_choice.functions]
    return turns.prompt("messages", tools, body, continues=turns.ends_with_answer)


def _add(turns: Turns, field: str, role: str, block: schemas.ContentBlock) -> None:
    if (own := _ROLE_OF_BLOCK.get(block.type, role)) != role:
        raise InvalidRequestError(field, f"a {block.type} block belongs in a message of the {own}")
    if isinstance(block, TextBlock | ImageBlock):
        turns.add_message(role, [_part(field, block)], merge=True)
    elif isinstance(block, schemas.ThinkingBlock):
        turns.add_thought(block.thinking)
    elif isinstance(block, schemas.ToolUseBlock):
        turns.add_call(block.id, block.name, block.input)
    elif isinstance(block, schemas.ToolResultBlock):
        warning = ["Error:"] if block.is_error else []  # no chat template has a place for the flag
        turns.add_result(block.tool_use_id, [*warning, *_parts(f"{field}.content", block.content)])


def _parts(field: str, content: str | Sequence[TextBlock | ImageBlock]) -> list[Part]:
    return [content] if isinstance(content, str) else [_part(f"{field}[{n}]", it) for n, it in enumerate(content)]


def _part(field: str, block: TextBlock | ImageBlock) -> Part:
    if isinstance(block, TextBlock):
        return block.text
    if isinstance(block.source, schemas.UrlSource):
        return ImageInput(field, f"{field}.source.url", block.source.url, one_tile=False)
    return ImageInput(field, f"{field}.source.data", f"data:;base64,{block.source.data}", one_tile=False)


def _tool_choice(body: CountTokensBody) -> ToolChoice:
    functions, choice = [FunctionSpec(it.name, it.input_schema, it.strict) for it in body.tools], body.tool_choice
    if (choice.type == "tool") != (choice.name is not None):
        raise InvalidRequestError("tool_choice.name", "it goes with the type tool, and with no other")
    if choice.name:
        return choose_tools(functions, "required", [choice.name], parallel=False)
    parallel = None if choice.disable_parallel_tool_use is None else not choice.disable_parallel_tool_use
    return choose_tools(functions, _MODES[choice.type], None, parallel)


def _reasoning(body: CountTokensBody) -> Reasoning:
    reasoning = Reasoning(separate=True, effort=body.output_config.effort, effort_field="output_config.effort")
    if not (thinking := body.thinking):
        return reasoning
    if thinking.budget_tokens is not None and thinking.type != "enabled":
        raise InvalidRequestError("thinking.budget_tokens", "it goes with the type enabled, and with no other")
    return reasoning._replace(enabled=thinking.type != "disabled", budget=thinking.budget_tokens)
