"""The status and the JSON body of an error, which OpenAI's and NeMo's routes share."""

import logging
from typing import Any

from nemo_inference import errors

log = logging.getLogger(__name__)

_STATUSES: dict[type[Exception], tuple[int, str]] = {
    errors.InvalidRequestError: (400, "invalid_request"),
    errors.PromptTooLongError: (400, "context_length_exceeded"),
    errors.UnknownModelError: (404, "model_not_found"),
    errors.NotFoundError: (404, "not_found"),
    errors.ConflictError: (409, "conflict"),
    errors.QueueFullError: (429, "queue_full"),
    errors.ClientFullError: (429, "client_limit"),
    errors.StepError: (500, "step_failed"),
    errors.CommandError: (500, "command_failed"),
    errors.UnavailableError: (503, "model_unavailable"),
    errors.CancelledError: (503, "cancelled"),
    errors.EngineStoppedError: (503, "engine_stopped"),
    errors.StorageError: (503, "storage_failed"),
    errors.InUseError: (503, "state_in_use"),
    errors.DeadlineError: (504, "deadline_exceeded"),
    errors.DiskFullError: (507, "disk_full"),
}


def explain(error: Exception, request_id: str) -> tuple[int, dict[str, Any]]:
    """An error's status and body. An unexpected error goes to the log, and not to the caller."""
    if known := [_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES]:
        return error_body(*known[0], str(error), error.field if isinstance(error, errors.InvalidRequestError) else None)
    log.error("the request %s failed", request_id, exc_info=error)
    return error_body(500, "internal_error", "the server failed; its log has the cause")


def error_body(status: int, code: str, message: str, field: str | None = None) -> tuple[int, dict[str, Any]]:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}
