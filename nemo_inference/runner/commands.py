"""One rank's side of the commands."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson
import torch

from nemo_inference.cluster.links import Arrays
from nemo_inference.command import Command, CommandPhase, RankAnswer
from nemo_inference.errors import InvalidRequestError, StartupError
from nemo_inference.runner.ranks import Ranks

log = logging.getLogger(__name__)

COMMAND, _PHASE, _ANSWER = "command", "phase", "answer"

Handler = Callable[[Any], Callable[[], object]]
"""Checks a command and changes nothing. Returns the function that applies it, whose result is JSON.

It refuses with an `InvalidRequestError` or a `StartupError`. Steps may run between the check and the function.
"""


class RankCommands:
    def __init__(self, ranks: Ranks) -> None:
        self.handlers: dict[type[Command], Handler] = {}
        self._ranks = ranks
        self._checked: Callable[[], object] | None = None

    def lead(self, members: range, phase: CommandPhase, command: Command) -> list[RankAnswer]:
        """Rank 0's part: the answers of a replica's ranks, which have no step in flight."""
        ranks, others = self._ranks, [rank for rank in members if rank != self._ranks.rank]
        for rank in others:
            ranks.to_rank[rank].send({COMMAND: _array(command.encode()), _PHASE: _array(phase.encode())})
        own = [self._answer(phase, command)] if ranks.rank in members else []
        return own + [RankAnswer(*orjson.loads(ranks.from_rank[rank].receive()[_ANSWER].data)) for rank in others]

    def follow(self, message: Arrays) -> None:
        answer = self._answer(
            CommandPhase(message[_PHASE].tobytes().decode()), Command.decode(message[COMMAND].tobytes())
        )
        self._ranks.to_rank[0].send({_ANSWER: _array(orjson.dumps(tuple(answer)))})

    def _answer(self, phase: CommandPhase, command: Command) -> RankAnswer:
        self._ranks.bind_thread()
        checked, self._checked = self._checked, None
        try:
            with torch.inference_mode():
                if phase is CommandPhase.CHECK:
                    self._checked = self.handlers[type(command)](command)
                return RankAnswer(checked() if checked and phase is CommandPhase.APPLY else None)
        except (InvalidRequestError, StartupError) as error:
            return RankAnswer(error=str(error))
        except Exception as error:
            log.exception("%s failed", type(command).__name__)
            return RankAnswer(error=f"{type(error).__name__}: {error!s:.300}")


def _array(data: bytes) -> Any:
    return np.frombuffer(data, np.uint8)
