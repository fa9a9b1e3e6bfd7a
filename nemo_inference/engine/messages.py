"""What a front end and a replica in another process send each other, and its form as bytes. Nothing is unpickled."""

import logging
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from nemo_inference import errors
from nemo_inference.errors import QueryError
from nemo_inference.query import Output, Query, Ticket

log = logging.getLogger(__name__)


class Arrival(msgspec.Struct, array_like=True):
    ticket: Ticket
    query: Query  # without its stop rules and grammar, which the replica makes from its recipe
    is_like_previous: bool = False  # it has the recipe and the images of the arrival before it, and leaves them out


class Work(msgspec.Struct, array_like=True):
    """One drain of a front end's buffer. It is JSON, because a seed may be an integer of any size."""

    arrived: list[Arrival]
    aborted: list[Ticket]


class _RawArrival(msgspec.Struct, array_like=True):
    ticket: Ticket
    query: msgspec.Raw
    is_like_previous: bool = False


class Started(msgspec.Struct, array_like=True, tag=True):
    """These queries are about to be in a step for the first time on this replica."""

    tickets: list[Ticket]


class StepResults(msgspec.Struct, array_like=True, tag=True):
    """With no outputs, it is a heartbeat."""

    outputs: list[Output]
    step_seconds: float = 0.0


def plain(value: object) -> object:
    """msgspec's hook for the types that it does not know."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, QueryError):
        return type(value).__name__, str(value), getattr(value, "field", None)
    raise NotImplementedError(type(value).__name__)


def error_from(name: str, message: str, field: str | None) -> QueryError:
    kind = getattr(errors, name)
    assert issubclass(kind, QueryError)
    error: QueryError = kind.__new__(kind, message)
    vars(error)["field"] = field
    return error


def _restored(kind: Any, value: Any) -> Any:
    if kind is QueryError:
        return error_from(*value)
    dtype, shape, data = value
    return np.frombuffer(msgspec.convert(data, bytes), dtype).reshape(shape).copy()  # it refuses dtype=object


def decode_work(data: bytes) -> tuple[Work, list[Ticket]]:
    """And the tickets of the queries that do not have their declared types, which would bar all that came with them."""
    try:
        return _decode_work(data), []
    except msgspec.ValidationError:
        log.exception("a query from a front end cannot be read")
    raw, aborted = msgspec.json.decode(data, type=tuple[list[_RawArrival], list[Ticket]])
    work, unreadable, has_previous = Work([], aborted), [], True
    for it in raw:
        query = None
        if has_previous or not it.is_like_previous:
            with suppress(msgspec.ValidationError):
                query = msgspec.json.decode(it.query, type=Query, dec_hook=_restored)
        work.arrived.append(Arrival(it.ticket, query, it.is_like_previous)) if query else unreadable.append(it.ticket)
        has_previous = query is not None
    return work, unreadable


encode_work = msgspec.json.Encoder(enc_hook=plain).encode
_decode_work = msgspec.json.Decoder(Work, dec_hook=_restored).decode
encode_report = msgspec.msgpack.Encoder(enc_hook=plain).encode
decode_report = msgspec.msgpack.Decoder(Started | StepResults, dec_hook=_restored).decode
