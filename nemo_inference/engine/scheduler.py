"""Decides which tokens each step computes, and when a query ends.

There are no prompt and decode phases. A sequence has known tokens and computed tokens, and a step
spends its token budget on closing that gap: first where it is one token, and then by turns. A step counts
as done once it is planned, so the next can be planned while it runs.

A pipeline has a step in each stage. They hold different sequences, or a prompt's chunks in turn, and a stage
waits unless they cost about the same, so both the decoding sequences and the prompts are dealt out evenly.
"""

import logging
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from nemo_inference.engine.blocks import BlockPool
from nemo_inference.engine.fairness import FairQueue
from nemo_inference.errors import StepError
from nemo_inference.query import Finish, Output, Query, Ticket
from nemo_inference.step import BLOCK_TOKENS, Row, Step, blocks_for

log = logging.getLogger(__name__)

# In a pipeline, the prompts at hand are spread over so many rounds, in chunks of at least so many tokens.
_SPREAD = 4
_LEAST_CHUNK = 32


@dataclass(slots=True, eq=False)
class _Sequence:
    ticket: Ticket
    query: Query
    tokens: list[int]
    next_logit: int  # the first position whose logits are still needed; preemption keeps it
    last_length: int  # at which it ends, if nothing stops it before
    computed: int = 0  # tokens whose keys and values are in the cache
    blocks: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        """With the token that a step in flight is sampling."""
        return max(len(self.tokens), self.next_logit + 1)

    @property
    def gap(self) -> int:
        return self.length - self.computed

    @property
    def needs_step(self) -> bool:
        return self.length < self.last_length

    @property
    def missing_blocks(self) -> int:
        return max(0, blocks_for(self.length) - len(self.blocks)) if self.needs_step else 0

    def advance(self, budget: int) -> Row:
        start, length = self.computed, self.length
        self.computed = stop = min(length, start + budget)
        logits = max(0, stop - self.next_logit)
        self.next_logit += logits
        return Row(self.ticket, self.query, self.tokens, start, stop, self.blocks, logits, stop == length)

    def finish(self) -> Finish | None:
        if self.tokens[-1] in self.query.stop_ids or any(rule(self.tokens) for rule in self.query.stop_rules):
            return Finish.STOP
        return Finish.LENGTH if len(self.tokens) >= self.last_length else None


