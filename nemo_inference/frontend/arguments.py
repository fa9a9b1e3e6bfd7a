"""Parses tool calls whose arguments are not plain JSON. Each parser raises `ValueError` for a text that is no call."""

import ast
import json
from contextlib import suppress
from typing import Any

import regex

from nemo_inference.frontend.formats import GEMMA_QUOTE
from nemo_inference.frontend.json_schemas import JsonSchema

Arguments = dict[str, Any]

_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_PARAMETER = regex.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", regex.DOTALL)
_MOST_SUBSCHEMAS = 64  # that are looked at for one parameter's types


def from_json_object(text: str) -> tuple[str, Arguments]:
    """`arguments` or `parameters` is an object, a string that holds one, or missing."""
    call = json.loads(text)
    arguments = call.pop("arguments" if "arguments" in call else "parameters", {})
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if call.keys() - {"id", "type"} != {"name"} or not isinstance(arguments, dict):
        raise ValueError("not a call")
    return str(call["name"]), arguments


def from_python(text: str) -> list[tuple[str, Arguments]]:
    """[f(a=1), g()]. The values are literals, and nothing is run."""
    try:
        tree = ast.parse(text, mode="eval").body
        calls = [it for it in tree.elts if isinstance(it, ast.Call)] if isinstance(tree, ast.List) else []
        if not isinstance(tree, ast.List) or len(calls) < len(tree.elts):
            raise ValueError("not a list of calls")
        if any(call.args or any(keyword.arg is None for keyword in call.keywords) for call in calls):
            raise ValueError("an argument has no name")
        return [(ast.unparse(call.func), {str(it.arg): _literal(it.value) for it in call.keywords}) for call in calls]
    except (SyntaxError, TypeError, MemoryError) as error:  # the last is the parser's word for deep nesting
        raise ValueError(str(error)) from None


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonConstants().visit(node))


def from_gemma(text: str) -> Arguments:
    """{key:<|"|>text<|"|>,other:[1,true]}, or the JSON that a grammar forces."""
    with suppress(ValueError):
        return dict(json.loads(text))
    parts = text.split(GEMMA_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (
        regex.sub(r"(?<=[{,])\s*+([^{}\[\],:]++):", lambda key: json.dumps(key[1].strip()) + ":", part)
        for part in parts[::2]
    )
    parts[::2] = (regex.sub(r"(?<=[:\[,]\s*)None(?=\s*[,\]}])", "null", part) for part in parts[::2])
    return dict(json.loads("".join(parts)))


def from_xml(text: str, schema: JsonSchema) -> Arguments:
    """<parameter=key>value</parameter> for each. A string has no quotes, so only the schema tells 1 from "1"."""
    arguments, at, text = {}, 0, text.strip()
    properties = listed if isinstance(listed := schema.get("properties"), dict) else {}
    while at < len(text):
        if not (found := _PARAMETER.match(text, at)):
            raise ValueError("not a parameter")
        arguments[found[1]], at = _xml_value(found[2], properties.get(found[1]), schema), found.end()
    return arguments


def is_plain_string(schema: object) -> bool:
    """A grammar lets only such a parameter go without quotes."""
    if not isinstance(schema, dict) or schema.keys() - {"type", "enum", "title", "description", "default", "examples"}:
        return False
    choices = schema.get("enum", [""])
    is_listed = isinstance(choices, list) and bool(choices) and all(isinstance(it, str) for it in choices)
    return is_listed and schema.get("type", "string" if "enum" in schema else None) == "string"


def _xml_value(text: str, schema: object, root: JsonSchema) -> Any:
    if is_plain_string(schema):
        return text
    try:
        value = _CONSTANTS[word] if (word := text.strip()) in _CONSTANTS else json.loads(text)
    except ValueError:
        return text
    types = _types(schema, root)
    types |= {"integer", "number"} if types & {"integer", "number"} else set()
    return value if isinstance(value, str) or "string" not in types or _TYPES[type(value)] in types else text


def _types(schema: object, root: JsonSchema) -> set[str]:
    """The types that a schema names, through its unions and references."""
    types, schemas = set[str](), [schema]
    for index, it in enumerate(schemas):
        if not isinstance(it, dict) or index > _MOST_SUBSCHEMAS:
            continue
        types.update(map(str, kind if isinstance(kind := it.get("type", []), list) else [kind]))
        values = [*(it["enum"] if isinstance(it.get("enum"), list) else []), *([it["const"]] if "const" in it else [])]
        types.update(_TYPES.get(type(value), "string") for value in values)
        schemas += (part for key in ("anyOf", "oneOf", "allOf") if isinstance(it.get(key), list) for part in it[key])
        if (path := str(it.get("$ref")).split("/"))[1:2] and isinstance(definitions := root.get(path[1]), dict):
            schemas.append(definitions.get(path[-1]))
    return types
