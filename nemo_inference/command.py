"""Commands: changes to a loaded model, which every rank of every replica makes between two steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple

import orjson
from pydantic import TypeAdapter


class ModelState(NamedTuple):
    """What the commands so far mean for a new query."""

    weight_version: str | None = None  # None until the weights are replaced
    refusal: str | None = None  # why no query can run
    adapters: Mapping[str, str | None] = {}  # by name: the id of one that was loaded, or None for one that was unloaded


@dataclass(frozen=True)
class Command:
    """A subclass's fields are plain data, since it travels as JSON. `runner/commands.py` has its handler."""

    drains: ClassVar[bool] = False  # it waits for the accepted queries to end, and later ones wait for it
    clears_cache: ClassVar[bool] = False  # of prefixes; only with `drains`

    def after(self, state: ModelState) -> ModelState:
        return state

    def after_failure(self, state: ModelState) -> ModelState:
        """If it passed every check, and then failed on some rank."""
        return state

    def recorded(self, history: list["Command"]) -> list["Command"]:
        """The commands that bring a fresh replica up to date, given those that did so before this one."""
        return [*history, self]

    def encode(self) -> bytes:
        return orjson.dumps([type(self).__name__, TypeAdapter(type(self)).dump_python(self, mode="json")])

    @staticmethod
    def decode(data: bytes) -> "Command":
        """Its class must be a direct subclass, in a module that has been imported."""
        name, fields = orjson.loads(data)
        kind = {kind.__name__: kind for kind in Command.__subclasses__()}[name]
        return TypeAdapter(kind).validate_python(fields)


class CommandPhase(StrEnum):
    """Every rank checks a command. If none refuses, all apply it, and otherwise all discard it."""

    CHECK = "check"
    APPLY = "apply"
    DISCARD = "discard"


class RankAnswer(NamedTuple):
    """One rank's, to one phase."""

    value: Any = None  # JSON
    error: str | None = None
