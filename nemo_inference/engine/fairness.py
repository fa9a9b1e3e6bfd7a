"""Fair scheduling: live work before background work, then equal shares for clients, then for a client's requests."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Generic, TypeVar

from nemo_inference.query import Owner

T = TypeVar("T", bound=Hashable)


@dataclass(eq=False, slots=True)
class _Share:
    """The items of one client, or of one request."""

    turn: int  # the lowest has first claim on a step's tokens
    members: int = 0
    running: int = 0
    waiting: OrderedDict[Any, None] = field(default_factory=OrderedDict)  # a client's requests, or a request's items


class FairQueue(Generic[T]):
    """Items wait, and then run. The owner with the fewest running items goes next, and equal owners take turns."""

    def __init__(self) -> None:
        self.running: dict[T, None] = {}  # in the order in which they started
        self._clock = count()
        self._waiting: list[OrderedDict[_Share, None]] = [OrderedDict(), OrderedDict()]  # live and background clients
        self._shares: dict[tuple[str, bool] | Owner, _Share] = {}
        self._items: dict[T, tuple[_Share, _Share, Owner]] = {}

    def add(self, item: T, owner: Owner) -> None:
        self._items[item] = self._join((owner.client, owner.background)), self._join(owner), owner
        for queue, entry in self._path(item):
            queue[entry] = None

    def remove(self, item: T) -> None:
        if item in self.running:
            self._count(item, -1)
            del self.running[item]
        else:
            self._dequeue(item)
        owner = self._items.pop(item)[2]
        for key in (owner.client, owner.background), owner:
            self._shares[key].members -= 1
            if not self._shares[key].members:
                del self._shares[key]

    def next(self) -> T | None:
        clients = self._waiting[0] or self._waiting[1]
        return self._first_of(_least_served(clients)) if clients else None

    def heads(self) -> Iterator[T]:
        """The first waiting item of each live request."""
        return (next(iter(request.waiting)) for client in self._waiting[0] for request in client.waiting)

    def start(self, item: T) -> None:
        self._dequeue(item)
        self.running[item] = None
        self._count(item, 1)
        for queue, entry in self._path(item):
            if entry in queue:
                queue.move_to_end(entry)

    def put_back(self, item: T) -> None:
        """A running item waits again, ahead of its equals."""
        del self.running[item]
        self._count(item, -1)
        for queue, entry in self._path(item):
            queue[entry] = None
            queue.move_to_end(entry, last=False)

    def preemption_victim(self) -> T:
        """The newest item of the owner that runs the most. The oldest item is spared, so it always makes progress."""
        return max(reversed(self.running), key=self._usage)

    def fair_swap(self) -> tuple[T, T] | None:
        """A waiting item, and a running one to pause for it: a background one for a live one, or else one whose client
        (or, within a client, whose request) runs at least two more items."""
        if not self.running or (first := self.next()) is None:
            return None
        ranked = sorted(self.running, key=self._usage)
        is_background, runs, _ = self._usage(first)
        if self._usage(ranked[-1])[:2] > (is_background, runs + 1):
            return first, ranked[-1]
        for client, victim in {self._items[item][0]: item for item in ranked}.items():
            if client.waiting and self._usage(victim)[2] > self._usage(own := self._first_of(client))[2] + 1:
                return own, victim
        return None

    def round_robin(self, items: Iterable[T]) -> list[T]:
        """Order items by their claim on a step's tokens. The first one's owner goes last in the next step."""
        ordered = sorted(items, key=lambda item: (self._items[item][0].turn, self._items[item][1].turn))
        for share in self._items[ordered[0]][:2] if ordered else ():
            share.turn = next(self._clock)
        return ordered

    def _first_of(self, client: _Share) -> T:
        item: T = next(iter(_least_served(client.waiting).waiting))
        return item

    def _usage(self, item: T) -> tuple[bool, int, int]:
        client, request, owner = self._items[item]
        return owner.background, client.running, request.running

    def _join(self, key: tuple[str, bool] | Owner) -> _Share:
        share = self._shares[key] = self._shares.get(key) or _Share(next(self._clock))
        share.members += 1
        return share

    def _path(self, item: T) -> list[tuple[OrderedDict[Any, None], Any]]:
        client, request, owner = self._items[item]
        return [(request.waiting, item), (client.waiting, request), (self._waiting[owner.background], client)]

    def _dequeue(self, item: T) -> None:
        for queue, entry in self._path(item):
            del queue[entry]
            if queue:
                break

    def _count(self, item: T, change: int) -> None:
        for share in self._items[item][:2]:
            share.running += change


def _least_served(shares: Iterable[_Share]) -> _Share:
    """However many owners wait, at most a batch of them run anything, so the search is short."""
    seen = []
    for share in shares:
        if not share.running:
            return share
        seen.append(share)
    return min(seen, key=lambda share: share.running)
