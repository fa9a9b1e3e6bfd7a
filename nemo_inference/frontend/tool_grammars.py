"""The grammars that enforce a reply's tool calls."""

from collections.abc import Sequence
from contextlib import suppress

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.constraints import MOST_WHITESPACE, WHITESPACE, Constraint, JsonSchema, json_value, literal
from nemo_inference.frontend.request import FunctionSpec, ToolChoice
from nemo_inference.frontend.tool_calls import END_THINK, THINK, call_header
from nemo_inference.tokenization.tokenizer import Tokenizer

MAX_FORCED_CALLS = 16
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_SPECIAL_OPENERS = ("[TOOL_CALLS]", "<|python_tag|>", "<tool_call>")  # as special tokens, they leave no text


def with_tools(choice: ToolChoice, answer: Constraint | None, tokenizer: Tokenizer) -> Constraint | None:
    """The constraint on a reply that may call these functions. `answer` constrains one that calls none."""
    functions, auto, parallel = choice.functions, not choice.required, choice.parallel
    if not functions:
        return answer
    if auto and not answer:
        unbound = parallel is not False and not any(function.strict for function in functions)
        return None if unbound else _text_with_calls(functions, parallel is not False, tokenizer)
    openings = [literal(f'{{"name": "{function.name}", "arguments": ') for function in functions]
    rules = _call_rules(functions, openings, enforce_all=not auto)
    # A small model that may call again does so until its tokens run out, so several calls must be asked for.
    calls = 'call "}"' + (rf' ("\n" call "}}"){{0,{MAX_FORCED_CALLS - 1}}}' if parallel else "")
    if auto and answer:
        return Constraint(
            f"{answer.field} or tools", f"answer | {calls}", f"{rules}\nanswer: {answer.start}\n{answer.rules}"
        )
    return Constraint("tools", calls, rules)


def _text_with_calls(functions: Sequence[FunctionSpec], parallel: bool, tokenizer: Tokenizer) -> Constraint:
    """Any text, in which whatever opens like a call must go on as one. A lazy rule ends at its first match."""
    headers = [call_header(function.name.replace(".", r"\.")) for function in functions]
    rules = [
        _call_rules(functions, [f"header_{n} GAP?" for n in range(len(functions))], enforce_all=False),
        *(f"header_{n}[lazy]: TEXT /{header}/" for n, header in enumerate(headers)),
        f"think[lazy]: {literal(THINK)}",
        f"thought[lazy]: TEXT {literal(END_THINK)}",
        "TEXT: /(?s:.*)/",
        f"GAP: /{WHITESPACE}{{1,{MOST_WHITESPACE}}}/",
    ]
    openers = [f"<[{id}]>" for id in map(tokenizer.special_id, _SPECIAL_OPENERS) if id is not None]
    rest = "call* TEXT" if parallel else '(call GAP? "}" | TEXT)'
    return Constraint("tools", f"({' | '.join(['think thought', *openers])})? {rest}", "\n".join(rules))


def _call_rules(functions: Sequence[FunctionSpec], openings: list[str], enforce_all: bool) -> str:
    """`call` runs from one of the openings to the end of its arguments."""
    values = (
        json_value("tools", _parameters(it) if enforce_all or it.strict else {"type": "object"}, it.strict)
        for it in functions
    )
    rules = [f"arguments_{n}: {value}" for n, value in enumerate(values)]
    return "\n".join([*rules, "call: " + " | ".join(f"{opening} arguments_{n}" for n, opening in enumerate(openings))])


def _parameters(function: FunctionSpec) -> JsonSchema:
    """A function takes no argument that it does not list, unless its schema says more about that."""
    schema: JsonSchema = {"type": "object"} | (function.parameters or {"properties": {}})
    with suppress(KeyError, TypeError):  # llguidance will say what is wrong with such a schema
        if schema.keys() <= _PLAIN_KEYWORDS and set(schema.get("required", [])) <= set(schema["properties"]):
            schema["additionalProperties"] = False
    if schema["type"] != "object":
        raise InvalidRequestError("tools", f"the parameters of {function.name} must have the type object")
    return schema
