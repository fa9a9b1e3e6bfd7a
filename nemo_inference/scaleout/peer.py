"""Calls by name between the coordinator and a worker or a replica, with heartbeats."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from itertools import count
from typing import Any

import msgspec

from nemo_inference.cluster.channel import Channel
from nemo_inference.engine.messages import error_from, plain
from nemo_inference.engine.replica_link import TICK_SECONDS
from nemo_inference.errors import EngineStoppedError, QueryError, StepError

log = logging.getLogger(__name__)

Handlers = Mapping[str, Callable[..., object]]

_TELL, _ASK, _RESULT, _ERROR = range(4)


class Peer:
    """Arguments and results travel as MessagePack, so a record arrives as a list or a dict."""

    def __init__(self, channel: Channel, handlers: Handlers) -> None:
        self.channel, self._handlers = channel, handlers
        self.silence = 0.0  # in seconds of our own ticks, so that a job may be suspended as a whole
        self._lock, self._numbers = threading.Lock(), count()
        self._asked: dict[int, Future[Any]] = {}
        self._is_closed = False

    def tell(self, name: str, *arguments: object) -> None:
        """Its handler runs in the reading thread, before that of any later message."""
        self._send(_TELL, 0, name, arguments)

    def ask(self, name: str, *arguments: object) -> Future[Any]:
        """Its handler runs in a thread of its own. If the peer is lost, the result is an `EngineStoppedError`."""
        with self._lock:
            self._asked[number := next(self._numbers)] = answer = Future[Any]()
        self._send(_ASK, number, name, arguments)
        if self._is_closed:
            self._fail_all()
        return answer

    def tick(self) -> None:
        self.silence += TICK_SECONDS
        self.channel.send(b"")

    def serve(self) -> None:
        """Until the connection closes."""
        try:
            for message in self.channel.messages():
                self.silence = 0
                if message:
                    self._receive(*msgspec.msgpack.decode(message))
        finally:
            self._is_closed = True
            self._fail_all()

    def _receive(self, kind: int, number: int, name: str, value: Any) -> None:
        if kind == _TELL:
            self._handlers[name](*value)
        elif kind == _ASK:
            threading.Thread(target=self._answer, args=[number, name, value], name="peer", daemon=True).start()
        else:
            with self._lock:
                answer = self._asked.pop(number)
            answer.set_result(value) if kind == _RESULT else answer.set_exception(error_from(*value))

    def _answer(self, number: int, name: str, arguments: list[Any]) -> None:
        try:
            self._send(_RESULT, number, "", self._handlers[name](*arguments))
        except QueryError as error:
            self._send(_ERROR, number, "", error)
        except Exception:
            log.exception("the call %s failed", name)
            self._send(_ERROR, number, "", StepError("a process of the server failed; the log has the cause"))

    def _send(self, *message: object) -> None:
        self.channel.send(msgspec.msgpack.encode(message, enc_hook=plain))

    def _fail_all(self) -> None:
        with self._lock:
            asked, self._asked = self._asked, {}
        for answer in asked.values():
            answer.set_exception(EngineStoppedError("a process of the server has ended"))
