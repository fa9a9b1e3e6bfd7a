"""The blocks of the paged KV cache: their reference counts, and the prefix cache that finds them by hash."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A full block may be cached under its hash, and stays cached while it is free. Allocation takes uncached free
    blocks first, then those never used, and then evicts the least recently used cached block."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts: list[int] = []  # the blocks past its end have never been used
        self._uncached: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free and cached, the least recently used first
        self._hashes: dict[int, bytes] = {}
        self._by_hash: dict[bytes, int] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._ref_counts) + len(self._uncached) + len(self._evictable)

    def allocate(self, count: int) -> list[int]:
        """The caller has checked that `count` are free."""
        return [self._allocate_one() for _ in range(count)]

    def is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self._by_hash

    def acquire_cached(self, block_hash: bytes) -> int:
        """A prefix hit: a reference to the block that is cached under this hash."""
        self._ref_counts[block := self._by_hash[block_hash]] += 1
        self._evictable.pop(block, None)
        return block

    def is_unshared(self, block: int) -> bool:
        return self._ref_counts[block] == 1

    def freed_by(self, blocks: Iterable[int]) -> int:
        """How many blocks would be free that are not now, if these references were released."""
        return sum(self._ref_counts[block] == count for block, count in Counter(blocks).items())

    def release(self, blocks: Sequence[int]) -> None:
        """A sequence's last block is evicted first, because it is of no use without those before it."""
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hashes:
                self._evictable[block] = None
            else:
                self._uncached.append(block)

    def cache(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._by_hash:
            self._by_hash[block_hash], self._hashes[block] = block, block_hash

    def evict(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block_hash := self._hashes.pop(block, None):
                del self._by_hash[block_hash]
            if block in self._evictable:
                del self._evictable[block]
                self._uncached.append(block)

    def evict_hash(self, block_hash: bytes) -> None:
        """Unless a sequence holds its block."""
        if (block := self._by_hash.get(block_hash, -1)) in self._evictable:
            self.evict([block])

    def accounts_for(self, held: list[int]) -> bool:
        """The invariant: each block is held as often as counted or is free once, and only cached ones are shared."""
        counts = Counter(held)
        return (
            len(self._ref_counts) <= self.size
            and sorted([*counts, *self._uncached, *self._evictable]) == list(range(len(self._ref_counts)))
            and all(self._ref_counts[block] == count for block, count in counts.items())
            and all(block in self._hashes for block in [*self._evictable, *(it for it in counts if counts[it] > 1)])
            and self._by_hash == {block_hash: block for block, block_hash in self._hashes.items()}
        )

    def _allocate_one(self) -> int:
        if not self._uncached and len(self._ref_counts) < self.size:
            self._ref_counts.append(1)
            return len(self._ref_counts) - 1
        if not self._uncached:
            self.evict([next(iter(self._evictable))])
        self._ref_counts[block := self._uncached.pop()] = 1
        return block
