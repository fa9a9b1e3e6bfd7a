"""YAML and JSON files as plain data of bounded size. Only references and arithmetic in them are acted on."""

import json
import operator
import re
from collections.abc import Callable
from itertools import count
from typing import Any

import yaml

from nemo_inference.errors import StartupError
from nemo_inference.storage.files import Span, explained

MOST_DEPTH = 64
MOST_VALUES = 200_000
_YAML_MIB = 1
_REFERENCE = re.compile(r"\$\{(\.*)(\w+(?:\.\w+)*)\}")
_INNERMOST = re.compile(r"\$\{[^${}]*\}")
_CALL = re.compile(r"\$\{(\w+):([^,]+),([^,]+)\}")
_RESOLVERS: dict[str, Callable[[Any, Any], Any]] = {  # as NeMo and its launcher register them
    "multiply": operator.mul,
    "sum": operator.add,
    "divide_floor": operator.floordiv,
    "divide_ceil": lambda number, divisor: -(-number // divisor),
}
_MOST_HOPS = 8
_LONGEST_EXPRESSION = 256
# YAML 1.1 wants a dot and a signed exponent in a float. OmegaConf, which wrote these files, does not.
_EXPONENT = re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    """Reads floats as OmegaConf does, and an unknown tag as null."""


class _Dumper(yaml.SafeDumper):
    """Quotes a string that the loader would take for a float."""


for _side in _Loader, _Dumper:
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))
_Loader.add_multi_constructor("", lambda loader, tag, node: None)  # such as !!python/object
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"])
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.yaml_constructors["tag:yaml.org,2002:str"])


def read_yaml(span: Span) -> dict[str, Any]:
    data = span.read(_YAML_MIB)
    with explained(f"cannot read {span.name}"):
        try:
            _check_depth(data)
            return _mapping(plain(yaml.load(data, _Loader)))
        except yaml.MarkedYAMLError as error:
            line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
            raise ValueError(f"{line}{error.problem}") from error


def to_yaml(values: dict[str, Any]) -> bytes:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False).encode()


def read_json(span: Span, most_mib: int = 16) -> dict[str, Any]:
    data = span.read(most_mib)
    with explained(f"cannot read {span.name}"):
        return _mapping(json.loads(data))


def plain(root: object, unwrap: Callable[[Any], object] = lambda value: value) -> Any:
    """A copy made of dicts, lists and scalars. Aliases can make a small file endless, hence the limits."""
    visits = count(1)

    def copy(value: object, depth: int) -> object:
        if depth > MOST_DEPTH or next(visits) > MOST_VALUES:
            raise StartupError(f"a config may have {MOST_VALUES} values, nested {MOST_DEPTH} deep, and no more")
        value = unwrap(value)
        if isinstance(value, dict):
            return {key: copy(item, depth + 1) for key, item in value.items() if isinstance(key, str | int)}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        return value if isinstance(value, str | int | float) else None

    return copy(root, 0)


def resolve_references(root: dict[str, Any]) -> None:
    """Replace each value like `${.encoder_seq_length}` or `${multiply:4,${.hidden_size}}` by its scalar.

    Others stay as text.
    """
    lookups = count(1)

    def follow(value: Any, parents: list[Any], hops: int = _MOST_HOPS) -> Any:
        if not (hops and isinstance(value, str) and value.startswith("${") and next(lookups) <= MOST_VALUES):
            return value
        if not (match := _REFERENCE.fullmatch(value)):
            return _computed(value, lambda reference: follow(reference, parents, hops))
        trail = parents[: max(1, len(parents) + 1 - len(match[1]))] if match[1] else [root]
        for key in match[2].split("."):
            if not isinstance(trail[-1], dict) or key not in trail[-1]:
                return value
            trail.append(trail[-1][key])
        return value if isinstance(trail[-1], dict | list) else follow(trail[-1], trail[:-1], hops - 1)

    def visit(parents: list[dict[str, Any]]) -> None:
        for key, value in parents[-1].items():
            if isinstance(value, dict):
                visit([*parents, value])
            elif isinstance(value, list):
                value[:] = [follow(item, parents) for item in value]
            else:
                parents[-1][key] = follow(value, parents)

    visit([root])


def _computed(expression: str, follow: Callable[[str], Any]) -> Any:
    """The number that arithmetic gives, from the inside out, or else the text itself."""

    def evaluate(inner: re.Match[str]) -> str:
        if call := _CALL.fullmatch(inner[0]):
            return str(_RESOLVERS[call[1]](_number(call[2]), _number(call[3])))
        return str(_number(str(follow(inner[0]) if _REFERENCE.fullmatch(inner[0]) else "")))

    text, replaced = expression, int(len(expression) <= _LONGEST_EXPRESSION)
    try:
        while replaced:
            text, replaced = _INNERMOST.subn(evaluate, text)
        return _number(text)
    except (ValueError, KeyError, ArithmeticError):
        return expression


def _number(text: str) -> int | float:
    number = int(text) if text.strip().lstrip("+-").isdigit() else float(text)
    if not abs(number) < 1 << 63:
        raise ValueError("it is too large")
    return number


def _check_depth(data: bytes) -> None:
    depth = 0
    for event in yaml.parse(data, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MOST_DEPTH:
            raise ValueError(f"it is nested more than {MOST_DEPTH} deep")


def _mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("it holds no mapping of keys to values")
    return value
