"""The environment variables that stand for options."""

import logging
import os
from collections.abc import Iterable

log = logging.getLogger(__name__)

LOG_OPTIONS = "log_format", "log_level"  # every command has them

_PREFIX = "NEMO_INFERENCE_"


def variable(option: str) -> str:
    return _PREFIX + option.upper()


def warn_of_unread(options: Iterable[str], reader: str) -> None:
    """Warn of each variable with our prefix that is not among the `options` of the command named `reader`."""
    for name in sorted(os.environ.keys() - set(map(variable, options))):
        if name.startswith(_PREFIX):
            log.warning("%s is not a setting of %s, and has no effect", name, reader)
