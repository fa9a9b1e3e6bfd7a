"""Brings the workers and replicas into service, replaces those that are lost, and stops them."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from nemo_inference.cluster.forker import Forker
from nemo_inference.description import Description
from nemo_inference.engine.counts import Counts
from nemo_inference.engine.loads import LoadTable
from nemo_inference.errors import QueryError, StartupError
from nemo_inference.jobs.fingerprint import Fingerprint
from nemo_inference.scaleout.commands import JobCommander
from nemo_inference.scaleout.front import LinkedEngine
from nemo_inference.scaleout.members import JobMember, Members
from nemo_inference.scaleout.peer import Handlers
from nemo_inference.scaleout.plan import ServerPlan

log = logging.getLogger(__name__)

_LONGEST_RETRY_SECONDS = 300
_LAST_REPLIES_SECONDS = 7
_LAST_STEP_SECONDS = 3


class ReplicaFacts(NamedTuple):
    description: Description
    fingerprint: Fingerprint
    longest_prompt: int
    alike: dict[str, Any]  # what every rank of the job must agree about
    warning: str


class Supervisor(LinkedEngine):
    """The coordinator's engine. Its commands and its counts are the whole job's."""

    commands: JobCommander
    facts: ReplicaFacts

    def __init__(self, plan: ServerPlan, loads: LoadTable, forker: Forker, handlers: Handlers) -> None:
        super().__init__(plan, loads)
        self._plan, self._loads = plan, loads
        self._members = Members(plan, forker, handlers, self._note_loss)
        self._members.on_tick = self.tick
        self.commands = JobCommander(self.buffer, self._members, plan.settings)
        self.starts_ranks = self._members.starts_ranks
        self._announcing = threading.Lock()
        self._is_ready = False
        self._first_loss: str | None = None
        forker.watch(lambda: self._end("the process that starts the others has ended"))

    def counts(self) -> Counts:
        return replace(super().counts(), replies={}, refusals={}) + self._members.counts()  # workers count the replies

    def start_members(self) -> None:
        self._replicas = [self._members.start(False, index) for index in range(self._plan.settings.data_parallel)]
        self._workers = [self._members.start(True, index) for index in range(self._plan.http_workers)]

    def await_replicas(self) -> ReplicaFacts:
        first, *others = facts = [self._facts_of(replica) for replica in self._replicas]
        for replica, theirs in zip(self._replicas[1:], others, strict=True):
            _agree(first, theirs, replica)
        longest, size = min(it.longest_prompt for it in facts), self._plan.settings.layout.size
        machine = first.description.machine if all(it.description == first.description for it in others) else None
        self.facts = first._replace(
            description=replace(first.description, ranks=size, machine=machine),
            fingerprint=Fingerprint(
                first.fingerprint.model, {**first.fingerprint.arithmetic, "longest prompt": longest}
            ),
            longest_prompt=longest,
        )
        for replica in self._replicas:
            self._admit_replica(replica)
        return self.facts

    def await_workers(self, http_port: int) -> None:
        """`http_port` is where the coordinator answers the routes that the workers hand on."""
        self._http_port = http_port
        for worker in self._workers:
            self._prepare_worker(worker)

    def open_port(self) -> None:
        for worker in self._workers:
            self._admit_worker(worker)
        self._is_ready = True
        self._check()

    def expect_exits(self) -> None:
        self._members.is_stopping = True

    def stop_members(self, deadline: float) -> None:
        """The workers' accepted queries have until the deadline."""
        workers, replicas = self._members.serving(True), self._members.serving(False)
        self._members.tell(True, "fail" if self.failed else "stop")
        self._members.await_exit(workers, (0 if self.failed else deadline - time.monotonic()) + _LAST_REPLIES_SECONDS)
        self.stop()
        self.expect_exits()
        if not self.failed:
            self._members.tell(False, "stop")
            self._members.await_exit(replicas, _LAST_STEP_SECONDS)

    def _call(self, member: JobMember, name: str, *arguments: object) -> Any:
        """While a member starts."""
        try:
            answer = self._members.ask(member, name, *arguments)
            while not answer.done():
                self._check()
                with suppress(TimeoutError):
                    answer.exception(0.2)
            return answer.result()
        except QueryError as error:
            self._members.await_exit([member], 2)
            raise StartupError(f"{member} could not start: {member.loss or error}; its log has the cause") from None

    def _check(self) -> None:
        if self._first_loss:
            raise StartupError(f"{self._first_loss}; its log has the cause")

    def _facts_of(self, replica: JobMember) -> ReplicaFacts:
        return msgspec.convert(self._call(replica, "load"), ReplicaFacts)

    def _admit_replica(self, replica: JobMember) -> None:
        replica.address = self._call(replica, "serve", self.facts.longest_prompt)
        self._members.admit(replica)
        self._announce()

    def _prepare_worker(self, worker: JobMember) -> None:
        self._call(worker, "load")
        self._call(worker, "prepare", self.facts.description, self.facts.longest_prompt, self._http_port)

    def _admit_worker(self, worker: JobMember) -> None:
        with self.commands.lock:
            self._call(worker, "resume", self.buffer.model_state)
            self._members.admit(worker)
            self._announce()
            self._call(worker, "serve")
        if not self.healthy and worker.peer:
            worker.peer.tell("stop")

    def _announce(self) -> None:
        with self._announcing:
            serving = {replica.index: replica.address for replica in self._members.serving(False)}
            self.set_replicas(addresses := [*map(serving.get, range(self._plan.settings.data_parallel))])
            self._members.tell(True, "replicas", addresses)

    def _note_loss(self, member: JobMember) -> None:
        loss = f"{member} is lost: {member.loss}"
        if not self._is_ready:
            self._first_loss = self._first_loss or loss
        elif member.serves and not self._members.is_stopping and (self.healthy or not member.is_worker):
            self._announce()
            if not member.is_worker and (self._plan.exit_on_replica_loss or not self._members.serving(False)):
                return self._end(loss)
            is_replaced = self.healthy and (member.is_worker or self.starts_ranks)
            log.error("%s; %s", loss, "starting it again" if is_replaced else "the others carry on")
            if is_replaced:
                threading.Thread(target=self._replace, args=[member], name="restart", daemon=True).start()
        return None

    def _end(self, reason: str) -> None:
        if not (self.failed or self._members.is_stopping):
            log.error("ending the job: %s", reason)
            self._first_loss = reason
            self.fail()
            self._members.tell(True, "fail")

    def _replace(self, member: JobMember) -> None:
        pause = 1.0
        while self.healthy:
            self._members.await_exit([member])  # its memory is free only then
            if member.is_worker:
                self._loads.clear(member.index)
            member = self._members.start(member.is_worker, member.index)
            try:
                self._bring_back(member)
                return log.info("%s is back", member)
            except (StartupError, QueryError) as error:
                self._members.lose(member, str(error))
                if member.serves:  # and so its loss has been noted like any other
                    return None
                log.error("%s cannot rejoin, and is tried again in %g s: %s", member, pause, error)
            self.wait(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
        return None

    def _bring_back(self, member: JobMember) -> None:
        if member.is_worker:
            self._prepare_worker(member)
            return self._admit_worker(member)
        facts = self._facts_of(member)
        if facts.longest_prompt < self.facts.longest_prompt:
            raise StartupError(f"its KV cache now holds only {facts.longest_prompt} tokens")
        with self.commands.lock:
            _agree(self.facts, facts, member, but="weights" if self.commands.has_new_weights else None)
            self.commands.catch_up(member)
            return self._admit_replica(member)


def _agree(first: ReplicaFacts, other: ReplicaFacts, replica: JobMember, but: str | None = None) -> None:
    for fact, value in first.alike.items():
        if (theirs := other.alike.get(fact)) != value and not (but and fact.endswith(but)):
            raise StartupError(f"the ranks disagree about {fact}: replica 0 has {value}, and {replica} has {theirs}")
