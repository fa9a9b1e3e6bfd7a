"""Ends the ranks that rank 0 started if rank 0 goes, even before the rendezvous. No torch, so that it starts early."""

import ctypes
import os
import signal
import threading
import time

_LEADER = "_NEMO_INFERENCE_LEADER_PID"
_PR_SET_PDEATHSIG = 1


def announce_parent() -> None:
    """Rank 0 calls this before it starts the others."""
    os.environ[_LEADER] = str(os.getpid())


def kill_parent() -> None:
    """Kill the rank that started this one. If it is frozen it keeps the job open, and no launcher would end it."""
    if os.environ.get(_LEADER) == str(leader := os.getppid()):
        os.kill(leader, signal.SIGKILL)


def start() -> None:
    """Exit when rank 0 has gone. Until the ranks have met, no closed socket would tell us."""

    def watch(leader: int) -> None:
        while os.getppid() == leader:
            time.sleep(1)
        os._exit(1)

    if _LEADER in os.environ and not any(thread.name == "parent-watchdog" for thread in threading.enumerate()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # so that a stopped process notices too
        threading.Thread(target=watch, args=[int(os.environ[_LEADER])], name="parent-watchdog", daemon=True).start()
