"""One sequence's blocks of the KV cache.

The model's attention layers form cache groups, each with one window, and a block holds one group's keys and values.
A group with a sliding window gives back the blocks that it no longer sees.
"""

from collections.abc import Callable, Iterator, Sequence

from nemo_inference.engine.blocks import BlockPool
from nemo_inference.step import BLOCK_TOKENS, blocks_for


class BlockTable:
    """Its indices count BLOCK_TOKENS positions. `block_hash` gives the hash of the tokens up to the end of one."""

    def __init__(self, pool: BlockPool, windows: Sequence[int], block_hash: Callable[[int], bytes]) -> None:
        self.blocks: list[int] = []  # as in `Row`; replaced and never changed, since rows keep it
        self.hashed = 0  # leading indices that it has put in the prefix cache, or found there
        self._pool, self._windows, self._block_hash = pool, windows, block_hash
        self._groups = len(windows)
        self._first = [0] * self._groups  # each group's entries before this index are stale, and are never read
        self._sliding = [group for group, window in enumerate(windows) if window]

    def missing(self, length: int) -> int:
        """The blocks that it lacks for so many tokens."""
        return max(0, blocks_for(length) * self._groups - len(self.blocks))

    def room(self) -> int:
        """The tokens that fit, if it takes one more index from the free blocks."""
        return (len(self.blocks) // self._groups + (self._pool.free >= self._groups)) * BLOCK_TOKENS

    def grow(self, length: int) -> None:
        if missing := self.missing(length):
            self.blocks = self.blocks + self._pool.allocate(missing)

    def held(self, indices: Sequence[int] | None = None) -> Iterator[int]:
        for index in range(len(self.blocks) // self._groups) if indices is None else indices:
            yield from (self.blocks[index * self._groups + n] for n, first in enumerate(self._first) if index >= first)

    def sees_all_for(self, position: int) -> bool:
        """Whether it still has every block that the token at `position` attends to."""
        return all(self._first[group] <= self._first_seen(group, position) for group in self._sliding)

    def slide(self, position: int) -> None:
        """Give back the blocks that no token from `position` on attends to. They stay in the prefix cache."""
        for group in self._sliding:
            self._release_before(group, self._first_seen(group, position))

    def find_prefix(self, first: int, stop: int, has_state: Callable[[int], bool]) -> tuple[int, int]:
        """With the indices before `first` computed: the furthest index up to `stop` from which the prefix cache lets
        the sequence go on, and how far the blocks alone would let it."""
        best = reach = first
        last_miss = [-1] * self._groups
        for index in range(first, stop):
            for group, window in enumerate(self._windows):
                if not self._pool.is_cached(self._key(index, group)):
                    if not window:
                        return best, reach
                    last_miss[group] = index
            if all(last_miss[group] < self._first_seen(group, (index + 1) * BLOCK_TOKENS) for group in self._sliding):
                reach = index + 1
                best = reach if has_state(reach) else best
        return best, reach

    def take_prefix(self, first: int, end: int) -> None:
        """Use cached blocks for the indices from `first` to `end`, which `find_prefix` gave."""
        groups = self._groups
        blocks = self.blocks + [0] * (end * groups - len(self.blocks))
        for group in range(groups):
            self._release_before(group, seen := self._first_seen(group, end * BLOCK_TOKENS))
            places = slice(max(first, seen) * groups + group, end * groups, groups)
            blocks[places] = [self._pool.acquire_cached(self._key(n, group)) for n in range(max(first, seen), end)]
            self._pool.release(self.blocks[places])
        self.blocks, self.hashed = blocks, end

    def cache(self, length: int) -> None:
        """Put the full blocks of the first `length` tokens in the prefix cache."""
        while ((index := self.hashed) + 1) * BLOCK_TOKENS <= length:
            for group, first in enumerate(self._first):
                if index >= first:
                    self._pool.cache(self.blocks[index * self._groups + group], self._key(index, group))
            self.hashed += 1

    def release(self) -> None:
        self._pool.release(list(self.held()) if self._sliding else self.blocks)
        self.blocks, self.hashed, self._first = [], 0, [0] * self._groups

    def _first_seen(self, group: int, position: int) -> int:
        window = self._windows[group]
        return max(0, position + 1 - window) // BLOCK_TOKENS if window else 0

    def _release_before(self, group: int, index: int) -> None:
        if index > (first := self._first[group]):
            unseen = self.blocks[first * self._groups + group : index * self._groups : self._groups]
            self._pool.release(unseen[::-1])  # so that the earliest is evicted first
            self._first[group] = index

    def _key(self, index: int, group: int) -> bytes:
        return self._block_hash(index) + bytes([group])
