"""Rewrites a JSON schema's keywords that llguidance lacks, such as pydantic and zod write, into ones that it has."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

from nemo_inference.errors import InvalidRequestError

MAX_OPTIONAL_PROPERTIES = 1024  # in a row; any of them may come next, and every query in a step waits for the mask
_MOST_VARIANT_PARTS = 64  # references and nested unions that are followed from one variant of a union
_MOST_TAGS = 8  # properties that are tried as a union's tag

JsonSchema = dict[str, Any]

_NAMED_SUBSCHEMAS = "properties", "patternProperties", "$defs", "definitions"
_SUBSCHEMAS = "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_UUID_FORMATS = {f"uuid{version}": _UUID % version for version in range(1, 9)}  # pydantic's
_PATTERN_PART = re.compile(r"\\[1-9]\d*|\\k<\w+>|\\.|\[(?:\\.|[^]\\])*+]?|\(\?<?[=!]|.", re.DOTALL)


def rewrite(field: str, root: JsonSchema, strict: bool) -> None:
    """Changes `root` in place. With `strict`, the new schema allows nothing that the old one did not."""
    for schema in list(_subschemas(root)):
        if schema == {"not": {}} and schema is not root:  # zod's `never`
            schema.clear()
            schema["allOf"] = [False]
        _require_tag(root, schema)
        _rewrite_property_names(root, schema, strict)
        if "pattern" not in schema and (pattern := _UUID_FORMATS.get(str(schema.get("format")))):
            schema.update(format="uuid", pattern=pattern)
        elif isinstance(schema.get("pattern"), str):
            schema["pattern"] = _pattern(schema["pattern"], strict)
        if (count := _most_optional_properties(schema)) > MAX_OPTIONAL_PROPERTIES:
            problem = f"an object has {count} optional properties in a row; the limit is {MAX_OPTIONAL_PROPERTIES}"
            raise InvalidRequestError(field, problem)


def _member(schema: JsonSchema, keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one. It is llguidance that reports a value of the wrong type."""
    return value if isinstance(value := schema.get(keyword), kind) else kind()


def _subschemas(schema: object) -> Iterator[JsonSchema]:
    if isinstance(schema, list):
        for part in schema:
            yield from _subschemas(part)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
                yield from _subschemas([*value.values()])
            elif keyword in _SUBSCHEMAS:
                yield from _subschemas(value)


def _resolved(root: JsonSchema, schema: object) -> JsonSchema:
    """Follows one reference to a definition. The other keywords beside a reference are left out."""
    if isinstance(schema, dict) and (found := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(schema.get("$ref")))):
        schema = _member(root, found[1], dict).get(found[2])
    return schema if isinstance(schema, dict) else {}


