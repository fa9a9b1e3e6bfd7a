"""Structured output: a JSON schema, a regular expression, a list of choices or a grammar, as a Lark grammar."""

import json
import re
from typing import NamedTuple

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.json_schemas import JsonSchema, rewrite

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


def json_value(field: str, schema: JsonSchema, strict: bool = False) -> str:
    """A keyword that cannot be enforced is skipped, or with `strict` refused. Our options replace the caller's."""
    if _has_huge_constant(schema):
        raise InvalidRequestError(field, "a const or enum with an integer above 2^53 cannot be enforced exactly")
    if len(text := json.dumps(schema, ensure_ascii=False)) <= MAX_GRAMMAR_CHARACTERS:  # `lark` refuses a longer one
        rewrite(field, schema := json.loads(text), strict)
    options = {"whitespace_pattern": f"{WHITESPACE}{{1,{MOST_WHITESPACE}}}", "lenient": not strict}
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def _has_huge_constant(value: object, constant: bool = False) -> bool:
    if isinstance(value, dict):
        return any(_has_huge_constant(part, constant or key in ("const", "enum")) for key, part in value.items())
    if isinstance(value, list):
        return any(_has_huge_constant(part, constant) for part in value)
    return constant and isinstance(value, int) and abs(value) > 2**53


def regex_constraint(field: str, pattern: str) -> Constraint:
    """llguidance knows how to quote a pattern for its own syntax."""
    [grammar] = json.loads(LLMatcher.grammar_from_regex(pattern or "()"))["grammars"]
    return Constraint(field, str(grammar["lark_grammar"]).removeprefix("start: "))


def choice_constraint(field: str, texts: list[str]) -> Constraint:
    """One terminal, which costs the same for any number of choices."""
    return Constraint(field, "CHOICE", "CHOICE: " + " | ".join(map(literal, texts)))


def grammar_constraint(field: str, text: str) -> Constraint:
    """GBNF or Lark. It is nested, so that its rules' names are its own, and it sets none of llguidance's options."""
    try:
        lark = re.sub(r"\A\s*%llguidance\s*{\s*}", "", any_to_lark(text))
    except Exception as error:  # the converter raises plain exceptions
        raise InvalidRequestError(
            field, f"it is neither GBNF nor Lark with a rule named start: {error!s:.200}"
        ) from None
    if "%llguidance" in lark:
        raise InvalidRequestError(field, "%llguidance options are not supported")
    return Constraint(field, f"%lark {{\n{lark}\n}}")
