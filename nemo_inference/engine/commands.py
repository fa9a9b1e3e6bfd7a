"""Takes a command through its phases on every replica."""

import threading
from concurrent.futures import Future
from typing import Any

from nemo_inference.command import Command, CommandPhase, ModelState, RankAnswer
from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.router import Order
from nemo_inference.errors import CommandError, InvalidRequestError


class Commander:
    """Runs one command at a time, in its caller's thread."""

    def __init__(self, buffer: BatchBuffer, replicas: int) -> None:
        self.history: list[Command] = []  # what a fresh replica must run to be like the others
        self._buffer, self._replicas = buffer, replicas
        self.lock = threading.RLock()

    def run(self, command: Command) -> list[Any]:
        """Each rank's result. An `InvalidRequestError` means that a rank refused, and that nothing has changed.
        A `CommandError` means that some ranks may have applied it."""
        with self.lock:
            if error := _first_error(self._everywhere(CommandPhase.CHECK, command)):
                self._everywhere(CommandPhase.DISCARD, command)
                raise InvalidRequestError(None, error)
            state = self._buffer.model_state
            try:
                if command.drains:
                    self._pause()
                before, state = state, command.after_failure(state)
                answers = self._everywhere(CommandPhase.APPLY, command)
                if error := _first_error(answers):
                    raise CommandError("; ".join(filter(None, [error, state.refusal])))
                state, self.history = command.after(before), command.recorded(self.history)
            finally:
                self._resume(state)
            return [answer.value for answer in answers]

    def _pause(self) -> None:
        self._buffer.pause()

    def _resume(self, state: ModelState) -> None:
        self._buffer.resume(state)

    def _everywhere(self, phase: CommandPhase, command: Command) -> list[RankAnswer]:
        orders = [Order(phase, command, Future()) for _ in range(self._replicas)]
        self._buffer.post(orders)
        return [answer for order in orders for answer in order.answers.result()]


def _first_error(answers: list[RankAnswer]) -> str | None:
    """It names the rank, unless all have the same."""
    errors = [answer.error for answer in answers]
    if len(set(errors)) == 1:
        return errors[0]
    return next(f"rank {rank}: {error}" for rank, error in enumerate(errors) if error)
