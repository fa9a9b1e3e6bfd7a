"""The responses that are kept in memory, for retrieval and for `previous_response_id`."""

import threading
from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

from nemo_inference.errors import NotFoundError

MAX_STORED_BYTES = 256 << 20
_OVERHEAD_BYTES = 256  # of Python's objects, for each piece of JSON


class StoredResponse(NamedTuple):
    """As JSON, so that its size is known."""

    response: bytes
    input: bytes  # a list of all the conversation's items before the output
    output: dict[str, bytes]  # by the items' ids

    @property
    def size(self) -> int:
        return sum(len(it) + _OVERHEAD_BYTES for it in (self.response, self.input, *self.output.values()))


class ResponseStore:
    """When it is full, the tenant that holds the most loses its least recently used response."""

    def __init__(self, most_bytes: int = MAX_STORED_BYTES) -> None:
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._responses: defaultdict[str, OrderedDict[str, StoredResponse]] = defaultdict(OrderedDict)
        self._response_of_item: dict[tuple[str, str], str] = {}
        self._sizes: Counter[str] = Counter()

    def add(self, tenant: str, id: str, stored: StoredResponse) -> None:
        with self._lock:
            self._responses[tenant][id] = stored
            self._response_of_item |= {(tenant, item): id for item in stored.output}
            self._sizes[tenant] += stored.size
            while self._sizes.total() > self._most_bytes:
                [(largest, _)] = self._sizes.most_common(1)
                self._remove(largest, next(iter(self._responses[largest])))

    def get(self, tenant: str, id: str, field: str) -> StoredResponse:
        with self._lock:
            return self._use(tenant, id, field)

    def item(self, tenant: str, id: str, field: str) -> bytes:
        with self._lock:
            return self._use(tenant, self._response_of_item.get((tenant, id), ""), field).output[id]

    def delete(self, tenant: str, id: str) -> None:
        with self._lock:
            self._use(tenant, id, "id")
            self._remove(tenant, id)

    def _use(self, tenant: str, id: str, field: str) -> StoredResponse:
        if id not in (responses := self._responses[tenant]):
            causes = "responses are lost at a restart, when memory for them runs out, or if store is false"
            raise NotFoundError(field, f"nothing with this id is stored; {causes}")
        responses.move_to_end(id)
        return responses[id]

    def _remove(self, tenant: str, id: str) -> None:
        stored = self._responses[tenant].pop(id)
        self._sizes[tenant] -= stored.size
        for item in stored.output:
            del self._response_of_item[tenant, item]
