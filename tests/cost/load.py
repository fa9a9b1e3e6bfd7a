"""Many callers on one thread and raw sockets, so that the load costs far less than the server that it measures."""

import json
import selectors
import socket
import time
from itertools import pairwise


def _request(body):
    data = json.dumps(body).encode()
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)


class _Caller:
    def __init__(self, port, ending):
        self.socket, self._ending = socket.create_connection(("127.0.0.1", port)), ending
        self.data, self.times = b"", []

    def has_whole_reply(self):
        data = self.socket.recv(1 << 20)
        assert data, "the server closed a connection"
        self.data += data
        self.times.append(time.monotonic())
        assert self.data.startswith(b"HTTP/1.1 200"), self.data
        return self.data.endswith(self._ending)


def call(port, callers, bodies):
    """Each caller keeps its connection, and takes the next body when it has its reply.
    Returns the seconds between the pieces of each reply, and how many replies closed their connection."""
    ending = b"\r\n0\r\n\r\n" if bodies[0].get("stream") else b"}}}"
    waiting, selector, gaps, closed = list(map(_request, bodies)), selectors.DefaultSelector(), [], 0
    for caller in [_Caller(port, ending) for _ in range(callers)]:
        caller.socket.sendall(waiting.pop())
        selector.register(caller.socket, selectors.EVENT_READ, caller)
    while selector.get_map():
        time.sleep(0.001)  # or each write would pay for waking us, as it would not with callers on other machines
        ready = selector.select(120)
        assert ready, "the server has fallen silent"
        for caller in [key.data for key, _ in ready if key.data.has_whole_reply()]:
            gaps += [after - before for before, after in pairwise(caller.times[2:])]
            closed += b"Connection: close" in caller.data
            caller.data, caller.times = b"", []
            if waiting:
                caller.socket.sendall(waiting.pop())
            else:
                selector.unregister(caller.socket)
                caller.socket.close()
    return gaps, closed


def bodies(count, **fields):
    """Prompts that share no block."""
    return [{"prompt": [n % 500, n // 500, *range(14)], "ignore_eos": True, "seed": n} | fields for n in range(count)]
