"""YAML and JSON files as plain data of bounded size. No tag or resolver in them is acted on."""

import json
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
    """Replace each value like `${.encoder_seq_length}` by the scalar that it names. Others stay as text."""

    def follow(value: Any, parents: list[Any], hops: int = 8) -> Any:
        if not (hops and isinstance(value, str) and (match := _REFERENCE.fullmatch(value))):
            return value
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
            else:
                parents[-1][key] = follow(value, parents)

    visit([root])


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
