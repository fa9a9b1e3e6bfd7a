"""Ties the ranks that we start to rank 0, from their first moment. No torch, so that it can come first."""

import ctypes
import os
import signal
import threading
import time

_LEADER = "_NEMO_INFERENCE_LEADER_PID"
_PR_SET_PDEATHSIG = 1


def offer() -> None:
    """Rank 0 calls this before it starts the others."""
    os.environ[_LEADER] = str(os.getpid())


def cut() -> None:
    """Kill the rank that started this one. Frozen, it would keep the job open, and no launcher would end it."""
    if os.environ.get(_LEADER) == str(leader := os.getppid()):
        os.kill(leader, signal.SIGKILL)


def hold() -> None:
    """Exit when rank 0 has gone. Until the ranks have met, no closed socket would tell us."""

    def watch(leader: int) -> None:
        while os.getppid() == leader:
            time.sleep(1)
        os._exit(1)

    if _LEADER in os.environ and not any(thread.name == "lifeline" for thread in threading.enumerate()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # so that a stopped process notices too
        threading.Thread(target=watch, args=[int(os.environ[_LEADER])], name="lifeline", daemon=True).start()
