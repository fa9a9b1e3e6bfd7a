"""Kills and freezes a server's processes while a soak runs."""

import math
import os
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager
from itertools import cycle

from tests.support.processes import processes_of
from tests.support.servers import until


class Harm:
    """The last replica and the last worker are spared, so that a leak in either would have the whole run to show."""

    def __init__(self, server, replicas, workers, seconds):
        self.done, self.failure = Counter(), None
        self.victims = [f"nemo-rank-{n}" for n in range(replicas - 1)] + [
            f"nemo-worker-{n}" for n in range(workers - 1)
        ]
        self._server, self._seconds, self._without_a_worker = server, seconds, []
        self._stopped, self._striking, self._gate = threading.Event(), threading.Lock(), threading.Lock()

    def start(self):
        if self.victims and self._seconds:
            threading.Thread(target=self._run, daemon=True).start()

    def may_have_cut(self, start):
        """Whether a worker was being lost at some time since `start`."""
        return any(end >= start for [end] in self._without_a_worker[-8:])

    @contextmanager
    def paused(self):
        """Once the last victim is back. The gate keeps the next strike from coming first."""
        with self._gate:
            self._striking.acquire()
        try:
            assert not self.failure, self.failure
            yield
        finally:
            self._striking.release()

    def stop(self):
        with self.paused():
            self._stopped.set()

    def _run(self):
        due = time.monotonic()
        for number, victim in cycle([(n, name) for n in (signal.SIGKILL, signal.SIGSTOP) for name in self.victims]):
            due = max(due + self._seconds, time.monotonic())
            self._stopped.wait(due - time.monotonic())
            with self._gate:
                pass
            with self._striking:
                if self._stopped.is_set():
                    return
                try:
                    self._strike(victim, number)
                except Exception as error:
                    self.failure = f"{victim} did not come back: {error!r}"
                    return

    def _strike(self, victim, number):
        [pid] = [pid for pid, name in processes_of(self._server.process.pid).items() if name == victim]
        end, seen = [math.inf], len(self._server.log)
        if "worker" in victim:
            self._without_a_worker.append(end)
        os.kill(pid, number)
        until(lambda: time.sleep(0.2) or any(" is back" in line for line in self._server.log[seen:]))
        end[0] = time.monotonic()
        self.done[f"{victim.split('-')[1]}s {'killed' if number == signal.SIGKILL else 'frozen'}"] += 1
