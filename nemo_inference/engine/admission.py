"""Admission control: whether the batch buffer takes a request, and the ids that its queries get."""

import math
from collections import Counter

from nemo_inference.engine.call import Caller
from nemo_inference.engine.loads import LoadTable
from nemo_inference.errors import ClientFullError, QueryError, QueueFullError
from nemo_inference.query import Owner


class Admission:
    """Live and background queries have separate ranges of ids, so neither kind can keep the other out.
    The limits count the queries of all the job's front ends."""

    def __init__(self, capacity: int, background_capacity: int, loads: LoadTable) -> None:
        self.refusal: QueryError | None = None  # once set, every request gets it
        self._capacity, self._background_capacity, self._loads = capacity, background_capacity, loads
        ids = range(capacity + background_capacity)
        self._free_ids = {False: list(ids[:capacity][::-1]), True: list(ids[capacity:][::-1])}  # by `background`
        self._held: Counter[str] = Counter()  # each client's live queries

    def check(self, queries: int, caller: Caller) -> None:
        if self.refusal:
            raise self.refusal.copy()
        total = self._loads.queries(caller.background) + queries
        if caller.background:
            if total > self._background_capacity:
                raise QueueFullError(f"at most {self._background_capacity} background queries are held at once")
        elif caller.most_queries < math.inf and self.held(caller.client) + queries > caller.most_queries:
            limit = f"{caller.most_queries} queries at once (--max-per-client)"
            raise ClientFullError(f"a client may have {limit}, and those of its unread replies count")
        elif total > self._capacity:
            raise QueueFullError(f"the server is full: it holds at most {self._capacity} queries at once")

    def take_ids(self, queries: int, caller: Caller) -> list[int]:
        """They are counted before the check, so that two front ends cannot both take the last place."""
        self._count(caller.client, caller.background, queries)
        try:
            self.check(0, caller)
        except QueryError:
            self._count(caller.client, caller.background, -queries)
            raise
        return [self._free_ids[caller.background].pop() for _ in range(queries)]

    def free_id(self, id: int, owner: Owner) -> None:
        self._free_ids[owner.background].append(id)
        self._count(owner.client, owner.background, -1)

    def held(self, client: str) -> int:
        return self._held[client] + self._loads.held_elsewhere(client)

    def charge(self, client: str, queries: int) -> None:
        if queries:
            self._loads.add_held(client, queries)
            self._held[client] += queries
            if not self._held[client]:
                del self._held[client]

    def _count(self, client: str, background: bool, queries: int) -> None:
        self._loads.add_queries(background, queries)
        self.charge(client, 0 if background else queries)
