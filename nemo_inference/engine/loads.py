"""What the front ends of one job know of each other's work. A front end is a process with a batch buffer.

The table is memory that they inherit. Each writes only its own column and reads the sum of all, so there is no lock
that a dead or frozen process could hold.
"""

import hashlib
import mmap
import zlib
from array import array

from nemo_inference.query import Query
from nemo_inference.step import BLOCK_TOKENS

_CLIENT_ROWS = 1 << 17  # a client has two of them, and its count is the lesser, in case another client shares one
_PREFIX_ENTRIES = 1 << 20
_REPLICA_BITS = 13  # the rest of an entry is a hash's high bits

_CONNECTIONS, _QUERIES, _REPLICAS = 0, 1, 3  # the first row of each kind; live queries come before background ones


class LoadTable:
    def __init__(self, replicas: int, front_ends: int = 1) -> None:
        self.front_ends, self.column = front_ends, 0
        self._clients = _REPLICAS + 2 * replicas
        rows = self._clients + _CLIENT_ROWS * (front_ends > 1)
        self._cells = memoryview(mmap.mmap(-1, 4 * rows * front_ends)).cast("i")
        self._prefixes = memoryview(mmap.mmap(-1, 4 * (_PREFIX_ENTRIES if replicas > 1 else 1))).cast("I")

    def clear(self, column: int) -> None:
        """Of a front end that has ended."""
        cells = self._cells[column :: self.front_ends]
        cells[:] = array("i", bytes(4 * len(cells)))

    def queries(self, background: bool) -> int:
        return self._sum(_QUERIES + background)

    def add_queries(self, background: bool, count: int) -> None:
        self._add(_QUERIES + background, count)

    def load(self, replica: int, background: bool) -> tuple[int, int]:
        """As a new query sees it: background work is not in a live query's way, and only breaks a tie."""
        live, others = self._sum(_REPLICAS + 2 * replica), self._sum(_REPLICAS + 2 * replica + 1)
        return live + others * background, live + others

    def add_load(self, replica: int, background: bool, count: int) -> None:
        self._add(_REPLICAS + 2 * replica + background, count)

    def held_elsewhere(self, client: str) -> int:
        """The client's queries at the other front ends."""
        rows = self._rows_of(client)
        return min((self._sum(row) - self._cells[row * self.front_ends + self.column] for row in rows), default=0)

    def add_held(self, client: str, count: int) -> None:
        for row in self._rows_of(client):
            self._add(row, count)

    def excess_connections(self, own: int, workers: int) -> int:
        """Notes this front end's connections, and says how many fewer the least used of the first `workers` has."""
        self._cells[_CONNECTIONS + self.column] = own
        return own - min(self._cells[_CONNECTIONS:workers])

    def holder(self, hashes: list[int]) -> int | None:
        """The replica that was last given the longest known prefix, if that is a good part of the prompt."""
        for hash in reversed(hashes[len(hashes) // 4 :]):
            entry = self._prefixes[hash % _PREFIX_ENTRIES]
            if entry and entry >> _REPLICA_BITS == hash >> _REPLICA_BITS:
                return entry % (1 << _REPLICA_BITS) - 1
        return None

    def note_holder(self, hashes: list[int], replica: int) -> None:
        for hash in hashes:
            self._prefixes[hash % _PREFIX_ENTRIES] = hash >> _REPLICA_BITS << _REPLICA_BITS | replica + 1

    def _rows_of(self, client: str) -> list[int]:
        if self.front_ends == 1:
            return []
        digest, half = (
            int.from_bytes(hashlib.blake2s(ascii(client).encode(), digest_size=8).digest()),
            _CLIENT_ROWS // 2,
        )
        return [self._clients + digest % half, self._clients + half + (digest >> 32) % half]

    def _sum(self, row: int) -> int:
        return sum(self._cells[row * self.front_ends : (row + 1) * self.front_ends])

    def _add(self, row: int, count: int) -> None:
        self._cells[row * self.front_ends + self.column] += count


def prefix_hashes(query: Query) -> list[int]:
    """One for each full block of the prompt. They only guide routing, so a collision costs a cache miss at most."""
    hash = zlib.crc32(ascii([query.owner.tenant, query.cache_salt, query.adapter]).encode())
    tokens, ends = memoryview(array("i", query.prompt)), range(BLOCK_TOKENS, len(query.prompt), BLOCK_TOKENS)
    return [hash := zlib.crc32(tokens[end - BLOCK_TOKENS : end], hash) for end in ends]
