"""Decides which tokens each step computes, and when a query ends.

Prefill and decode are not separate phases. A step spends its token budget on the sequences' uncomputed tokens:
first on those that are decoding, and then on chunks of prefill, in the fair queue's order. A step counts
as done once it is planned, so the next can be planned while it runs.

A pipeline has a step in each stage. They hold different sequences, or a prompt's chunks in turn, and a stage
waits unless they cost about the same, so both the decoding sequences and the prompts are divided evenly.
"""

import logging
from collections.abc import Container, Mapping, Sequence
from itertools import islice

from nemo_inference.engine.blocks import BlockPool
from nemo_inference.engine.draft_proposer import DraftProposer
from nemo_inference.engine.fairness import FairQueue
from nemo_inference.engine.sequence import TokenSequence
from nemo_inference.engine.speculation import PromptLookup, Proposer
from nemo_inference.engine.states import StatePool
from nemo_inference.engine.step_time import StepTimes
from nemo_inference.errors import NotFiniteError, StepError
from nemo_inference.query import Output, Query, Ticket
from nemo_inference.step import BLOCK_TOKENS, NO_STATE, DraftRunner, Row, StateSlots, Step, blocks_for

log = logging.getLogger(__name__)

# In a pipeline, the prompts at hand are spread over this many rounds, in chunks of at least this many tokens.
_SPREAD = 4
_LEAST_CHUNK = 32

# Background work adds tokens to a step only up to this part of the budget. Alone, that is about the least that keeps
# the processor busy, since a new live query must wait for the step. Beside live work, it barely lengthens the step.
_BACKGROUND_ALONE = 1 / 4
_BACKGROUND_BESIDE = 1 / 32

# A sequence may pass one that waits for blocks if it needs at most this part of them. So many are looked at in a step.
_PASSING_SIZE = 1 / 4
_PASSING_CANDIDATES = 64


