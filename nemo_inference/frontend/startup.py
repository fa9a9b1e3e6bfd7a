"""What a command does around loading a model. No torch, so that it can come first."""

import atexit
import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_inference.cluster import launcher, parent_watchdog
from nemo_inference.errors import FatalError, QueryError, StartupError, StorageError
from nemo_inference.frontend.logs import log_only_errors, logs_json

log = logging.getLogger(__name__)

_YOUNG_OBJECTS = 10_000  # between collections; with Python's 700, each step's records would live through several


def enter_rank() -> bool:
    """Tie this process to rank 0, and quieten its log if it is another. Returns whether it is rank 0."""
    parent_watchdog.start()
    if not (leads := launcher.leads()):
        log_only_errors()
    return leads


def template_text(template: str | None) -> str | None:
    """`--chat-template` is a file, or the template itself."""
    if not template or "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read --chat-template {template}: {error}") from error


@contextmanager
def quick_start() -> Iterator[None]:
    """Saves seconds in the imports of torch and Megatron, by turning torch.compile and the garbage collector off."""
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # Megatron would compile layers that we do not use
    gc.disable()
    try:
        yield
        gc.freeze()  # also keeps the libraries' million objects out of collections during a step
        gc.set_threshold(_YOUNG_OBJECTS)
        atexit.register(gc.unfreeze)  # or Triton's bindings would report leaks
    finally:
        gc.enable()


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (StartupError, FatalError, QueryError, StorageError) as error:
        if logs_json():
            log.error("%s", error)
            raise SystemExit(1) from None
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
