"""A request's demands on the form of its output, as a Lark grammar."""

import json
from typing import NamedTuple

from llguidance import LLMatcher

from nemo_inference.errors import InvalidRequestError
from nemo_inference.server.openai.schemas import GenerationBody, JsonSchema, ResponseFormat

MAX_GRAMMAR_CHARACTERS = 1 << 20
WHITESPACE = r"[\x20\x0A\x0D\x09]"
MOST_WHITESPACE = 20  # in a row; without a bound, a model can write blanks until its tokens run out


class Constraint(NamedTuple):
    field: str
    start: str  # what the whole output must match
    rules: str = ""

    def lark(self) -> str:
        lark = f"start: {self.start}\n{self.rules}"
        if len(lark) > MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequestError(
                self.field, f"it takes {len(lark)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}"
            )
        return lark


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_value(field: str, schema: JsonSchema) -> str:
    """Our options replace any of the caller's, which could ask to skip the keywords that cannot be enforced."""
    if _has_huge_constant(schema):
        raise InvalidRequestError(field, "a const or enum with an integer above 2^53 cannot be enforced exactly")
    options = {"whitespace_pattern": f"{WHITESPACE}{{1,{MOST_WHITESPACE}}}"}
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def _has_huge_constant(value: object, constant: bool = False) -> bool:
    if isinstance(value, dict):
        return any(_has_huge_constant(part, constant or key in ("const", "enum")) for key, part in value.items())
    if isinstance(value, list):
        return any(_has_huge_constant(part, constant) for part in value)
    return constant and isinstance(value, int) and abs(value) > 2**53


def output_constraint(body: GenerationBody) -> Constraint | None:
    structured = body.structured_outputs
    schemas: dict[str, JsonSchema | None] = {
        "response_format": _format_schema(body.response_format),
        "structured_outputs.json": structured.json_schema,
        "structured_outputs.json_object": {"type": "object"} if structured.json_object else None,
        "guided_json": body.guided_json,
    }
    patterns = {"structured_outputs.regex": structured.regex, "guided_regex": body.guided_regex}
    choices = {"structured_outputs.choice": structured.choice, "guided_choice": body.guided_choice}
    asked = [
        *(Constraint(field, json_value(field, schema)) for field, schema in schemas.items() if schema is not None),
        *(Constraint(field, _regex(pattern)) for field, pattern in patterns.items() if pattern is not None),
        *(Constraint(field, "CHOICE", _choice_rule(texts)) for field, texts in choices.items() if texts),
    ]
    if len(asked) > 1:
        raise InvalidRequestError(asked[1].field, f"it cannot be used together with {asked[0].field}")
    return asked[0] if asked else None


def _format_schema(format: ResponseFormat | None) -> JsonSchema | None:
    if format is None:
        return None
    if (format.type == "json_schema") != (format.json_schema is not None):
        raise InvalidRequestError("response_format.json_schema", "it goes with the type json_schema, and with no other")
    if format.json_schema:
        return format.json_schema.json_schema
    return {"type": "object"} if format.type == "json_object" else None


def _regex(pattern: str) -> str:
    """llguidance knows how to quote one for its own syntax."""
    [grammar] = json.loads(LLMatcher.grammar_from_regex(pattern or "()"))["grammars"]
    return str(grammar["lark_grammar"]).removeprefix("start: ")


def _choice_rule(texts: list[str]) -> str:
    """One terminal, which costs the same for any number of choices."""
    return "CHOICE: " + " | ".join(map(literal, texts))
