"""The errors that a user or a caller is meant to read. Their messages are one line, and safe to show."""

from collections.abc import Iterator
from contextlib import contextmanager


class StartupError(Exception):
    """The server cannot start with this model or these settings."""


class IsAdapterError(StartupError):
    """What was opened as a model is an adapter for one."""


class QueryError(RuntimeError):
    """A query was refused, or ended without its answer."""

    def copy(self) -> "QueryError":
        """Raising an error adds to its traceback, so each thread raises its own copy."""
        return type(self)(*self.args)


class InvalidRequestError(QueryError):
    def __init__(self, field: str | None, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field


class UnknownModelError(InvalidRequestError):
    """The request names a model that is not the one served."""


class PromptTooLongError(InvalidRequestError):
    """The prompt does not fit the model or the cache."""


class NotFoundError(InvalidRequestError):
    """The caller has no such file or batch."""


class ConflictError(InvalidRequestError):
    """The batch is past the point at which this could be done."""


class QueueFullError(QueryError):
    """There is no room for the request now."""


class ClientFullError(QueueFullError):
    """The client has all the queries that it may have at once."""


class CancelledError(QueryError):
    """The caller gave the query up."""


class DeadlineError(QueryError):
    """The query's time ran out."""


class StepError(QueryError):
    """The model failed while it worked on the query."""


class NotFiniteError(StepError):
    """The query's logits hold NaN or infinity."""


class EngineStoppedError(QueryError):
    """The engine takes no more queries."""


class UnavailableError(QueryError):
    """The model is asleep, or has only a part of its weights."""


class CommandError(QueryError):
    """A command failed after every rank had checked it."""


class StorageError(Exception):
    """A job's files cannot be read or written."""


class DiskFullError(StorageError):
    """The disk or the quota that holds a job's files is full."""


class InUseError(StorageError):
    """Another process has locked a job's files."""


class FatalError(RuntimeError):
    """No further step can run, as when a failure has left the ranks out of step."""


@contextmanager
def as_value_errors() -> Iterator[None]:
    """For the public Python calls, since these classes are internal. The engine's failures are `RuntimeError`s."""
    try:
        yield
    except (StartupError, InvalidRequestError) as error:
        raise ValueError(str(error)) from None