class Scheduler:
    """Speculative decoding adds draft tokens to a step until it holds `draft_budget` tokens.
    `windows` are those of the model's cache groups, and `cache_states` the slots for its recurrent layers."""

    def __init__(
        self,
        cache_blocks: int,
        context_length: int,
        batch_size: int,
        step_tokens: int,
        stages: int = 1,
        *,
        prefix_cache: bool = True,
        draft_budget: int = 0,
        draft_model: DraftRunner | None = None,
        windows: Sequence[int] = (0,),
        cache_states: int = 0,
    ) -> None:
        # One sequence alone always fits in the cache, so the oldest always makes progress.
        self.longest_prompt = min(context_length, cache_blocks // len(windows) * BLOCK_TOKENS)
        self.preemptions = 0
        self.step_tokens = step_tokens
        self._pool, self._windows = BlockPool(cache_blocks), windows
        self._states = StatePool(cache_states) if cache_states else None
        self._batch_size, self._stages = batch_size, stages
        self._prefix_cache, self._draft_budget = prefix_cache, draft_budget
        self.proposer: Proposer = (
            DraftProposer(draft_model, draft_budget, prefix_cache) if draft_model else PromptLookup()
        )
        self._sequences: dict[Ticket, TokenSequence] = {}
        self._queue: FairQueue[TokenSequence] = FairQueue()
        self._paused: dict[TokenSequence, None] = {}  # waiting again; they keep their blocks until others need them
        self._suspects: set[TokenSequence] = set()  # as in `Progress`
        self._overtaken: TokenSequence | None = None
        self._overtakers: dict[TokenSequence, None] = {}
        self.step_times = StepTimes()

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
        tokens, (made, scored, is_suspect) = [*query.prompt, *query.progress.tokens], query.progress
        first_logit = scored if query.scoring and query.scoring.prompt and not made else len(tokens) - 1
        max_length = min(len(query.prompt) + max(1, query.max_tokens), self.longest_prompt + 1)
        self._sequences[ticket] = sequence = TokenSequence(ticket, query, tokens, first_logit, max_length)
        sequence.attach(self._pool, self._windows, self._states, self._prefix_cache)
        self._queue.add(sequence, query.owner)
        if is_suspect:
            self._suspects.add(sequence)

    def drop(self, ticket: Ticket) -> None:
        """Forget a query, if it is here."""
        if sequence := self._sequences.pop(ticket, None):
            self._queue.remove(sequence)
            self._paused.pop(sequence, None)
            self.proposer.forget(sequence)
            self._suspects.discard(sequence)
            self._overtakers.pop(sequence, None)
            if sequence is self._overtaken:
                self._overtaken, self._overtakers = None, {}
            sequence.release()

    def clear_cache(self) -> None:
        """Forget every cached prefix. It must have no sequence."""
        assert self.idle
        self._pool = BlockPool(self._pool.size)
        self._states = self._states and StatePool(self._states.size)

    def plan(self, only: Container[Ticket] | None = None) -> Step:
        """The next step, which is empty if it must wait for those in flight. `only` is for a retry."""
        if self._states:
            self._states.end_step()
        if self._awaits_drafts():
            return []
        self._grow()
        self._admit()
        ready = [sequence for sequence in self._queue.running if self._is_ready(sequence)]
        ready = self._with_one_suspect(ready) if self._suspects else ready
        if only is not None:
            return self._rows([it for it in ready if it.ticket in only], self.step_tokens, is_retry=True)
        rows = self._rows([it for it in ready if not it.query.owner.background], self.step_tokens)
        if background := [it for it in ready if it.query.owner.background]:
            is_alone = all(it.query.owner.background for it in self._queue.running)
            most = max(1, int(self.step_tokens * (_BACKGROUND_ALONE if is_alone else _BACKGROUND_BESIDE)))
            rows += self._rows(background, most - sum(row.stop - row.start for row in rows))
        return rows

    def apply(self, outputs: list[Output]) -> list[Output]:
        """Record the oldest step's results, and return those that a caller should see."""
        wanted, rejected = [], None
        for output in outputs:
            if output.ticket == rejected or not (sequence := self._sequences.get(output.ticket)):
                continue  # it follows a rejected draft token, or the query has ended meanwhile
            if output.token is not None:
                rejected = None if sequence.accept(output.token) else output.ticket
                output = self._check_finish(sequence, output)
                self._suspects.discard(sequence)
            if output.error:
                self._pool.evict(filter(self._pool.is_unshared, sequence.table.held()))
                if sequence.state:
                    sequence.state.evict_snapshots()
            if output.is_last:
                self.drop(output.ticket)
            if output.token is not None or output.logprobs or output.is_last:
                wanted.append(output)
        return wanted

    def begin_nan_retry(self, outputs: Sequence[Output]) -> bool:
        """Whether the step must be rewound, so that sequences with NaN or infinite logits recompute their prefix hits.

        Such a value corrupts the others in its tile, even earlier ones, so a cached block may carry another's fault.
        """
        failed = [self._sequences.get(it.ticket) for it in outputs if isinstance(it.error, NotFiniteError)]
        retried = [sequence for sequence in failed if sequence and sequence.prefix_hits]
        for sequence in retried:
            sequence.reads_cache = False
        return bool(retried)

    def rewind(self, rows: Sequence[Row]) -> None:
        """Take back the rows of all the steps that have been planned and not applied."""
        invalid = {block for row in rows for block in self._written_blocks(row)}
        retried = [it for it in self._sequences.values() if not it.reads_cache]
        invalid |= {block for it in retried for block in it.table.held(it.prefix_hits)}
        self._pool.evict(invalid)
        if self._states:
            self._states.end_step(is_valid=False)
            self._states.evict(row.state.snapshot for row in rows if row.state)
        for row in rows:
            if sequence := self._sequences.get(row.ticket):
                sequence.rewind(row)
        for it in self._sequences.values():
            has_bad_hit = any(index >= it.table.hashed for index in it.prefix_hits) or (
                it.state and it.state.hit != NO_STATE
            )
            if (
                has_bad_hit
                or (it.prefix_hits and not it.reads_cache)
                or not invalid.isdisjoint(it.table.held(it.prefix_hits))
            ):
                it.release()
        for it in retried:
            if it.state:
                it.state.evict_snapshots()

    def is_recovering(self, ticket: Ticket) -> bool:
        """Whether it has yet to compute again what it lost when its step was taken back."""
        return ticket in self._sequences and self._sequences[ticket].computed < self._sequences[ticket].failed_at

    def dummy_row(self, row: Row) -> Row:
        """One token, in the place of a row that has been taken back."""
        state = row.state and StateSlots(NO_STATE, row.state.target)
        return Row(
            row.ticket, Query([0], 1), [0], 0, 1, self._written_blocks(row)[: len(self._windows)], 1, True, state=state
        )

    def reassign_tickets(self, tickets: Mapping[Ticket, Ticket]) -> None:
        for old, new in tickets.items():
            self._sequences[new] = sequence = self._sequences.pop(old)
            sequence.ticket = new

    def blocks_add_up(self) -> bool:
        sequences, states = self._sequences.values(), self._states
        slots = [slot for it in sequences if it.state for slot in it.state.held()]
        if states and not states.accounts_for(slots + states.in_step):
            return False
        return self._pool.accounts_for([block for it in sequences for block in it.table.held()])

    def _written_blocks(self, row: Row) -> Sequence[int]:
        groups = len(self._windows)
        return row.blocks[row.start // BLOCK_TOKENS * groups : blocks_for(row.stop) * groups]

    def _is_ready(self, sequence: TokenSequence) -> bool:
        return sequence.needs_step and (self._stages == 1 or sequence.length == len(sequence.tokens))

    def _with_one_suspect(self, ready: list[TokenSequence]) -> list[TokenSequence]:
        """Until it makes a token. So if this replica is lost as well, only one of them has been in both losses."""
        running = (it for it in self._queue.running if it in self._suspects)
        first = min(running, key=lambda it: it.query.owner.background, default=None)
        return [it for it in ready if it is first or it not in self._suspects]

    def _awaits_drafts(self) -> bool:
        """Whether to collect the step in flight before planning another. A row after draft tokens needs to know how
        many were right, and new ones need its last token on the host. A step without that row would cost as much."""
        running = self._queue.running
        if self._stages > 1 or not self._draft_budget:
            return False
        if any(it.drafts for it in running):
            return True
        has_room = self.running < self._draft_budget and all(it.uncomputed <= 1 for it in running)
        soon = (it for it in running if it.may_draft_soon)
        return has_room and any(self.proposer.is_likely_to_propose(it, self.running) for it in soon)

    def _rows(self, ready: list[TokenSequence], budget: int, is_retry: bool = False) -> list[Row]:
        decoding = [sequence for sequence in ready if sequence.uncomputed == 1]
        prompts = [sequence for sequence in ready if sequence.uncomputed > 1] if len(decoding) < len(ready) else []
        if self._stages > 1 and not is_retry:
            decoding, budget = self._micro_batch(decoding, prompts, budget)
        if len(decoding) >= budget:  # as when memory has run out
            decoding, prompts = [], decoding + prompts
        if not prompts and not is_retry and (spare := min(budget, self._draft_budget) - self.running) > 0:
            self.proposer.propose(decoding, spare)
        rows = [self._advance(sequence, 1) for sequence in decoding]
        budget -= len(rows)
        if prompts and any(it.query.owner.streaming and it.has_output for it in self._queue.running):
            scores_prompt = any(it.next_logit < len(it.query.prompt) - 1 for it in prompts)  # which costs twice as much
            budget = min(budget, self.step_times.prompt_tokens(len(rows)) // (1 + scores_prompt))
        for sequence in self._queue.round_robin(prompts) if budget > 0 else ():
            sequence.match_prefix()
            rows.append(row := self._advance(sequence, budget))
            if not (budget := budget - (row.stop - row.start)):
                break
        return rows

    def _advance(self, sequence: TokenSequence, budget: int) -> Row:
        row = sequence.advance(budget)
        if self._prefix_cache:
            sequence.cache_full_blocks()
        return row

    def _check_finish(self, sequence: TokenSequence, output: Output) -> Output:
        if len(sequence.tokens) == len(sequence.query.prompt) + 1:
            output.cached_tokens = sequence.cached_tokens
        try:
            output.finish = sequence.finish()
        except Exception:
            log.exception("a query's stop rule failed")
            return Output(output.ticket, error=StepError("a stop rule failed; the server's log has the cause"))
        return output

    def _micro_batch(
        self, decoding: list[TokenSequence], prompts: list[TokenSequence], budget: int
    ) -> tuple[list[TokenSequence], int]:
        """The decoding sequences and the token budget of one step in a pipeline."""
        chosen = decoding[: -(-sum(sequence.uncomputed == 1 for sequence in self._queue.running) // self._stages)]
        chunk = max(_LEAST_CHUNK, sum(sequence.uncomputed for sequence in prompts) // (_SPREAD * self._stages))
        return chosen, min(budget, len(chosen) + chunk)

    def _grow(self) -> None:
        """Give each running sequence blocks for its known tokens, preempting others if the cache is full."""
        running = self._queue.running
        for sequence in [sequence for sequence in running if sequence.missing_blocks]:
            while sequence in running and not self._take_blocks(sequence):
                self._pause(self._queue.preemption_victim())

    def _admit(self) -> None:
        """Start the sequences whose turn it is, while there is room for all their known tokens."""
        if self._overtaken:
            self._make_way(self._overtaken)
        while (sequence := self._queue.next()) and self._is_ready(sequence):
            if self._start(sequence):
                continue
            if not (swap := self._queue.fair_swap()):
                return self._overtake(sequence)
            self._pause(swap[1])
        return None

    def _start(self, sequence: TokenSequence) -> bool:
        if self.running >= self._batch_size or not self._take_blocks(sequence):
            return False
        self._paused.pop(sequence, None)
        self._queue.start(sequence)
        if sequence is self._overtaken:
            self._overtaken, self._overtakers = None, {}
        return True

    def _overtake(self, blocked: TokenSequence) -> None:
        """Start much smaller sequences in the blocks that are too few for this one."""
        if self.running >= self._batch_size or not self._pool.free:
            return
        most = _PASSING_SIZE * blocked.missing_blocks
        for it in list(islice(self._queue.heads(), _PASSING_CANDIDATES)):
            fits = it.missing_blocks <= min(most, self._pool.free) and (not self._states or self._states.free)
            if fits and it is not blocked and self._is_ready(it) and self._start(it):
                self._overtaken, self._overtakers[it] = self._overtaken or blocked, None

    def _make_way(self, overtaken: TokenSequence) -> None:
        """Start it as soon as only those that passed it are in its way, so that it starts no later for them."""
        others = [it for it in {**self._overtakers, **self._paused} if it is not overtaken]
        room = self._pool.free + self._pool.freed_by(block for it in others for block in it.table.held())
        if self._is_ready(overtaken) and overtaken.missing_blocks <= room:
            for sequence in [it for it in self._overtakers if it in self._queue.running]:
                self._pause(sequence)
            self._start(overtaken)

    def _take_blocks(self, sequence: TokenSequence) -> bool:
        """Get its state and all its missing blocks, or none. Prefix hits come first, and paused sequences' last."""
        if is_new := not sequence.table.blocks:
            sequence.match_prefix()
        while sequence.missing_blocks > self._pool.free or (is_new and self._states and not self._states.free):
            if not (other := next((it for it in self._paused if it is not sequence), None)):
                if is_new:
                    sequence.release()
                return False
            self._preempt(other)
        if sequence.needs_step:
            sequence.table.grow(sequence.length)
        if sequence.state:
            sequence.state.take_slot()
        return True

    def _pause(self, sequence: TokenSequence) -> None:
        self._queue.put_back(sequence)
        self._paused[sequence] = None

    def _preempt(self, sequence: TokenSequence) -> None:
        del self._paused[sequence]
        self.preemptions += bool(sequence.computed)
        sequence.release()
