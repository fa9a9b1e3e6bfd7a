"""A query as the scheduler sees it: known tokens, computed tokens, and the blocks and state that hold those."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from nemo_inference.engine.block_table import BlockTable
from nemo_inference.engine.blocks import BlockPool
from nemo_inference.engine.ngram import NgramProposer
from nemo_inference.engine.states import SequenceState, StatePool
from nemo_inference.history import TokenHistory
from nemo_inference.query import Finish, Query, Ticket
from nemo_inference.step import BLOCK_TOKENS, Row


@dataclass(slots=True, eq=False)
class TokenSequence:
    ticket: Ticket
    query: Query
    tokens: list[int]
    next_logit: int  # the first position whose logits are still needed; preemption keeps it
    max_length: int  # the length at which it ends, if nothing stops it before
    computed: int = 0  # tokens whose keys and values are in the cache
    table: BlockTable = field(init=False)
    state: SequenceState | None = None  # if the model has recurrent layers
    failed_at: int = 0  # the end of its last row that was taken back, if it then had to start again
    prefix_hits: list[int] = field(default_factory=list)  # the indices of the blocks that were prefix hits
    reads_cache: bool = True  # False in a NaN retry
    drafts: list[int] = field(default_factory=list)  # the draft tokens that the step in flight verifies
    lookup: NgramProposer = field(default_factory=NgramProposer)
    history: TokenHistory = field(default_factory=TokenHistory)
    block_hash: "_BlockHashes" = field(init=False)
    _first_hits: int | None = None  # prefix hits before its first preemption; later ones may be its own blocks

    def attach(self, pool: BlockPool, windows: Sequence[int], states: StatePool | None, prefix_cache: bool) -> None:
        self.block_hash = _BlockHashes(self.query, self.tokens)
        self.table = BlockTable(pool, windows, self.block_hash)
        self.state = SequenceState(states, self.tokens, self.block_hash, prefix_cache) if states else None

    @property
    def length(self) -> int:
        """Including the token that a step in flight is sampling."""
        known = len(self.tokens)
        return known if known > self.next_logit else self.next_logit + 1

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.query.prompt)

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def needs_step(self) -> bool:
        return self.length < self.max_length

    @property
    def missing_blocks(self) -> int:
        return self.table.missing(length) if (length := self.length) < self.max_length else 0

    @property
    def cached_tokens(self) -> int:
        return (
            BLOCK_TOKENS * (len(self.prefix_hits) if self._first_hits is None else self._first_hits) * self.reads_cache
        )

    def advance(self, budget: int) -> Row:
        start, length = self.computed, self.length
        self.computed = stop = min(length, start + budget)
        logits = max(0, stop - self.next_logit)
        self.next_logit += logits
        tokens, drafts = self.tokens + self.drafts if self.drafts else self.tokens, len(self.drafts)
        samples, stop, logits = stop == length, stop + drafts, logits + drafts
        self.table.slide(start)
        blocks, state = self.table.blocks, self.state.advance(start, stop) if self.state else None
        return Row(self.ticket, self.query, tokens, start, stop, blocks, logits, samples, drafts, self.history, state)

    def rewind(self, row: Row) -> None:
        self.computed = min(self.computed, row.start)
        self.table.hashed = min(self.table.hashed, self.computed // BLOCK_TOKENS)
        self.next_logit -= row.logits - row.drafts
        self.drafts = []
        if self.state or not self.table.sees_all_for(self.computed):
            self.failed_at = max(self.failed_at, row.stop - row.drafts)
            self.release()

    @property
    def room_for_drafts(self) -> int:
        """The most draft tokens that its next row can take. None under a grammar, whose state cannot run ahead."""
        if self.query.grammar or self.length > len(self.tokens):
            return 0
        return min(self.table.room(), self.max_length - 1) - self.length

    @property
    def may_draft_soon(self) -> bool:
        """Whether it can take draft tokens once the step in flight has given its token."""
        return self.needs_step and self.length > len(self.tokens) and not self.query.grammar

    def take_drafts(self, tokens: list[int]) -> None:
        self.drafts = tokens
        if tokens:
            self.table.grow(self.length + len(tokens))

    def accept(self, token: int) -> bool:
        """Returns whether it is the next draft token, so that the step's next output is valid too."""
        self.tokens.append(token)
        matches = self.drafts[:1] == [token]
        self.drafts = self.drafts[1:] if matches else []
        self.computed += matches
        self.next_logit += matches
        return matches

    def finish(self) -> Finish | None:
        rules = self.query.stop_rules
        if self.tokens[-1] in self.query.stop_ids or (rules and any(rule(self.tokens) for rule in rules)):
            return Finish.STOP
        return Finish.LENGTH if len(self.tokens) >= self.max_length else None

    def match_prefix(self) -> None:
        """Take cached blocks instead of computing them, up to the first position whose logits are needed."""
        first, stop = self.computed // BLOCK_TOKENS, min(self.next_logit, len(self.tokens)) // BLOCK_TOKENS
        if not self.reads_cache or first >= stop:
            return
        end, reach = self.table.find_prefix(first, stop, self.state.has_snapshot if self.state else lambda _: True)
        if self.state and reach > end:
            self.state.junction = reach * BLOCK_TOKENS
        if end > first:
            self.table.take_prefix(first, end)
            if self.state:
                self.state.take_snapshot(end)
            self.prefix_hits += range(first, end)
            self.computed = end * BLOCK_TOKENS

    def cache_full_blocks(self) -> None:
        """Put the full blocks in the prefix cache. Those that a planned step is yet to fill count, because steps run
        in order, and each writes all its keys before it reads any."""
        self.table.cache(min(self.computed, len(self.tokens)))

    def release(self) -> None:
        if self._first_hits is None and self.computed > BLOCK_TOKENS * len(self.prefix_hits):
            self._first_hits = len(self.prefix_hits)
        self.table.release()
        if self.state:
            self.state.release()
        self.prefix_hits, self.drafts, self.computed = [], [], 0


class _BlockHashes:
    """A block's hash covers all that its keys and values depend on, and the tenant that may share it."""

    def __init__(self, query: Query, tokens: list[int]) -> None:
        self._query, self._tokens = query, tokens
        self._hashes: list[bytes] = []

    def __call__(self, index: int) -> bytes:
        while (count := len(self._hashes)) <= index:
            start, stop = count * BLOCK_TOKENS, (count + 1) * BLOCK_TOKENS
            before = self._hashes[-1] if count else _root_hash(self._query)
            digest = hashlib.sha256(before + array("i", self._tokens[start:stop]).tobytes())
            for image in self._query.images:
                if start <= image.start < stop:
                    digest.update(b"%d,%d," % (image.start, len(image.digest)) + image.digest)
            self._hashes.append(digest.digest())
        return self._hashes[index]


def _root_hash(query: Query) -> bytes:
    texts = query.owner.tenant, query.cache_salt, query.adapter
    return hashlib.sha256(b"".join(hashlib.sha256(text.encode()).digest() for text in texts)).digest()
