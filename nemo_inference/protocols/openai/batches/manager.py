"""Creates, resumes, retries and cancels batches, and limits how many run for each API key."""

import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nemo_inference.engine.call import Caller
from nemo_inference.errors import ConflictError, EngineStoppedError
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.jobs.feeder import JobQuota
from nemo_inference.jobs.fingerprint import Fingerprint
from nemo_inference.jobs.folder import StateFolder
from nemo_inference.jobs.lines import Problem
from nemo_inference.jobs.state import Json, State, Unfinished
from nemo_inference.protocols.errors import explain
from nemo_inference.protocols.ids import tenant_of
from nemo_inference.protocols.openai.batches.requests import new_seed
from nemo_inference.protocols.openai.batches.worker import UNFINISHED, BatchWorker, listing

log = logging.getLogger(__name__)

RUNNING_FOR_A_KEY = 16
RETRY_SECONDS = 10

_CLOSING_SECONDS = 2
_TIMES = "in_progress", "finalizing", "completed", "failed", "cancelling", "cancelled", "expires", "expired"


class Batches:
    """Each running batch has a thread."""

    def __init__(self, folder: StateFolder, frontend: Frontend, fingerprint: Fingerprint, keys: Sequence[str]) -> None:
        self._folder, self._frontend, self._fingerprint, self._keys = folder, frontend, fingerprint, keys
        self._quota = JobQuota(frontend.engine.buffer.background_capacity)
        self._lock = threading.RLock()
        self._owners: list[str] = []  # by the number of their key; the first is that of a server with no keys
        self._unfinished: dict[str, Unfinished] = {}
        self._threads: dict[str, threading.Thread] = {}
        self._troubles: dict[str, Problem] = {}
        if folder.state:
            self._resume(folder.state)

    @property
    def state(self) -> State:
        self._resume(state := self._folder.open())
        return state

    def owner(self, key: int | None) -> str:
        self._resume(self._folder.open())
        return self._owners[key or 0]

    def create(self, owner: str, asked: Json, output_seconds: int | None) -> Json:
        batch: Json = {
            "id": "batch_" + secrets.token_hex(16),
            "object": "batch",
            **asked,
            "model": self._frontend.name,
            "status": "validating",
            "created_at": int(time.time()),
            **dict.fromkeys([*(f"{it}_at" for it in _TIMES), "output_file_id", "error_file_id", "errors", "usage"]),
            "request_counts": {"total": 0, "completed": 0, "failed": 0},
            "seed": new_seed(),
            "warnings": [],
        }
        self.state.add_batch(owner, batch, self._fingerprint, output_seconds)
        with self._lock:
            self._unfinished[batch["id"]] = Unfinished(batch["id"], owner, self._fingerprint, output_seconds)
            self._start_some()
        return batch

    def cancel(self, owner: str, id: str) -> Json:
        self.state.get("batches", owner, id)
        batch = self.state.change_batch(id, ["validating", "in_progress"], {"status": "cancelling"})
        if batch["status"] not in ("cancelling", "cancelled"):
            raise ConflictError(None, f"the batch is {batch['status']}, and can no longer be cancelled")
        with self._lock:
            if id in self._unfinished and id not in self._threads:  # it needs neither its turn nor its model
                self._troubles.pop(id, None)
                self._start(self._unfinished[id])
        return batch

    def shown(self, batch: Json) -> Json:
        """Adds the error that blocks a batch. That is not stored: the disk may be full, and a restart may cure it."""
        trouble = self._troubles.get(batch["id"]) if batch["status"] in UNFINISHED else None
        return batch | {"errors": listing([trouble])} if trouble else batch

    def close(self) -> None:
        """Call it after the engine has stopped."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        with self._lock:
            threads = list(self._threads.values())
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        if self._folder.state and not self._threads:
            self._folder.state.close()

    def _resume(self, state: State) -> None:
        with self._lock:
            if self._owners:
                return
            for stored in state.unfinished():
                self._unfinished[stored.id] = stored
                needs_model = state.get("batches", stored.owner, stored.id)["status"] in ("validating", "in_progress")
                if needs_model and (refusal := stored.fingerprint.refusal(self._fingerprint)):
                    self._hold_up(stored.id, Problem("model_changed", f"{refusal}; serve that model, or cancel it"))
            self._owners = ["", *map(state.owner, self._keys)]
            self._start_some()

    def _start_some(self) -> None:
        running = Counter(self._unfinished[id].owner for id in self._threads)
        for id, stored in self._unfinished.items():
            if running[stored.owner] < RUNNING_FOR_A_KEY and id not in self._threads and id not in self._troubles:
                running[stored.owner] += 1
                self._start(stored)

    def _start(self, stored: Unfinished) -> None:
        self._threads[stored.id] = threading.Thread(target=self._work, args=[stored], name="batch", daemon=True)
        self._threads[stored.id].start()

    def _work(self, stored: Unfinished) -> None:
        while not self._attempt(stored) and not self._frontend.engine.wait(RETRY_SECONDS):
            pass
        with self._lock:
            del self._threads[stored.id], self._unfinished[stored.id]
            self._troubles.pop(stored.id, None)
            if self._frontend.engine.healthy:
                self._start_some()

    def _attempt(self, stored: Unfinished) -> bool:
        """Returns whether the batch has ended."""
        try:
            batch = self.state.get("batches", stored.owner, stored.id)
            warning = stored.fingerprint.warning(self._fingerprint)
            if warning and batch["status"] in ("validating", "in_progress") and warning not in batch["warnings"]:
                log.warning("%s goes on, but %s", stored.id, warning)
                batch = self.state.change_batch(stored.id, UNFINISHED, {"warnings": [*batch["warnings"], warning]})
            frontend = replace(self._frontend, name=batch["model"])
            worker = BatchWorker(self.state, frontend, stored, batch, lambda: self._troubles.pop(stored.id, None))
            worker.complete(self._caller(stored.owner), self._quota)
        except EngineStoppedError:
            return False
        except Exception as error:
            cause = explain(error, stored.id)[1]["error"]
            message = f"{cause['message']}; the batch keeps its answers, and is tried again every {RETRY_SECONDS} s"
            self._hold_up(stored.id, Problem(cause["code"], message))
            return False
        return True

    def _hold_up(self, id: str, problem: Problem) -> None:
        if self._troubles.get(id) != problem:
            log.error("%s cannot go on: %s", id, problem.message)
        self._troubles[id] = problem

    def _caller(self, owner: str) -> Caller:
        """A key that has been withdrawn still has its batches finished, and shares no cache."""
        tenant = tenant_of(self._owners.index(owner)) if owner in self._owners else owner
        return Caller(f"batches of {tenant}", tenant=tenant, background=True)
