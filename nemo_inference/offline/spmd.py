"""Lets every rank of a trainer's program make the same calls on a `Generator`, and get the same results."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from pydantic_core import from_json, to_json

from nemo_inference.command import Command
from nemo_inference.frontend.model import LoadedModel

T = TypeVar("T")

_ERRORS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (ValueError, TypeError, RuntimeError)}


@dataclass(frozen=True)
class ShareOutcome(Command):
    result: str = "null"  # JSON
    error: tuple[str, str] | None = None  # its kind and its message

    def recorded(self, history: list[Command]) -> list[Command]:
        return history


class Spmd:
    """A rank other than 0 follows the engine in a thread, and its program waits during each call."""

    def __init__(self, model: LoadedModel) -> None:
        self._model, self._ranks = model, model.ranks
        self._outcomes: SimpleQueue[ShareOutcome] = SimpleQueue()
        self._thread = threading.Thread(target=self._follow, name="follower", daemon=True)
        model.runner.commands.handlers[ShareOutcome] = lambda outcome: partial(self._outcomes.put, outcome)
        if self._ranks.rank:
            self._thread.start()

    def gather(self, value: object) -> list[Any]:
        """Every rank's JSON value."""
        with self._ranks.waiting():
            return self._ranks.exchange(value)

    def call(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work once all ranks are here, so that its collectives never cross the trainer's."""
        self.gather(None)
        if self._ranks.rank:
            if (outcome := self._outcomes.get()).error:
                raise _ERRORS[outcome.error[0]](outcome.error[1])
            return cast(T, from_json(outcome.result))
        try:
            result = work()
        except Exception as error:
            kind = next((name for name, it in _ERRORS.items() if isinstance(error, it)), "RuntimeError")
            self._share(ShareOutcome(error=(kind, str(error))))
            raise
        self._share(ShareOutcome(to_json(result).decode()))
        return result

    def join(self) -> bool:
        """Wait for rank 0 to close, unless an error is ending this rank's program, for which rank 0 may be waiting."""
        self._thread.join(0 if sys.exception() or hasattr(sys, "last_value") else None)
        return not self._thread.is_alive()

    def _share(self, outcome: ShareOutcome) -> None:
        self._model.frontend.engine.commands.run(outcome)
        self._outcomes.get()  # rank 0's own copy

    def _follow(self) -> None:
        try:
            self._model.runner.follow()
        finally:
            self._outcomes.put(ShareOutcome(error=("RuntimeError", "rank 0 has closed its generator, or has ended")))
