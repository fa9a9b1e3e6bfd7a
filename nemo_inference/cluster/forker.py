"""Starts processes by forking one that has done the slow imports and has no threads. No torch.

So a process that replaces a lost one starts in a moment, and all share the libraries' memory. None outlives the caller.
"""

import atexit
import ctypes
import logging
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import orjson

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_POLL_SECONDS = 0.1
_MESSAGE_BYTES = 1 << 16


class Forker:
    """Make it in the main thread, before any other has started. Each process calls `run` with its JSON request."""

    def __init__(self, run: Callable[[Any], None]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._pid = _fork("nemo-forker")
        if not self._pid:
            self._socket.close()
            _exit_after(lambda: _serve(theirs, run))
        theirs.close()
        self._on_exit: dict[str, Callable[[int], None]] = {}

    def watch(self, on_loss: Callable[[], None]) -> None:
        """From now on, exits are reported. `on_loss` is called if the forker itself ends."""

        def read() -> None:
            with suppress(OSError):
                while message := self._socket.recv(_MESSAGE_BYTES):
                    name, code = orjson.loads(message)
                    self._on_exit.pop(name)(code)
            on_loss()

        threading.Thread(target=read, name="forker", daemon=True).start()

    def start(self, name: str, request: object, on_exit: Callable[[int], None]) -> None:
        """`name` is what `ps` shows. No live process may have it."""
        self._on_exit[name] = on_exit
        self._send(name, request)

    def kill(self, name: str) -> None:
        self._send(name, None)

    def close(self) -> None:
        """Kills the processes that are left, and waits for them."""
        self._socket.shutdown(socket.SHUT_WR)
        os.waitpid(self._pid, 0)

    def _send(self, name: str, request: object) -> None:
        with suppress(OSError):
            self._socket.send(orjson.dumps([name, request]))


def _serve(caller: socket.socket, run: Callable[[Any], None]) -> None:
    for number in signal.SIGINT, signal.SIGTERM:  # the caller decides when to stop
        signal.signal(number, signal.SIG_IGN)
    children: dict[str, int] = {}
    while True:
        if select.select([caller], [], [], _POLL_SECONDS)[0]:
            if not (message := caller.recv(_MESSAGE_BYTES)):
                break
            name, request = orjson.loads(message)
            if request is not None:
                children[name] = _start(name, request, run, caller)
            elif name in children:
                os.kill(children[name], signal.SIGKILL)
        for name, pid in list(children.items()):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                del children[name]
                caller.send(orjson.dumps([name, os.waitstatus_to_exitcode(ended[1])]))
    for pid in children.values():
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _start(name: str, request: object, run: Callable[[Any], None], caller: socket.socket) -> int:
    if not (pid := _fork(name)):
        caller.close()
        _exit_after(lambda: run(request))
    return pid


def _fork(name: str) -> int:
    sys.stdout.flush()
    parent = os.getpid()
    if not (pid := os.fork()):
        atexit._clear()  # the parent's own
        (libc := ctypes.CDLL(None)).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        libc.prctl(_PR_SET_NAME, name.encode())
        if os.getppid() != parent:
            os._exit(1)
    return pid


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """A forked process must not return into its parent's code."""
    code = 1
    try:
        work()
        code = 0
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else 1
        if isinstance(exit.code, str):
            print(exit.code, file=sys.stderr)
    except BaseException:
        log.exception("a process of the job has failed")
    finally:
        atexit._run_exitfuncs()
        sys.stderr.flush()
        os._exit(code)
