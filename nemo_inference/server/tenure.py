"""The time for which an engine has the ranks, and how it ends."""

import logging
import os
from contextlib import ExitStack
from typing import NoReturn

from nemo_inference.engine.loop import Engine
from nemo_inference.runner.ranks import Ranks

log = logging.getLogger(__name__)

LAST_STEP_SECONDS = 5


class Tenure:
    """While it lasts, a rank that is lost fails the engine."""

    def __init__(self, engine: Engine, ranks: Ranks) -> None:
        self._engine, self._ranks = engine, ranks
        self._watching = ExitStack()
        self._watching.enter_context(ranks.working(engine.fail))

    def end(self, patience: float = LAST_STEP_SECONDS) -> bool:
        """Returns whether the engine has left its last step. Unless it has failed, the other ranks then leave too."""
        self._engine.stop()
        if has_left := self._engine.join(patience):
            self._watching.close()
            if not self._engine.failed:
                self._ranks.send_stop()
        return has_left


def exit_in_a_step(code: int) -> NoReturn:
    """Python cannot shut down cleanly around a thread that is inside a kernel or a collective."""
    log.warning("leaving a step unfinished")
    os._exit(code)
