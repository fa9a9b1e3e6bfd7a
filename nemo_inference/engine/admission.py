"""Admission control: whether the batch buffer takes a request, and the ids that its queries get."""

from collections import Counter

from nemo_inference.engine.call import Caller
from nemo_inference.errors import ClientFullError, QueryError, QueueFullError
from nemo_inference.query import Owner


class Admission:
    """Live and background queries have separate ranges of ids, so neither kind can keep the other out."""

    def __init__(self, capacity: int, background_capacity: int) -> None:
        self.refusal: QueryError | None = None  # once set, every request gets it
        self._capacity, self._background_capacity = capacity, background_capacity
        ids = range(capacity + background_capacity)
        self._free_ids = {False: list(ids[:capacity][::-1]), True: list(ids[capacity:][::-1])}  # by `background`
        self._held: Counter[str] = Counter()  # each client's live queries

    def check(self, queries: int, caller: Caller) -> None:
        if self.refusal:
            raise self.refusal.copy()
        if caller.background:
            if queries > len(self._free_ids[True]):
                raise QueueFullError(f"at most {self._background_capacity} background queries are held at once")
        elif self.held(caller.client) + queries > caller.most_queries:
            limit = f"{caller.most_queries} queries at once (--max-per-client)"
            raise ClientFullError(f"a client may have {limit}, and those of its unread replies count")
        elif queries > len(self._free_ids[False]):
            raise QueueFullError(f"the server is full: it holds at most {self._capacity} queries at once")

    def take_id(self, owner: Owner) -> int:
        self.charge(owner.client, not owner.background)
        return self._free_ids[owner.background].pop()

    def free_id(self, id: int, owner: Owner) -> None:
        self._free_ids[owner.background].append(id)
        self.charge(owner.client, -(not owner.background))

    def held(self, client: str) -> int:
        return self._held[client]

    def charge(self, client: str, queries: int) -> None:
        self._held[client] += queries
        if not self._held[client]:
            del self._held[client]
