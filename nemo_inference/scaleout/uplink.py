"""A worker's or a replica's connection to the coordinator, without which it does not go on."""

import logging
import os
import threading
import time
from collections.abc import Callable

from nemo_inference.cluster.channel import connect
from nemo_inference.engine.replica_link import TICK_SECONDS
from nemo_inference.errors import StartupError
from nemo_inference.scaleout.peer import Handlers, Peer
from nemo_inference.scaleout.plan import Address

log = logging.getLogger(__name__)


class Uplink:
    def __init__(self, address: Address, token: str, handlers: Handlers, timeout: float) -> None:
        try:
            self.peer = Peer(connect(*address, token), handlers)
        except OSError as error:
            raise StartupError(f"cannot reach the coordinator at {address[0]}: {error}") from error
        self.timeout = timeout  # for which the coordinator may be silent
        self.is_leaving = False  # so the coordinator may leave too
        self.on_tick: Callable[[], None] = lambda: None
        self.on_silence: Callable[[], None] = lambda: None
        threading.Thread(target=self._serve, name="uplink", daemon=True).start()
        threading.Thread(target=self._tick, name="ticks", daemon=True).start()

    def _serve(self) -> None:
        try:
            self.peer.serve()
        finally:
            if not self.is_leaving:
                os._exit(1)

    def _tick(self) -> None:
        while self.peer.silence <= self.timeout:
            time.sleep(TICK_SECONDS)
            self.peer.tick()
            self.on_tick()
        log.error("ending the job: no sign for %g s of the coordinator: frozen, or cut off", self.timeout)
        self.on_silence()
        os._exit(1)
