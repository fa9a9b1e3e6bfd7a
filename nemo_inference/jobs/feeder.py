"""Keeps the engine full of one job's requests, from one thread."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.call import Call, Caller
from nemo_inference.errors import EngineStoppedError, QueryError, QueueFullError, UnavailableError
from nemo_inference.query import Output, Query

TURN_SECONDS = 0.25

T = TypeVar("T")
Outcome = dict[str, Any] | Exception


class JobQuota:
    """The queries that jobs may have in the engine, divided equally among the jobs that have more to submit."""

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


class PreparedLine(NamedTuple):
    queries: Sequence[Query]
    reply: Callable[[Sequence[list[Output]], Mapping[int, int]], dict[str, Any]]  # from their outputs and cache hits


@dataclass(eq=False)
class _Work(Generic[T]):
    item: T
    line: PreparedLine
    submitted: int = 0
    results: dict[int, list[Output]] = field(default_factory=dict)
    cached_tokens: dict[int, int] = field(default_factory=dict)
    weight_version: str | None = None


class Feeder(Generic[T]):
    """Each query is a call of its own, so a request may have more of them than there is room for at once."""

    def __init__(
        self,
        buffer: BatchBuffer,
        caller: Caller,
        quota: JobQuota,
        prepare: Callable[[T], PreparedLine],
        items: Iterable[T],
    ) -> None:
        self._buffer, self._caller, self._quota, self._prepare = buffer, caller, quota, prepare
        self._items = quota.claimed_for(items)
        self._unprepared: deque[T] = deque()
        self._next: _Work[T] | None = None  # has queries that are not yet in the buffer
        self._calls: dict[tuple[_Work[T], int], Call] = {}
        self._ended: SimpleQueue[tuple[_Work[T], int]] = SimpleQueue()
        self._outcomes: list[tuple[T, Outcome]] = []

    def turns(self) -> Generator[list[tuple[T, Outcome]], None, None]:
        """Yields the finished requests, a few times a second. Closing it cancels the queries in the engine.

        An engine that stops is no request's fault: that is raised, and the requests get no outcome.
        """
        try:
            while self._has_next() or self._calls:
                if not self._buffer.admits:
                    raise EngineStoppedError("the engine has stopped")
                deadline = time.monotonic() + TURN_SECONDS
                while (self._has_next() or self._calls) and (left := deadline - time.monotonic()) > 0:
                    may_advance = self._ended.empty() and self._has_next() and len(self._calls) < self._quota.share()
                    if not (may_advance and self._advance()):
                        self._receive(left)
                outcomes, self._outcomes = self._outcomes, []
                yield outcomes
        finally:
            self._items.close()
            for call in self._calls.values():
                call.cancel()

    def _has_next(self) -> bool:
        if not (self._next or self._unprepared):
            with suppress(StopIteration):
                self._unprepared.append(next(self._items))
        return bool(self._next or self._unprepared)

    def _advance(self) -> bool:
        """Prepare a request, or submit a query. Returns False if there is no room for that now."""
        try:
            if work := self._next:
                self._submit(work)
            else:
                self._next = self._prepared(self._unprepared[0])
                self._unprepared.popleft()
        except QueueFullError:
            return False
        except UnavailableError:
            if self._caller.background:
                return False
            raise
        return True

    def _prepared(self, item: T) -> _Work[T] | None:
        try:
            return _Work(item, self._prepare(item))
        except (QueueFullError, EngineStoppedError):
            raise
        except Exception as error:
            self._outcomes.append((item, error))
            return None

    def _submit(self, work: _Work[T]) -> None:
        key = work, work.submitted
        caller = replace(self._caller, on_mail=partial(self._ended.put, key))
        self._calls[key] = self._buffer.put([work.line.queries[work.submitted]], caller=caller)
        work.submitted += 1
        if work.submitted == len(work.line.queries):
            self._next = None

    def _receive(self, timeout: float) -> None:
        try:
            work, index = key = self._ended.get(timeout=timeout)
        except Empty:
            return
        if not (call := self._calls.pop(key, None)):  # another query of its request has failed
            return
        try:
            [work.results[index]] = call.results()
        except EngineStoppedError:
            raise
        except UnavailableError:
            self._start_again(work)
            return
        except QueryError as error:
            self._cancel(work)
            self._outcomes.append((work.item, error))
            return
        if len(work.results) > 1 and call.weight_version != work.weight_version:  # a request has one version
            self._start_again(work)
            return
        work.weight_version = call.weight_version
        work.cached_tokens[index] = call.cached_tokens.get(0, 0)
        if len(work.results) == len(work.line.queries):
            self._outcomes.append((work.item, _reply(work)))

    def _start_again(self, work: _Work[T]) -> None:
        self._cancel(work)
        self._unprepared.append(work.item)

    def _cancel(self, work: _Work[T]) -> None:
        for index in range(work.submitted):
            if call := self._calls.pop((work, index), None):
                call.cancel()
        if self._next is work:
            self._next = None


def _reply(work: _Work[Any]) -> Outcome:
    try:
        reply = work.line.reply([work.results[index] for index in range(work.submitted)], work.cached_tokens)
        return reply | ({"weight_version": work.weight_version} if work.weight_version else {})
    except Exception as error:
        return error
