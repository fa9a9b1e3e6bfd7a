"""Speculative decoding with a draft model: a smaller model runs ahead of each sequence, and draws as the model will.

The draft model has its own KV cache and prefix cache. It reads a sequence only when it is about to draft for it, so
it costs nothing while the batch is full.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

from nemo_inference.engine.block_table import BlockTable
from nemo_inference.engine.blocks import BlockPool
from nemo_inference.engine.draft_payoff import Acceptance, Payoff
from nemo_inference.engine.sequence import TokenSequence
from nemo_inference.engine.speculation import PromptLookup
from nemo_inference.history import TokenHistory
from nemo_inference.query import Query, Scoring
from nemo_inference.step import BLOCK_TOKENS, DraftRunner, Row

log = logging.getLogger(__name__)

_LONG_LOOKUP = 5  # an n-gram match that earns so many tokens is as good as the draft model, and is free
_LIKELY_TO_COME = 8  # a sequence is expected to go on for this many tokens, and for as many again as it has made


class _Draft:
    """A sequence as the draft model has it."""

    def __init__(self, sequence: TokenSequence, table: BlockTable, acceptance: Acceptance) -> None:
        query = sequence.query
        self.sequence, self.table, self.acceptance = sequence, table, acceptance
        self.computed = 0  # of the sequence's own tokens
        self.tokens: list[int] = []  # drafted after those; all but the last are in the cache
        self.confidences: list[float] = []
        self.chance = 1.0  # that all of `tokens` are accepted
        self.most = 0
        self._query = Query(query.prompt, query.max_tokens, query.sampling, Scoring(), query.min_tokens, query.stop_ids)
        self._history = TokenHistory()

    def compare(self) -> None:
        """Learn from the tokens that the sequence has gained, and keep the keys of those that were drafted."""
        actual, right = self.sequence.tokens[self.computed : self.computed + len(self.tokens)], 0
        for token, confidence, wanted in zip(self.tokens, self.confidences, actual, strict=False):
            self.acceptance.record(confidence, token == wanted)
            if token != wanted:
                break
            right += 1
        self.computed = min(self.computed + min(right, max(0, len(self.tokens) - 1)), len(self.sequence.tokens) - 1)
        self.tokens, self.confidences, self.chance = [], [], 1.0

    def match_prefix(self) -> None:
        first, stop = self.computed // BLOCK_TOKENS, (len(self.sequence.tokens) - 1) // BLOCK_TOKENS
        if first < stop and (end := self.table.find_prefix(first, stop, lambda _: True)[0]) > first:
            self.table.take_prefix(first, end)
            self.computed = end * BLOCK_TOKENS

    def advance(self, stop: int) -> Row:
        """A row of the sequence's own tokens, which samples if it reaches their end."""
        self.table.slide(start := self.computed)
        self.computed = stop
        self.table.cache(stop)
        return self._row(self.sequence.tokens, start, stop)

    def next_row(self) -> Row:
        if not self.tokens:
            return self.advance(len(self.sequence.tokens))
        tokens = self.sequence.tokens + self.tokens
        return self._row(tokens, len(tokens) - 1, len(tokens))

    def add(self, token: int, confidence: float) -> None:
        self.tokens.append(token)
        self.confidences.append(confidence)
        self.chance *= self.acceptance.chance(confidence)

    def _row(self, tokens: list[int], start: int, stop: int) -> Row:
        ticket, samples = self.sequence.ticket, stop == len(tokens)
        return Row(ticket, self._query, tokens, start, stop, self.table.blocks, int(samples), samples, 0, self._history)


@dataclass
class _Round:
    """A step that has been proposed for. It has ended when one of its sequences is next proposed for."""

    rows: dict[TokenSequence, tuple[int, list[int]]] = field(default_factory=dict)  # each one's length and draft tokens
    drafting: float = 0  # seconds
    started: float = 0
    overlaps: bool = False  # the step before it was still in flight
    is_open: bool = True