class Scheduler:
    def __init__(
        self, cache_blocks: int, context_length: int, batch_size: int, step_tokens: int, stages: int = 1
    ) -> None:
        # One sequence alone always fits in the cache, so the oldest always makes progress.
        self.longest_prompt = min(context_length, cache_blocks * BLOCK_TOKENS)
        self.preemptions = 0
        self.step_tokens = step_tokens
        self._pool = BlockPool(cache_blocks)
        self._batch_size = batch_size
        self._stages = stages
        self._sequences: dict[Ticket, _Sequence] = {}
        self._queue: FairQueue[_Sequence] = FairQueue()
        self._paused: dict[_Sequence, None] = {}  # they wait again, and keep their blocks until another needs them

    @property
    def idle(self) -> bool:
        return not self._sequences

    @property
    def running(self) -> int:
        return len(self._queue.running)

    @property
    def cache_use(self) -> float:
        return 1 - self._pool.free / self._pool.size

    def add(self, ticket: Ticket, query: Query) -> None:
        first_logit = 0 if query.scoring and query.scoring.prompt else len(query.prompt) - 1
        last_length = min(len(query.prompt) + max(1, query.max_tokens), self.longest_prompt + 1)
        self._sequences[ticket] = sequence = _Sequence(ticket, query, list(query.prompt), first_logit, last_length)
        self._queue.add(sequence, query.owner)

    def drop(self, ticket: Ticket) -> None:
        """Forget a query, if it is here."""
        if sequence := self._sequences.pop(ticket, None):
            self._queue.remove(sequence)
            self._paused.pop(sequence, None)
            self._pool.give_back(sequence.blocks)

    def plan(self, only: Container[Ticket] | None = None) -> Step:
        """The next step, which is empty if the one in flight is all that is left to do."""
        self._grow()
        self._admit()
        ready = [it for it in self._queue.running if self._is_ready(it) and (only is None or it.ticket in only)]
        decoding, budget = [sequence for sequence in ready if sequence.gap == 1], self.step_tokens
        prompts = [sequence for sequence in ready if sequence.gap > 1] if len(decoding) < len(ready) else []
        if self._stages > 1 and only is None:
            decoding, budget = self._share(decoding, prompts)
        if len(decoding) >= budget:  # as when memory has run out
            decoding, prompts = [], decoding + prompts
        rows = [sequence.advance(1) for sequence in decoding]
        budget -= len(rows)
        for sequence in self._queue.in_turn(prompts):
            if not budget:
                break
            rows.append(row := sequence.advance(budget))
            budget -= row.stop - row.start
        return rows

    def apply(self, outputs: list[Output]) -> list[Output]:
        """Record the oldest step's results, and return those that a caller should see."""
        wanted = []
        for output in outputs:
            if not (sequence := self._sequences.get(output.ticket)):
                continue  # it ended while the step was in flight
            if output.token is not None:
                sequence.tokens.append(output.token)
                try:
                    output.finish = sequence.finish()
                except Exception:
                    log.exception("a query's stop rule failed")
                    output = Output(
                        output.ticket, error=StepError("a stop rule failed; the server's log has the cause")
                    )
            if output.is_last:
                self.drop(output.ticket)
            if output.token is not None or output.logprobs or output.is_last:
                wanted.append(output)
        return wanted

    def rewind(self, rows: Sequence[Row]) -> None:
        """Take back the rows of all the steps that have been planned and not applied."""
        for row in rows:
            if sequence := self._sequences.get(row.ticket):
                sequence.computed = min(sequence.computed, row.start)
                sequence.next_logit -= row.logits

    def rename(self, tickets: Mapping[Ticket, Ticket]) -> None:
        for old, new in tickets.items():
            self._sequences[new] = sequence = self._sequences.pop(old)
            sequence.ticket = new

    def blocks_add_up(self) -> bool:
        return self._pool.accounts_for([block for sequence in self._sequences.values() for block in sequence.blocks])

    def _is_ready(self, sequence: _Sequence) -> bool:
        return sequence.needs_step and (self._stages == 1 or sequence.length == len(sequence.tokens))

    def _share(self, decoding: list[_Sequence], prompts: list[_Sequence]) -> tuple[list[_Sequence], int]:
        """One stage's share of the decoding sequences, and its budget."""
        chosen = decoding[: -(-sum(sequence.gap == 1 for sequence in self._queue.running) // self._stages)]
        chunk = max(_LEAST_CHUNK, sum(sequence.gap for sequence in prompts) // (_SPREAD * self._stages))
        return chosen, min(self.step_tokens, len(chosen) + chunk)

    def _grow(self) -> None:
        """Give each running sequence blocks for its known tokens, at the cost of those who run the most."""
        running = self._queue.running
        for sequence in [sequence for sequence in running if sequence.missing_blocks]:
            while sequence in running and not self._take_blocks(sequence):
                self._pause(self._queue.richest())

    def _admit(self) -> None:
        """Start the sequences whose turn it is, while there is room for all their known tokens."""
        while (sequence := self._queue.next()) and self._is_ready(sequence):
            if self.running < self._batch_size and self._take_blocks(sequence):
                self._paused.pop(sequence, None)
                self._queue.start(sequence)
            elif debt := self._queue.debt():
                self._pause(debt[1])
            else:
                return

    def _take_blocks(self, sequence: _Sequence) -> bool:
        """All that it misses, or none. Free ones come first, and then those of the paused."""
        while sequence.missing_blocks > self._pool.free:
            if not (other := next((it for it in self._paused if it is not sequence), None)):
                return False
            self._preempt(other)
        sequence.blocks += self._pool.take(sequence.missing_blocks)
        return True

    def _pause(self, sequence: _Sequence) -> None:
        self._queue.put_back(sequence)
        self._paused[sequence] = None

    def _preempt(self, sequence: _Sequence) -> None:
        del self._paused[sequence]
        self._pool.give_back(sequence.blocks)
        self.preemptions += bool(sequence.computed)
        sequence.blocks, sequence.computed = [], 0
