"""A query as the scheduler sees it: known tokens, computed tokens, and the blocks that hold those."""

import hashlib
from array import array
from dataclasses import dataclass, field

from nemo_inference.engine.blocks import BlockPool
from nemo_inference.engine.ngram import NgramProposer
from nemo_inference.history import TokenHistory
from nemo_inference.query import Finish, Query, Ticket
from nemo_inference.step import BLOCK_TOKENS, Row, blocks_for


@dataclass(slots=True, eq=False)
class TokenSequence:
    ticket: Ticket
    query: Query
    tokens: list[int]
    next_logit: int  # the first position whose logits are still needed; preemption keeps it
    max_length: int  # the length at which it ends, if nothing stops it before
    computed: int = 0  # tokens whose keys and values are in the cache
    blocks: list[int] = field(default_factory=list)  # replaced and never changed, since rows keep it
    hashed_blocks: int = 0  # leading blocks that it has put in the prefix cache, or found there
    prefix_hits: list[int] = field(default_factory=list)  # the indices of the blocks that were prefix hits
    reads_cache: bool = True  # False in a NaN retry
    drafts: list[int] = field(default_factory=list)  # the draft tokens that the step in flight verifies
    proposer: NgramProposer = field(default_factory=NgramProposer)
    history: TokenHistory = field(default_factory=TokenHistory)
    _first_hits: int | None = None  # prefix hits before its first preemption; later ones may be its own blocks
    _block_hashes: list[bytes] = field(default_factory=list)

    @property
    def length(self) -> int:
        """Including the token that a step in flight is sampling."""
        return max(len(self.tokens), self.next_logit + 1)

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def needs_step(self) -> bool:
        return self.length < self.max_length

    @property
    def missing_blocks(self) -> int:
        return max(0, blocks_for(self.length) - len(self.blocks)) if self.needs_step else 0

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
        return Row(self.ticket, self.query, tokens, start, stop, self.blocks, logits, samples, drafts, self.history)

    def rewind(self, row: Row) -> None:
        self.computed = min(self.computed, row.start)
        self.hashed_blocks = min(self.hashed_blocks, self.computed // BLOCK_TOKENS)
        self.next_logit -= row.logits - row.drafts
        self.drafts = []

    def propose_drafts(self, pool: BlockPool, most: int) -> None:
        """Add draft tokens to its next decode row. Not under a grammar, whose state cannot run ahead."""
        if self.query.grammar or self.length > len(self.tokens):
            return
        room = (len(self.blocks) + bool(pool.free)) * BLOCK_TOKENS
        self.drafts = self.proposer.propose(self.tokens, min(most, min(room, self.max_length - 1) - self.length))
        if blocks_for(self.length + len(self.drafts)) > len(self.blocks):
            self.blocks = self.blocks + pool.allocate(1)

    def may_draft_soon(self) -> bool:
        """Whether it is likely to have draft tokens, once the step in flight has given its token."""
        is_sampling = self.needs_step and self.length > len(self.tokens)
        return is_sampling and not self.query.grammar and self.proposer.finds_match(self.tokens)

    def accept(self, token: int) -> bool:
        """Returns whether it is the next draft token, so that the step's next output is valid too."""
        self.tokens.append(token)
        matches = self.drafts[:1] == [token]
        self.drafts = self.drafts[1:] if matches else []
        self.computed += matches
        self.next_logit += matches
        return matches

    def finish(self) -> Finish | None:
        if self.tokens[-1] in self.query.stop_ids or any(rule(self.tokens) for rule in self.query.stop_rules):
            return Finish.STOP
        return Finish.LENGTH if len(self.tokens) >= self.max_length else None

    def match_prefix(self, pool: BlockPool) -> None:
        """Take cached blocks instead of computing them, up to the first position whose logits are needed."""
        first, found = self.computed // BLOCK_TOKENS, []
        for index in range(first, min(self.next_logit, len(self.tokens)) // BLOCK_TOKENS):
            if not self.reads_cache or (block := pool.acquire_cached(self._block_hash(index))) is None:
                break
            found.append(block)
        if found:
            self.hashed_blocks = end = first + len(found)
            pool.release(self.blocks[first:end])
            self.blocks = self.blocks[:first] + found + self.blocks[end:]
            self.prefix_hits += range(first, end)
            self.computed = end * BLOCK_TOKENS

    def cache_full_blocks(self, pool: BlockPool) -> None:
        """Put the full blocks in the prefix cache. Those that a planned step is yet to fill count, because steps run
        in order, and each writes all its keys before it reads any."""
        while (self.hashed_blocks + 1) * BLOCK_TOKENS <= min(self.computed, len(self.tokens)):
            pool.cache(self.blocks[self.hashed_blocks], self._block_hash(self.hashed_blocks))
            self.hashed_blocks += 1

    def release(self, pool: BlockPool) -> None:
        if self._first_hits is None and self.computed > BLOCK_TOKENS * len(self.prefix_hits):
            self._first_hits = len(self.prefix_hits)
        pool.release(self.blocks)
        self.blocks, self.prefix_hits, self.drafts, self.computed, self.hashed_blocks = [], [], [], 0, 0

    def _block_hash(self, index: int) -> bytes:
        """A hash of all that a block's keys and values depend on, and of the tenant that may share it."""
        while (count := len(self._block_hashes)) <= index:
            start, stop = count * BLOCK_TOKENS, (count + 1) * BLOCK_TOKENS
            before = self._block_hashes[-1] if count else _root_hash(self.query)
            digest = hashlib.sha256(before + array("i", self.tokens[start:stop]).tobytes())
            for image in self.query.images:
                if start <= image.start < stop:
                    digest.update(b"%d,%d," % (image.start, len(image.digest)) + image.digest)
            self._block_hashes.append(digest.digest())
        return self._block_hashes[index]


def _root_hash(query: Query) -> bytes:
    tenant, salt = (hashlib.sha256(text.encode()).digest() for text in (query.owner.tenant, query.cache_salt))
    return hashlib.sha256(tenant + salt).digest()