class DraftProposer(PromptLookup):
    """It falls back on the n-gram lookup wherever the draft model does not pay."""

    def __init__(self, runner: DraftRunner, draft_budget: int, prefix_cache: bool) -> None:
        self._runner, self._most_rows, self._prefix_cache = runner, draft_budget // 2, prefix_cache
        self._pool = BlockPool(runner.cache_blocks)
        self._longest = min(runner.context_length, runner.cache_blocks // len(runner.windows) * BLOCK_TOKENS)
        self._payoff = Payoff()
        self._acceptance = {is_greedy: Acceptance() for is_greedy in (False, True)}
        self._drafts: dict[TokenSequence, _Draft] = {}
        self._rounds: dict[TokenSequence, _Round] = {}  # each sequence's last
        self._rows = 1

    def propose(self, sequences: Sequence[TokenSequence], budget: int) -> None:
        now = perf_counter()
        for sequence in sequences:
            if (last := self._rounds.pop(sequence, None)) and last.is_open:
                self._settle(last, sequence, now)
        super().propose(sequences, budget)
        if not 0 < len(sequences) <= min(self._most_rows, budget):
            return
        self._rows, drafting = len(sequences), 0.0
        if self._payoff.should_draft(self._rows):
            try:
                drafting = self._draft(sequences, budget)
            except Exception:
                log.exception("the draft model has failed, and is not used again")
                self._most_rows = 0
        rows = {it: (it.length, it.drafts) for it in sequences}
        round = _Round(rows, drafting, perf_counter(), any(map(_overlaps, sequences)))
        self._rounds.update(dict.fromkeys(sequences, round))

    def is_likely_to_propose(self, sequence: TokenSequence, running: int) -> bool:
        would_draft = running <= self._most_rows and self._payoff.should_draft(running)
        return (would_draft and self._is_worth_reading(sequence)) or super().is_likely_to_propose(sequence, running)

    def forget(self, sequence: TokenSequence) -> None:
        self._rounds.pop(sequence, None)
        if draft := self._drafts.pop(sequence, None):
            draft.table.release()

    def blocks_add_up(self) -> bool:
        return self._pool.accounts_for([block for it in self._drafts.values() for block in it.table.held()])

    def _settle(self, round: _Round, witness: TokenSequence, now: float) -> None:
        """The time since the round began is its step's, unless `witness` has been in another step meanwhile,
        or the number of steps in flight has changed."""
        round.is_open, rows, seconds = False, len(round.rows), now - round.started
        gained = {it: 1 + _common(it.tokens[length:], drafts) for it, (length, drafts) in round.rows.items()}
        drafted = sum(len(drafts) for _, drafts in round.rows.values())
        is_timed = witness.length == round.rows[witness][0] + gained[witness] and _overlaps(witness) == round.overlaps
        if round.drafting:
            mean = sum(gained.values()) / rows
            self._payoff.record_step(rows, drafted, mean, round.drafting, seconds if is_timed else None)
        elif is_timed and not drafted:
            self._payoff.record_plain(rows, seconds)

    def _draft(self, sequences: Sequence[TokenSequence], budget: int) -> float:
        """Returns the seconds that the draft model took, without those for catching up."""
        wanting = [it for it in sequences if len(it.drafts) < _LONG_LOOKUP and it.room_for_drafts > 0]
        drafts = [draft for it in wanting if (draft := self._prepare(it, sequences))]
        budget -= sum(len(it.drafts) for it in sequences) - sum(len(draft.sequence.drafts) for draft in drafts)
        if not (drafts := drafts[:budget]):
            return 0
        for draft in drafts:
            self._catch_up(draft)
        started = perf_counter()
        counts, runs = self._run_ahead(drafts, budget)
        for draft, count in counts.items():
            draft.sequence.take_drafts(draft.tokens[: min(count, draft.sequence.room_for_drafts)])
        self._payoff.record_drafting(self._rows, runs, seconds := perf_counter() - started)
        return seconds

    def _prepare(self, sequence: TokenSequence, step: Sequence[TokenSequence]) -> _Draft | None:
        """With blocks for all that it may draft, or None if the draft model should leave the sequence alone."""
        if not (draft := self._drafts.get(sequence)):
            table = BlockTable(self._pool, self._runner.windows, sequence.block_hash)
            acceptance = self._acceptance[sequence.query.sampling.temperature == 0]
            draft = self._drafts[sequence] = _Draft(sequence, table, acceptance)
        draft.compare()
        if self._prefix_cache:
            draft.match_prefix()
        if not self._is_worth_reading(sequence):
            return None
        draft.most = min(sequence.room_for_drafts, 2 * self._most_rows, self._longest - len(sequence.tokens))
        length = len(sequence.tokens) + draft.most
        if draft.table.missing(length) > self._pool.free:
            for other in [it for it in self._drafts if it not in step]:
                self._drafts.pop(other).table.release()
        if draft.table.missing(length) > self._pool.free:
            return None
        draft.table.grow(length)
        return draft

    def _is_worth_reading(self, sequence: TokenSequence) -> bool:
        length, draft = len(sequence.tokens), self._drafts.get(sequence)
        unread = length - (draft.computed + len(draft.tokens) if draft else 0)
        to_come = min(sequence.max_length - length, _LIKELY_TO_COME + length - len(sequence.query.prompt))
        return length < self._longest and self._payoff.should_read(unread, to_come, self._rows)

    def _catch_up(self, draft: _Draft) -> None:
        """Compute all of a sequence's tokens but the last, unless they are few enough to go with that one."""
        end, started = len(draft.sequence.tokens) - 1, perf_counter()
        if end - draft.computed > self._most_rows:
            while draft.computed < end:
                self._runner.run([draft.advance(min(end, draft.computed + self._runner.step_tokens))])
            self._payoff.record_reading(self._rows, perf_counter() - started)

    def _run_ahead(self, drafts: list[_Draft], budget: int) -> tuple[dict[_Draft, int], int]:
        """How many of each one's tokens are worth verifying, and how often the draft model ran."""
        counts, runs, payoff = dict.fromkeys(drafts, 0), 0, self._payoff
        while drafts:
            outputs, going_on, runs = self._runner.run([it.next_row() for it in drafts]), [], runs + 1
            for draft, output in zip(drafts, outputs, strict=True):
                if output.token is None:  # its logits are not finite
                    continue
                draft.add(output.token, math.exp(output.logprobs[0]))
                if payoff.should_verify(draft.chance, self._rows):
                    counts[draft], budget = len(draft.tokens), budget - 1
                    if len(draft.tokens) < draft.most and output.token not in draft.sequence.query.stop_ids:
                        going_on.append(draft)
            drafts = sorted(going_on, key=lambda it: -it.chance)[:budget]
            if not payoff.should_go_on([it.chance * it.acceptance.chance() for it in drafts], self._rows):
                break
        return counts, runs


def _overlaps(sequence: TokenSequence) -> bool:
    return sequence.length > len(sequence.tokens)


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of their common beginning."""
    pairs = zip(first, second, strict=False)
    return next((n for n, (one, other) in enumerate(pairs) if one != other), min(len(first), len(second)))