def _constants(schema: JsonSchema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(_member(schema, "enum", list))


def _require_tag(root: JsonSchema, schema: JsonSchema) -> None:
    """Once each variant of a discriminated union must have its tag, no value fits two, and `oneOf` is `anyOf`."""
    variants = [_objects(root, variant) for variant in _member(schema, "oneOf", list)]
    if not variants or not all(variants) or "anyOf" in schema:
        return

    def values(objects: list[JsonSchema], tag: str) -> set[Any]:
        each = [_constants(_resolved(root, _member(it, "properties", dict).get(tag))) for it in objects]
        are_tags = all(its and all(isinstance(value, str | int) for value in its) for its in each)
        return set().union(*each) if are_tags else set()

    named = [_member(schema, "discriminator", dict).get("propertyName")]
    names = named if isinstance(named[0], str) else islice(_member(variants[0][0], "properties", dict), _MOST_TAGS)
    for tag in names:
        tags = [values(objects, tag) for objects in variants]
        if all(tags) and sum(map(len, tags)) == len(set().union(*tags)):
            for it in (it for objects in variants for it in objects if tag not in _member(it, "required", list)):
                it["required"] = [*_member(it, "required", list), tag]
            schema["anyOf"] = schema.pop("oneOf")
            schema.pop("discriminator", None)  # llguidance takes no unknown keyword beside a recursive union
            return


def _objects(root: JsonSchema, variant: object) -> list[JsonSchema]:
    """The object schemas among which a variant chooses, or none if it allows anything else."""
    objects, waiting = [], [variant]
    for _ in range(_MOST_VARIANT_PARTS):
        schema = _resolved(root, waiting.pop())
        if schema.get("type") == "object":
            objects.append(schema)
        elif 0 < len(union := _member(schema, "oneOf", list) or _member(schema, "anyOf", list)) < _MOST_VARIANT_PARTS:
            waiting += union
        else:
            break
        if not waiting:
            return objects
    return []


def _rewrite_property_names(root: JsonSchema, schema: JsonSchema, strict: bool) -> None:
    """`propertyNames` stays if it asks for more than a list of names or one pattern can say."""
    if not isinstance(given := schema.get("propertyNames"), dict) or not (names := _resolved(root, given)):
        return
    enforced: set[str] = set()
    if constants := _constants(names):  # pydantic gives an IntEnum's as numbers
        _allow_only(root, schema, "properties", [*map(str, constants)])
        enforced = {"const", "enum"}
    elif found := _pattern_of_names(names, strict):
        _allow_only(root, schema, "patternProperties", [found[0]])
        enforced = found[1]
    if (names.keys() | given.keys() - {"$ref"}) <= enforced | _ANNOTATIONS:
        del schema["propertyNames"]


def _pattern_of_names(names: JsonSchema, strict: bool) -> tuple[str, set[str]] | None:
    """A pattern, and the keywords for which it stands."""
    if isinstance(names.get("pattern"), str):
        return _pattern(names["pattern"], strict), {"pattern"}
    if pattern := (_UUID_FORMATS | {"uuid": _UUID % "[1-8]"}).get(str(names.get("format"))):
        return pattern, {"format"}
    if lengths := names.keys() & {"minLength", "maxLength"}:
        return f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$", lengths
    return None


def _allow_only(root: JsonSchema, schema: JsonSchema, keyword: str, keys: list[str]) -> None:
    values = schema.get("additionalProperties")
    if schema.keys().isdisjoint(["properties", "patternProperties"]) and any(
        "$ref" in it for it in _subschemas(values)
    ):
        # llguidance cannot intersect a recursive schema. Copies of it would multiply with each level of nesting.
        definitions = root["$defs"] = _member(root, "$defs", dict)
        definitions[name := f"additionalProperties-{len(definitions)}"] = values
        schema.update({keyword: {key: {"$ref": f"#/$defs/{name}"} for key in keys}, "additionalProperties": False})
    else:
        only = {keyword: dict.fromkeys(keys, True), "additionalProperties": False}
        schema["allOf"] = [*_member(schema, "allOf", list), only]


def _pattern(pattern: str, strict: bool) -> str:
    """From JavaScript's syntax to Rust's. Without `strict`, what no finite automaton can check is left out."""
    plain = re.sub(r"\\.", "", pattern)
    nests_classes = plain.count("[") == plain.count("]")  # which only Rust's syntax can
    kept, skipped_depth = [], 0
    for part in _PATTERN_PART.findall(pattern):
        opens_look_around = len(part) > 1 and part[0] == "("
        if not strict and (skipped_depth or opens_look_around):
            skipped_depth += (part[0] == "(") - (part == ")")
        elif not strict and part in (r"\b", r"\B"):
            continue
        elif not strict and re.match(r"\\([1-9]|k<)", part):  # a back-reference
            kept.append("(?s:.*)")
        elif part == "[^]" and nests_classes:
            kept.append("(?s:.)")
        elif part[0] == "[" and not nests_classes:
            kept.append("[" + re.sub(r"(\\.)|\[", lambda found: found[1] or r"\[", part[1:]))
        else:
            kept.append(part)
    return pattern if skipped_depth else "".join(kept)


def _most_optional_properties(schema: JsonSchema) -> int:
    required = set(map(str, _member(schema, "required", list)))
    runs = groupby(_member(schema, "properties", dict), required.__contains__)
    return max((len([*run]) for is_required, run in runs if not is_required), default=0)
