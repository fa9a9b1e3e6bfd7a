"""Where the server keeps its files and batches. No torch, so that a folder in use is found before a model loads."""

import logging
import os
import threading
from pathlib import Path

from nemo_inference.errors import StartupError, StorageError
from nemo_inference.jobs.disk import storage_errors
from nemo_inference.jobs.state import State

log = logging.getLogger(__name__)


class StateFolder:
    """A folder that the user has named is locked at once. The default one is made when it is first needed,
    and a server that cannot use it still serves its other routes."""

    def __init__(self, named: Path | None) -> None:
        self.path = Path(os.path.expanduser(named or _default()))
        self.state: State | None = None
        self._lock = threading.Lock()
        try:
            if named or os.path.exists(self.path):
                self.open()
        except StorageError as error:
            if named:
                raise StartupError(f"cannot use --state-dir {named}: {error.__cause__}") from error
            log.warning("the Batch API is off for now; cannot use %s (--state-dir): %s", self.path, error.__cause__)

    def open(self) -> State:
        with self._lock, storage_errors("the server cannot use its state folder (--state-dir)"):
            self.state = self.state or State(self.path)
            return self.state


def _default() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "nemo-inference"
