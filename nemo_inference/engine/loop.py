"""The engine's thread: drain the buffer, run a step, deliver its outputs."""

import logging
import threading
from contextlib import suppress

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.errors import EngineStoppedError, FatalError, StepError
from nemo_inference.step import Runner

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, buffer: BatchBuffer, scheduler: Scheduler, runner: Runner) -> None:
        self.buffer = buffer
        self.scheduler = scheduler
        self.failed = False
        self._runner = runner
        self._in_flight = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return not self.buffer.closed

    def stop(self) -> None:
        """End every query now. The thread leaves after the step that it is in."""
        self.buffer.close(EngineStoppedError("the server is shutting down"))
        self._stopped.set()

    def fail(self) -> None:
        self.failed = True
        self.buffer.close(EngineStoppedError("the engine has failed, and the server is shutting down"))
        self._stopped.set()

    def join(self, grace: float) -> bool:
        """Wait for `stop` or `fail`, and then this long for the thread. Returns whether it has left."""
        self._stopped.wait()
        self._thread.join(grace)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            while (drained := self.buffer.drain(wait=self.scheduler.idle and not self._in_flight)) is not None:
                for ticket in drained.retired:
                    self.scheduler.drop(ticket)
                for ticket, query in drained.arrived.items():
                    self.scheduler.add(ticket, query)
                self._step()
            self._abandon_steps()
        except BaseException:
            self.fail()
            log.exception("the engine cannot go on")

    def _step(self) -> None:
        """Start a step, and finish the oldest. Where two may be in flight, these are not the same."""
        step, outputs = self.scheduler.plan(), None
        try:
            if step:
                self._runner.submit(step)
                self._in_flight += 1
            if self._in_flight == self._runner.depth or (self._in_flight and not step):
                self._in_flight -= 1
                outputs = self._runner.collect()
        except FatalError:
            raise
        except Exception:
            self.buffer.end_all(StepError("a step of the model failed; the server's log has the cause"))
            log.exception("a step failed")
            self._abandon_steps()
        if outputs:
            self.buffer.deliver(self.scheduler.apply(outputs))

    def _abandon_steps(self) -> None:
        """Leave the runner with nothing in flight. Nobody waits for these outputs, or for their errors."""
        while self._in_flight:
            self._in_flight -= 1
            with suppress(Exception):
                self._runner.collect()
