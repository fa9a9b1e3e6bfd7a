"""The free blocks of the KV cache."""


class BlockPool:
    """Hands out used blocks before fresh ones, so that memory is touched only as the load needs it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._untouched = 0  # no block from this one on has been used
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.size - self._untouched + len(self._returned)

    def take(self, count: int) -> list[int]:
        """The caller has checked that `count` are free."""
        blocks = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        fresh = range(self._untouched, self._untouched + count - len(blocks))
        self._untouched = fresh.stop
        return [*blocks, *fresh]

    def give_back(self, blocks: list[int]) -> None:
        self._returned += reversed(blocks)

    def accounts_for(self, held: list[int]) -> bool:
        """The invariant: each block is free or held, and only once."""
        return self._untouched <= self.size and sorted(held + self._returned) == list(range(self._untouched))
