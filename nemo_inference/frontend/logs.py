"""The log's format and level."""

import json
import logging
import os
from datetime import UTC, datetime
from enum import StrEnum

_OURS = logging.getLogger("nemo_inference")


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class JsonFormatter(logging.Formatter):
    """One object on one line. A record that was logged with `extra={"fields": ...}` also has those keys."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def set_up_log(format: LogFormat = LogFormat.TEXT, level: LogLevel = LogLevel.INFO, timed: bool = True) -> None:
    """Libraries log their warnings and errors, and nothing less, whatever the level."""
    number, handler = logging.getLevelNamesMapping()[level.name], logging.StreamHandler()
    if format == LogFormat.JSON:
        handler.setFormatter(JsonFormatter())
        logging.captureWarnings(True)
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # a download's bar is no JSON
    text = "%(asctime)s " * timed + "%(levelname)s %(message)s"
    logging.basicConfig(format=text, level=max(number, logging.WARNING), handlers=[handler])
    _OURS.setLevel(number)


def log_only_errors() -> None:
    """For a rank other than 0, which would repeat what that one says."""
    for logger in logging.root, _OURS:
        logger.setLevel(logging.ERROR)


def logs_json() -> bool:
    return any(isinstance(handler.formatter, JsonFormatter) for handler in logging.root.handlers)
