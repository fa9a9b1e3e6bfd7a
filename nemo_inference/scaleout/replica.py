"""A replica's first rank: it schedules the replica's steps, and serves the front ends."""

import logging
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from nemo_inference.cluster.channel import Channel, listen
from nemo_inference.command import Command, CommandPhase, RankAnswer
from nemo_inference.engine.counts import Counts
from nemo_inference.engine.grammar import GrammarCompiler
from nemo_inference.engine.messages import StepResults, encode_report
from nemo_inference.engine.replica_link import TICK_SECONDS
from nemo_inference.engine.replica_loop import ReplicaLoop
from nemo_inference.engine.replica_port import ReplicaPort, Sender
from nemo_inference.engine.router import Order
from nemo_inference.frontend import rules
from nemo_inference.frontend.model import LoadedModel, make_scheduler
from nemo_inference.runner.describing import describe
from nemo_inference.runner.runner import rank_facts
from nemo_inference.scaleout.plan import Address, ServerPlan
from nemo_inference.scaleout.uplink import Uplink
from nemo_inference.server.threads import STACK_BYTES

log = logging.getLogger(__name__)

_GRAMMAR_THREADS = 8
_SILENT_RANK_SECONDS = 1.5  # after which the replica falls silent too, and so gets no new work


class ReplicaServer:
    def __init__(self, plan: ServerPlan, index: int, life: int, coordinator: Address, token: str) -> None:
        threading.stack_size(STACK_BYTES)
        self._plan, self._index, self._token = plan, index, token
        self._is_loaded, self._senders = threading.Event(), set[Sender]()
        self._drains, self._step_seconds, self._is_obeying = 0, 0.0, False
        handlers: dict[str, Any] = {"load": self._describe, "serve": self._serve, "order": self._obey}
        handlers |= {"counts": self._counts, "stop": self._stop}
        self._uplink = Uplink(coordinator, token, handlers, plan.settings.join_timeout)
        self._uplink.peer.tell("hello", False, index, life)

    def run(self) -> None:
        """Until the coordinator says to stop. After any failure the process ends."""
        self._model = model = LoadedModel(self._plan.of_one_replica)
        checkpoint, [runner] = model.checkpoint, model.runner.replicas
        grammars = GrammarCompiler(checkpoint.tokenizer.to_json(), checkpoint.eos_ids, tries_first=False)
        make_rules = partial(rules.from_json, checkpoint.tokenizer, grammars, checkpoint.architecture.vocab_size)
        self._port = ReplicaPort(make_rules, ThreadPoolExecutor(_GRAMMAR_THREADS, "rules"))
        self._scheduler = make_scheduler(model.settings, checkpoint, runner)
        with model.ranks.working(partial(os._exit, 1)):
            self._is_loaded.set()
            ReplicaLoop(self._port, 0, self._scheduler, runner).run()
        model.ranks.send_stop()

    def _describe(self) -> tuple[object, ...]:
        self._is_loaded.wait()
        model, longest = self._model, self._scheduler.longest_prompt
        description = describe(model.settings, model.runner)
        fingerprint = model.fingerprint(longest)
        alike = rank_facts(model.checkpoint, model.settings, model.runner.stage.model.kernels)
        alike |= {f"the model's {name}": value for name, value in fingerprint.model.items()}
        return description, fingerprint, longest, alike, model.runner.warning

    def _serve(self, longest_prompt: int) -> Address:
        """All replicas end a sequence at the same length, though their caches may differ."""
        self._scheduler.longest_prompt = longest_prompt
        self._uplink.timeout, self._uplink.on_tick = self._plan.settings.rank_timeout, self._tick
        host = self._uplink.peer.channel.own_address
        return host, listen(host, self._token, self._receive)

    def _receive(self, channel: Channel) -> None:
        self._senders.add(sender := Sender(channel.send))
        try:
            for message in channel.messages():
                self._port.receive(sender, message)
        finally:
            self._senders.remove(sender)
            self._port.disconnect(sender)

    def _tick(self) -> None:
        is_in_one_step = len(self._port) and self._port.drains == self._drains and not self._is_obeying
        self._drains, self._step_seconds = self._port.drains, (self._step_seconds + TICK_SECONDS) * bool(is_in_one_step)
        if self._step_seconds > (timeout := self._plan.settings.step_timeout):
            log.error("ending replica %d: a step has not ended in %g s", self._index, timeout)
            os._exit(1)
        is_stuck = self._step_seconds > self._plan.settings.rank_timeout  # as when a GPU hangs
        if not is_stuck and self._model.ranks.silence() <= _SILENT_RANK_SECONDS:
            for sender in list(self._senders):
                sender.send(encode_report(StepResults([])))

    def _obey(self, phase: str, command: bytes) -> list[RankAnswer]:
        self._is_obeying = True
        try:
            self._port.post(order := Order(CommandPhase(phase), Command.decode(command), Future()))
            return order.answers.result()
        finally:
            self._is_obeying = False

    def _counts(self) -> Counts:
        return replace(self._port.counts).with_schedulers([self._scheduler])

    def _stop(self) -> None:
        self._uplink.is_leaving = True
        self._port.close()
