"""The number of queries that jobs may have in the engine, divided equally among them."""

from collections.abc import Generator, Iterable
from typing import TypeVar

T = TypeVar("T")


class JobQuota:
    """Only a job with more to submit has a share, so one that waits for its last long answer holds no other back."""

    def __init__(self, queries: int) -> None:
        self._queries = queries
        self._claims: set[object] = set()

    def share(self) -> int:
        return max(1, self._queries // max(1, len(self._claims)))

    def claimed_for(self, items: Iterable[T]) -> Generator[T, None, None]:
        self._claims.add(claim := object())
        try:
            yield from items
        finally:
            self._claims.remove(claim)
