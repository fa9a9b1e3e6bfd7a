"""The states of a model's recurrent layers: one slot for each running sequence, and snapshots for the prefix cache.

A step changes a sequence's state in place, so it cannot be taken back. The sequence then starts again from a snapshot.
"""

from collections.abc import Callable

from nemo_inference.engine.blocks import BlockPool
from nemo_inference.step import BLOCK_TOKENS, NO_STATE, StateSlots

BlockHash = Callable[[int], bytes]


class StatePool(BlockPool):
    """A snapshot is a free slot that is cached under the hash of the block that it follows. A step's rows run at
    once, so the snapshots that one reads or writes are held until the next step is planned."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.in_step: list[int] = []
        self._written: list[tuple[int, Callable[[], bytes | None]]] = []

    def hold_for_step(self, slot: int, block_hash: Callable[[], bytes | None] | None = None) -> None:
        """With `block_hash`, the step writes a snapshot there. It gives None if the snapshot is not to be kept."""
        self.in_step.append(slot)
        if block_hash:
            self._written.append((slot, block_hash))

    def end_step(self, is_valid: bool = True) -> None:
        for slot, block_hash in self._written:
            if is_valid and (found := block_hash()):
                self.cache(slot, found)
        self.release(self.in_step)
        self.in_step, self._written = [], []


class SequenceState:
    """A sequence leaves snapshots at the last block boundary of its prompt, where its prompt parts from a cached one,
    and at the last boundary that it has computed. `tokens` are its known tokens, which the caller appends to."""

    def __init__(self, pool: StatePool, tokens: list[int], block_hash: BlockHash, leaves_snapshots: bool) -> None:
        self.slot = NO_STATE
        self.hit = NO_STATE  # the snapshot from which its next row starts
        self.junction = 0  # the position to which another sequence's blocks match its own
        self._pool, self._tokens, self._block_hash, self._leaves_snapshots = pool, tokens, block_hash, leaves_snapshots
        self._prompt_end = (len(tokens) - 1) // BLOCK_TOKENS * BLOCK_TOKENS
        self._hashes: list[bytes] = []  # of the snapshots that it has read or written
        self._latest: bytes | None = None  # a snapshot that its next one replaces

    def held(self) -> list[int]:
        return [slot for slot in (self.slot, self.hit) if slot != NO_STATE]

    def has_snapshot(self, index: int) -> bool:
        return self._pool.is_cached(self._block_hash(index - 1))

    def take_snapshot(self, index: int) -> None:
        hit = self._pool.acquire_cached(block_hash := self._block_hash(index - 1))
        self._pool.release([self.hit] * (self.hit != NO_STATE))
        self.hit = hit
        self._hashes.append(block_hash)

    def take_slot(self) -> None:
        if self.slot == NO_STATE:
            [self.slot] = self._pool.allocate(1)

    def advance(self, start: int, stop: int) -> StateSlots:
        source = self.hit if self.hit != NO_STATE else self.slot if start else NO_STATE
        if self.hit != NO_STATE:
            self._pool.hold_for_step(self.hit)
            self.hit = NO_STATE
        lasting = [at for at in (self.junction, self._prompt_end) if start < at <= stop]
        at = lasting[0] if lasting else stop // BLOCK_TOKENS * BLOCK_TOKENS
        if at <= start or not (self._leaves_snapshots and self._pool.free):
            return StateSlots(source, self.slot)
        if self._latest:
            self._pool.evict_hash(self._latest)
        self._latest, [snapshot] = None, self._pool.allocate(1)
        self._pool.hold_for_step(snapshot, lambda: self._name_snapshot(at, bool(lasting)))
        return StateSlots(source, self.slot, snapshot, at)

    def evict_snapshots(self) -> None:
        """After logits that are not finite, whose cause may be in any of them."""
        self._leaves_snapshots = False
        for block_hash in self._hashes:
            self._pool.evict_hash(block_hash)

    def release(self) -> None:
        self._pool.release(self.held())
        self.slot = self.hit = NO_STATE

    def _name_snapshot(self, at: int, lasts: bool) -> bytes | None:
        """The last of its tokens may have been unknown when its step was planned."""
        if at > len(self._tokens) or not self._leaves_snapshots:
            return None
        self._hashes.append(block_hash := self._block_hash(at // BLOCK_TOKENS - 1))
        if not (lasts or self._pool.is_cached(block_hash)):
            self._latest = block_hash
        return block_hash
