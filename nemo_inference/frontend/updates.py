"""Asks the engine for new weights, and names their version."""

import logging
import re
import threading
import time
from collections.abc import Sequence

from nemo_inference.command import Offer, UpdateWeights
from nemo_inference.engine.loop import Engine
from nemo_inference.errors import InvalidRequestError

log = logging.getLogger(__name__)

_naming = threading.Lock()


def update_weights(
    engine: Engine, version: str | None, path: str | None = None, offers: Sequence[Offer] = (), is_complete: bool = True
) -> str:
    """Returns the version. Unless it is given, it is the number after the last, from 1."""
    if version is not None and not (isinstance(version, str) and re.fullmatch("[!-~]{1,128}", version)):
        raise InvalidRequestError("weight_version", "it must be 1 to 128 printable ASCII characters, with no spaces")
    with _naming:
        started, last = time.monotonic(), engine.buffer.model_state.weight_version or "0"
        version = version or _after(last)
        engine.commands.run(UpdateWeights(version, path, tuple(offers), is_complete))
    log.info("the weights are now version %s, after %.2f s", version, time.monotonic() - started)
    return version


def _after(version: str) -> str:
    """After "step-9" comes "step-10", and after "base" comes "base1"."""
    stem = version.rstrip("0123456789")
    return f"{stem}{int(version[len(stem) :] or 0) + 1}"
