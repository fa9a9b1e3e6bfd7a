"""Decides which tokens each step computes, and when a query ends.

There are no prompt and decode phases. A sequence has known tokens and computed tokens, and a step
spends its token budget on closing that gap, oldest sequence first. A step counts as done once it is
planned, so the next can be planned while it runs.

A pipeline has a step in each stage. They hold different sequences, or a prompt's chunks in turn, and a stage
waits unless they cost about the same, so both the decoding sequences and the prompts are dealt out evenly.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice

from nemo_inference.engine.blocks import BlockPool
from nemo_inference.query import Finish, Output, Query, Ticket
from nemo_inference.step import BLOCK_TOKENS, Row, Step, blocks_for

# In a pipeline, the prompts at hand are spread over so many rounds, in chunks of at least so many tokens.
_SPREAD = 4
_LEAST_CHUNK = 32


@dataclass(slots=True)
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
        return blocks_for(self.length) - len(self.blocks) if self.needs_step else 0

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
        self._pool = BlockPool(cache_blocks)
        self._batch_size = batch_size
        self._step_tokens = step_tokens
        self._stages = stages
        self._running: dict[Ticket, _Sequence] = {}  # both oldest first, and all older than the waiting
        self._waiting: OrderedDict[Ticket, _Sequence] = OrderedDict()

    @property
    def idle(self) -> bool:
        return not self._running and not self._waiting

    def add(self, ticket: Ticket, query: Query) -> None:
        first_logit = 0 if query.scoring and query.scoring.prompt else len(query.prompt) - 1
        last_length = min(len(query.prompt) + max(1, query.max_tokens), self.longest_prompt + 1)
        self._waiting[ticket] = _Sequence(ticket, query, list(query.prompt), first_logit, last_length)

    def drop(self, ticket: Ticket) -> None:
        """Forget a query, if it is here."""
        if sequence := self._running.pop(ticket, None) or self._waiting.pop(ticket, None):
            self._pool.give_back(sequence.blocks)

    def plan(self) -> Step:
        """The next step, which is empty if the one in flight is all that is left to do."""
        self._grow()
        rows: list[Row] = []
        running = [sequence for sequence in self._running.values() if self._is_ready(sequence)]
        budget = self._step_tokens
        if self._stages > 1:
            running, budget = self._share(running)
        queue = iter(running)
        while budget and (sequence := next(queue, None) or self._admit()):
            rows.append(row := sequence.advance(budget))
            budget -= row.stop - row.start
        return rows

    def apply(self, outputs: list[Output]) -> list[Output]:
        """Record the oldest step's results, and return those that a caller should see."""
        wanted = []
        for output in outputs:
            if not (sequence := self._running.get(output.ticket) or self._waiting.get(output.ticket)):
                continue  # it ended while the step was in flight
            if output.token is not None:
                sequence.tokens.append(output.token)
                output.finish = sequence.finish()
            if output.is_last:
                self.drop(output.ticket)
            if output.token is not None or output.logprobs or output.is_last:
                wanted.append(output)
        return wanted

    def blocks_add_up(self) -> bool:
        sequences = [*self._running.values(), *self._waiting.values()]
        return self._pool.accounts_for([block for sequence in sequences for block in sequence.blocks])

    def _is_ready(self, sequence: _Sequence) -> bool:
        return sequence.needs_step and (self._stages == 1 or sequence.length == len(sequence.tokens))

    def _share(self, ready: list[_Sequence]) -> tuple[list[_Sequence], int]:
        """One stage's share of the sequences, and its budget."""
        decoding = sum(sequence.gap == 1 for sequence in self._running.values())
        chosen = [sequence for sequence in ready if sequence.gap == 1][: -(-decoding // self._stages)]
        prompts = [sequence for sequence in ready if sequence.gap > 1]
        admissible = islice(self._waiting.values(), self._batch_size - len(self._running))
        backlog = sum(sequence.gap for sequence in (*prompts, *admissible))
        chunk = max(_LEAST_CHUNK, backlog // (_SPREAD * self._stages))
        return chosen + prompts, min(self._step_tokens, len(chosen) + chunk)

    def _grow(self) -> None:
        """Give each running sequence blocks for its known tokens, at the cost of the youngest."""
        for sequence in [sequence for sequence in self._running.values() if sequence.missing_blocks]:
            while sequence.ticket in self._running and sequence.missing_blocks > self._pool.free:
                self._preempt_youngest()
            if sequence.ticket in self._running:
                sequence.blocks += self._pool.take(sequence.missing_blocks)

    def _preempt_youngest(self) -> None:
        ticket, sequence = self._running.popitem()
        self._pool.give_back(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
        self._waiting[ticket] = sequence
        self._waiting.move_to_end(ticket, last=False)
        self.preemptions += 1

    def _admit(self) -> _Sequence | None:
        """Start the oldest waiting sequence, if there is room for all its known tokens."""
        sequence = next(iter(self._waiting.values()), None)
        if not sequence or not self._is_ready(sequence):
            return None
        if len(self._running) >= self._batch_size or sequence.missing_blocks > self._pool.free:
            return None
        sequence.blocks = self._pool.take(sequence.missing_blocks)
        self._running[sequence.ticket] = self._waiting.pop(sequence.ticket)
        return sequence
