"""A query as the scheduler sees it: known tokens, computed tokens, and the blocks that hold those."""

import hashlib
from array import array
from dataclasses import dataclass, field

from nemo_inference.engine.blocks import BlockPool
from nemo_inference.engine.ngram import NgramProposer
from nemo_inference.query import Finish, Query, Ticket
from nemo_inference.step import BLOCK_TOKENS, Row, blocks_for


@dataclass(slots=True, eq=False)
class TokenSequence:
    ticket: Ticket
    query: Query
    tokens: list[int]
    next_logit: int  # the first position whose logits are still needed; preemption keeps it
    last_length: int  # at which it ends, if nothing stops it before
    computed: int = 0  # tokens whose keys and values are in the cache
    blocks: list[int] = field(default_factory=list)  # replaced and never changed, since rows keep it
    named: int = 0  # leading blocks that have been offered for sharing, or borrowed
    borrowed: list[int] = field(default_factory=list)  # the indices of those that another computed
    may_borrow: bool = True
    drafts: list[int] = field(default_factory=list)  # that the step in flight checks
    proposer: NgramProposer = field(default_factory=NgramProposer)
    _first_hits: int | None = None  # blocks borrowed before it was preempted; later ones may be its own work
    _names: list[bytes] = field(default_factory=list)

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

    @property
    def cached_tokens(self) -> int:
        return BLOCK_TOKENS * (len(self.borrowed) if self._first_hits is None else self._first_hits) * self.may_borrow

    def advance(self, budget: int) -> Row:
        start, length = self.computed, self.length
        self.computed = stop = min(length, start + budget)
        logits = max(0, stop - self.next_logit)
        self.next_logit += logits
        tokens, drafts = self.tokens + self.drafts if self.drafts else self.tokens, len(self.drafts)
        return Row(
            self.ticket,
            self.query,
            tokens,
            start,
            stop + drafts,
            self.blocks,
            logits + drafts,
            stop == length,
            drafts,
        )

    def rewind(self, row: Row) -> None:
        self.computed = min(self.computed, row.start)
        self.named = min(self.named, self.computed // BLOCK_TOKENS)
        self.next_logit -= row.logits - row.drafts
        self.drafts = []

    def guess(self, pool: BlockPool, most: int) -> None:
        """For its next row, which is one token otherwise. A grammar's state cannot run ahead."""
        if self.query.allowed or self.length > len(self.tokens):
            return
        room = (len(self.blocks) + bool(pool.free)) * BLOCK_TOKENS
        self.drafts = self.proposer.guess(self.tokens, min(most, min(room, self.last_length - 1) - self.length))
        if blocks_for(self.length + len(self.drafts)) > len(self.blocks):
            self.blocks = self.blocks + pool.take(1)

    def accept(self, token: int) -> bool:
        """Returns whether it had been guessed, so that the step's next token for it is good too."""
        self.tokens.append(token)
        was_guessed = self.drafts[:1] == [token]
        self.drafts = self.drafts[1:] if was_guessed else []
        self.computed += was_guessed
        self.next_logit += was_guessed
        return was_guessed

    def finish(self) -> Finish | None:
        if self.tokens[-1] in self.query.stop_ids or any(rule(self.tokens) for rule in self.query.stop_rules):
            return Finish.STOP
        return Finish.LENGTH if len(self.tokens) >= self.last_length else None

    def borrow(self, pool: BlockPool) -> None:
        """Skip the blocks that another has computed, up to the first position whose logits are needed."""
        first, found = self.computed // BLOCK_TOKENS, []
        for index in range(first, min(self.next_logit, len(self.tokens)) // BLOCK_TOKENS):
            if not self.may_borrow or (block := pool.share(self._name(index))) is None:
                break
            found.append(block)
        if found:
            self.named = end = first + len(found)
            pool.give_back(self.blocks[first:end])
            self.blocks = self.blocks[:first] + found + self.blocks[end:]
            self.borrowed += range(first, end)
            self.computed = end * BLOCK_TOKENS

    def lend(self, pool: BlockPool) -> None:
        """Name the blocks that are full. Those that a step is yet to fill count, because steps run in order,
        and each writes all its keys before it reads any."""
        while (self.named + 1) * BLOCK_TOKENS <= min(self.computed, len(self.tokens)):
            pool.name(self.blocks[self.named], self._name(self.named))
            self.named += 1

    def release(self, pool: BlockPool) -> None:
        if self._first_hits is None and self.computed > BLOCK_TOKENS * len(self.borrowed):
            self._first_hits = len(self.borrowed)
        pool.give_back(self.blocks)
        self.blocks, self.borrowed, self.drafts, self.computed, self.named = [], [], [], 0, 0

    def _name(self, index: int) -> bytes:
        """A digest of all that a block's keys and values depend on, and of who may share it."""
        while (count := len(self._names)) <= index:
            start, stop = count * BLOCK_TOKENS, (count + 1) * BLOCK_TOKENS
            before = self._names[-1] if count else hashlib.sha256(self.query.owner.tenant.encode()).digest()
            digest = hashlib.sha256(before + array("i", self.tokens[start:stop]).tobytes())
            for image in self.query.images:
                if start <= image.start < stop:
                    digest.update(b"%d,%d," % (image.start, len(image.digest)) + image.digest)
            self._names.append(digest.digest())
        return self._names[index]
