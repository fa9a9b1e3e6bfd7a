"""What a front end and a replica in another process send each other, and its form as bytes. Nothing is unpickled."""

from typing import Any

import msgspec
import numpy as np

from nemo_inference import errors
from nemo_inference.errors import QueryError
from nemo_inference.query import Output, Query, Ticket


class Arrival(msgspec.Struct, array_like=True):
    ticket: Ticket
    query: Query  # without its stop rules and grammar, which the replica makes from its recipe
    is_like_previous: bool = False  # it has the recipe and the images of the arrival before it, and leaves them out


class Work(msgspec.Struct, array_like=True):
    """One drain of a front end's buffer. It is JSON, because a seed may be an integer of any size."""

    arrived: list[Arrival]
    aborted: list[Ticket]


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


encode_work = msgspec.json.Encoder(enc_hook=plain).encode
decode_work = msgspec.json.Decoder(Work, dec_hook=_restored).decode
encode_report = msgspec.msgpack.Encoder(enc_hook=plain).encode
decode_report = msgspec.msgpack.Decoder(Started | StepResults, dec_hook=_restored).decode
