"""The engine's thread for each replica: drain the buffer, run a step, deliver its outputs."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.errors import EngineStoppedError, FatalError, StepError
from nemo_inference.step import Runner

log = logging.getLogger(__name__)

_FAILED_GRACE = 1  # seconds; a step that has lost a rank never ends


class Engine:
    def __init__(self, buffer: BatchBuffer, replicas: Sequence[tuple[Scheduler, Runner]]) -> None:
        self.buffer = buffer
        self.schedulers = [scheduler for scheduler, _ in replicas]
        self.failed = False
        self._stopped = threading.Event()
        loops = [_Loop(buffer, index, *replica) for index, replica in enumerate(replicas)]
        self._threads = [threading.Thread(target=self._run, args=[loop], name="engine", daemon=True) for loop in loops]
        for thread in self._threads:
            thread.start()

    @property
    def healthy(self) -> bool:
        return not self.buffer.closed

    def stop(self) -> None:
        """End every query now. Each thread leaves after the step that it is in."""
        self.buffer.close(EngineStoppedError("the server is shutting down"))
        self._stopped.set()

    def fail(self) -> None:
        self.failed = True
        self.buffer.close(EngineStoppedError("the engine has failed, and the server is shutting down"))
        self._stopped.set()

    def join(self, grace: float) -> bool:
        """Wait for `stop` or `fail`, and then this long for the threads. Returns whether they have left."""
        self._stopped.wait()
        deadline = time.monotonic() + (min(grace, _FAILED_GRACE) if self.failed else grace)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _run(self, loop: "_Loop") -> None:
        try:
            loop.run()
        except BaseException:
            self.fail()
            log.exception("the engine cannot go on")


class _Loop:
    def __init__(self, buffer: BatchBuffer, replica: int, scheduler: Scheduler, runner: Runner) -> None:
        self._buffer, self._replica, self._scheduler, self._runner = buffer, replica, scheduler, runner
        self._in_flight = 0

    def run(self) -> None:
        scheduler = self._scheduler
        while (drained := self._buffer.drain(scheduler.idle and not self._in_flight, self._replica)) is not None:
            for ticket in drained.retired:
                scheduler.drop(ticket)
            for ticket, query in drained.arrived.items():
                scheduler.add(ticket, query)
            self._step()
        self._abandon_steps()

    def _step(self) -> None:
        """Start a step, and finish the oldest. Where several may be in flight, these are not the same."""
        step, outputs = self._scheduler.plan(), None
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
            self._buffer.end_all(StepError("a step of the model failed; the server's log has the cause"), self._replica)
            log.exception("a step failed")
            self._abandon_steps()
        if outputs:
            self._buffer.deliver(self._scheduler.apply(outputs))

    def _abandon_steps(self) -> None:
        """Leave the runner with nothing in flight. Nobody waits for these outputs, or for their errors."""
        while self._in_flight:
            self._in_flight -= 1
            with suppress(Exception):
                self._runner.collect()
