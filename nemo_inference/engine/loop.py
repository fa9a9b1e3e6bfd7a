"""The engine: starts a thread for each replica's loop, and shuts them down."""

import logging
import threading
import time
from collections.abc import Sequence

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.commands import Commander
from nemo_inference.engine.counts import Counts
from nemo_inference.engine.replica_loop import ReplicaLoop
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.errors import EngineStoppedError, FatalError
from nemo_inference.step import Runner

log = logging.getLogger(__name__)

_FAILED_GRACE = 1  # seconds; a step that has lost a rank never ends


class Engine:
    def __init__(self, buffer: BatchBuffer, replicas: Sequence[tuple[Scheduler, Runner]]) -> None:
        self.buffer = buffer
        self.schedulers = [scheduler for scheduler, _ in replicas]
        self.commands = Commander(buffer, len(replicas))
        self.failed = False
        self._stopping = threading.Event()
        loops = [ReplicaLoop(buffer, index, *replica) for index, replica in enumerate(replicas)]
        self._threads = [threading.Thread(target=self._run, args=[loop], name="engine", daemon=True) for loop in loops]
        for thread in self._threads:
            thread.start()

    @property
    def healthy(self) -> bool:
        return self.buffer.admits

    def counts(self) -> Counts:
        return self.buffer.counts().with_schedulers(self.schedulers)

    def stop_admitting(self) -> None:
        self.buffer.refuse(EngineStoppedError("the server is shutting down"))
        self._stopping.set()

    def wait(self, timeout: float) -> bool:
        """Wait until the engine stops admitting queries. Returns False on a timeout."""
        return self._stopping.wait(timeout)

    def stop(self) -> None:
        """End every query now. Each thread leaves after the step that it is in."""
        self.buffer.close(EngineStoppedError("the server is shutting down"))
        self._stopping.set()

    def finish(self, deadline: float) -> None:
        """Stop, once the accepted queries have ended or the deadline has passed."""
        self.stop_admitting()
        if (grace := deadline - time.monotonic()) > 0 and (left := len(self.buffer)):
            log.info("stopping: %d queries have %.3g s to finish", left, grace)
        while len(self.buffer) and time.monotonic() < deadline:
            time.sleep(0.02)
        self.stop()

    def fail(self) -> None:
        self.failed = True
        self.buffer.close(EngineStoppedError("the engine has failed, and the server is shutting down"))
        self._stopping.set()

    def raise_if_failed(self) -> None:
        if self.failed:
            raise FatalError("the engine failed; the cause is above") from None

    def join(self, grace: float) -> bool:
        """After `stop` or `fail`, wait this long for the threads. Returns whether they have left."""
        deadline = time.monotonic() + (min(grace, _FAILED_GRACE) if self.failed else grace)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _run(self, loop: ReplicaLoop) -> None:
        try:
            loop.run()
        except BaseException:
            self.fail()
            log.exception("the engine cannot go on")
