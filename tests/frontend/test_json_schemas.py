import json
from enum import Enum, IntEnum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, StringConstraints, TypeAdapter

from nemo_inference.engine import grammar
from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.constraints import Constraint, choice_constraint, json_value
from tests.support.runners import allowed_ids

Colour, Level = Enum("Colour", {"RED": "red", "BLUE": "blue"}), IntEnum("Level", ["LOW", "HIGH"])
UUID = "123e4567-e89b-42d3-a456-426614174000"
KENNEL = {"kind": "kennel"}


class Cat(BaseModel):
    lives: int = 9
    kind: Literal["cat"] = "cat"


class Kennel(BaseModel):
    kind: Literal["kennel"] = "kennel"
    pets: "list[Annotated[Cat | Kennel, Field(discriminator='kind')]]" = []
    annexes: "dict[Colour, Kennel | None]" = {}


def of(kind):
    return TypeAdapter(kind).json_schema()


def record(**names):
    """As zod writes one."""
    return {"type": "object", "propertyNames": {"type": "string", **names}, "additionalProperties": {"type": "number"}}


def string(**keywords):
    return {"type": "string", **keywords}


def tagged(tag):
    return {"type": "object", "properties": {"k": string(const=tag, default=tag)}}


ENFORCED = [  # a schema, a value that it allows, and one that it does not
    (of(Kennel), KENNEL | {"pets": [{"lives": 1, "kind": "cat"}, KENNEL]}, KENNEL | {"pets": [{"lives": 1}]}),
    (of(Kennel), KENNEL | {"annexes": {"blue": KENNEL}}, KENNEL | {"annexes": {"green": None}}),
    (of(dict[Colour, int]), {"red": 1, "blue": 2}, {"green": 1}),
    (of(dict[Level, int]), {"2": 1}, {"2": "a"}),
    (of(dict[UUID4, int]), {UUID: 1}, {"a": 1}),
    (of(dict[Annotated[str, StringConstraints(max_length=2)], int]), {"ab": 1}, {"abc": 1}),
    (of(UUID4), UUID, UUID.replace("-42", "-12")),
    ({"oneOf": [tagged("a"), tagged("b")]}, {"k": "b"}, {}),
    (record(), {"a": 1.5}, {"a": "b"}),
    (record(enum=["a", "b"]) | {"required": ["a", "b"]}, {"a": 1, "b": 2}, {"a": 1}),
    (record(pattern=r"^k\d$"), {"k1": 1}, {"k": 1}),
    (string(pattern=r"^[\w-]+\/[^\s[]$"), "a-b/c", "a-b/["),
    ({"anyOf": [{"not": {}}, string()]}, "a", 1),
    ({"properties": {f"p{n}": string() for n in range(510)}}, {"p1": "a", "p509": "b"}, {"p509": 1}),
]
PARTLY_ENFORCED = [
    (of(set[str]), ["a", "b"], [1]),
    (of(Path), "/a", 1),
    (string(format="starts_with", pattern="^a-b.*"), "a-bc", "abc"),
    (string(pattern=r"^(?!\.)(?!.*(\.\.))[a-z.]+@[a-z]+\b$"), "a.b@c", "a.b"),
    (string(pattern=r"^(a|b)-\1$"), "a-a", "c-c"),
    (record(pattern="^k", maxLength=3), {"k": 1}, {"a": 1}),
    ({"oneOf": [tagged("a"), tagged("a") | {"required": ["b"]}]}, {"k": "a"}, {"k": "b"}),
]


def allowed(server, schema, strict, *values):
    compiled = server.frontend.grammars.compile("schema", Constraint("", json_value("schema", schema, strict)).lark())

    def allows(value):
        state, [end] = compiled.fork(), server.frontend.eos_ids
        for id in server.frontend.tokenizer.encode(json.dumps(value)):
            if not allowed_ids(state)[id]:
                return False
            state.is_complete([id])
        return bool(allowed_ids(state)[end])

    return list(map(allows, values))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED)
def test_what_pydantic_and_zod_write_is_enforced(tiny, schema, good, bad, strict):
    before = json.dumps(schema)
    assert allowed(tiny, schema, strict, good, bad) == [True, False]
    assert json.dumps(schema) == before  # the template still shows the caller's own schema


@pytest.mark.parametrize(("schema", "good", "bad"), PARTLY_ENFORCED)
def test_what_cannot_be_enforced_is_skipped_unless_the_schema_is_strict(tiny, schema, good, bad):
    assert allowed(tiny, schema, False, good, bad) == [True, False]
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        allowed(tiny, schema, True)


def test_a_response_format_and_a_forced_call_are_not_strict_by_default(tiny):
    schema = {"type": "object", "properties": {"a": of(set[bool]) | {"maxItems": 1}}, "required": ["a"]}
    schema["additionalProperties"] = False
    [choice] = tiny.chat("a", response_format={"type": "json_schema", "json_schema": {"schema": schema}})["choices"]
    assert json.loads(choice["message"]["content"]).keys() == {"a"}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    assert tiny.chat("a", tools=[tool], tool_choice="required", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_grammar_whose_compilation_timed_out_is_tried_again(tiny, monkeypatch):
    lark = choice_constraint("", [f"word {n}" for n in range(500)]).lark()
    with monkeypatch.context() as patch:
        patch.setattr(grammar, "COMPILE_SECONDS", 0.001)
        with pytest.raises(InvalidRequestError, match="seconds to compile"):
            tiny.frontend.grammars.compile("choice", lark)
    assert allowed_ids(tiny.frontend.grammars.compile("choice", lark)).any()
