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
    adapters: Mapping[str, str | None] = {}  # by name: the id of one that was loaded, or None for one that was unloaded
    is_asleep: bool = False
    lacks_weights: bool = False

    @property
    def refusal(self) -> str | None:
        """Why no query can run."""
        if self.lacks_weights:
            return "the weights were released or only partly replaced, so nothing is served until a complete update"
        return "the model is asleep" if self.is_asleep else None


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


class TensorPart(NamedTuple):
    """What a rank holds of a tensor that `of` ranks split as Megatron does, or that they all hold whole."""

    shape: tuple[int, ...]
    number: int = 0
    of: int = 1


class Offer(NamedTuple):
    """The new tensors in one rank's memory, by Megatron's names."""

    rank: int
    parts: dict[str, TensorPart]
    address: tuple[str, int, str] | None  # the host, port and token with which other ranks read them


@dataclass(frozen=True)
class UpdateWeights(Command):
    """From the checkpoint at `path`, or else from the `offers`."""

    drains = clears_cache = True
    version: str
    path: str | None = None
    offers: tuple[Offer, ...] = ()
    is_complete: bool = True  # it must replace every weight

    def after(self, state: ModelState) -> ModelState:
        return state._replace(weight_version=self.version, lacks_weights=False)

    def after_failure(self, state: ModelState) -> ModelState:
        return state._replace(lacks_weights=True)

    def recorded(self, history: list[Command]) -> list[Command]:
        """Offers are gone by then, so a fresh replica refuses them, and cannot come back with older weights."""
        return [*(it for it in history if not isinstance(it, UpdateWeights)), self]


@dataclass(frozen=True)
class Sleep(Command):
    drains = clears_cache = True
    drops_weights: bool = False

    def after(self, state: ModelState) -> ModelState:
        return state._replace(is_asleep=True, lacks_weights=state.lacks_weights or self.drops_weights)

    after_failure = after

    def recorded(self, history: list[Command]) -> list[Command]:
        return [*(it for it in history if not isinstance(it, Sleep)), self]


@dataclass(frozen=True)
class Wake(Command):
    def after(self, state: ModelState) -> ModelState:
        return state._replace(is_asleep=False)

    def recorded(self, history: list[Command]) -> list[Command]:
        return [it for it in history if not isinstance(it, Sleep)]
