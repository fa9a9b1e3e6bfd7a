"""Memory for the ranks of one host. It has no name in any file system, so it ends with its last user."""

import importlib
import mmap
import os
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nemo_inference.cluster.job import Job

Key = TypeVar("Key")


def native_module() -> Any:
    try:
        return importlib.import_module("nemo_inference.cluster._shared")
    except ImportError:
        return None


def share(job: Job, wanted: Mapping[Key, tuple[Sequence[int], int]]) -> dict[Key, NDArray[np.uint8] | None]:
    """Map zeroed memory for each (ranks, bytes) in `wanted`, which every rank must pass alike. The result has the
    keys whose ranks could all map it, with None where this rank is not one of them."""
    rank = job.env.rank
    local = [(key, ranks, size) for key, (ranks, size) in wanted.items() if job.share_a_node(*ranks)]
    made = [_make(size) if rank == ranks[0] else None for _, ranks, size in local]
    handles = job.exchange(made)
    mapped = [_map(handles[ranks[0]][n]) if rank in ranks else None for n, (_, ranks, _) in enumerate(local)]
    have = job.exchange([memory is not None for memory in mapped])
    for _, descriptor, _ in filter(None, made):
        os.close(descriptor)
    return {key: mapped[n] for n, (key, ranks, _) in enumerate(local) if all(have[member][n] for member in ranks)}


def _make(size: int) -> tuple[int, int, str] | None:
    with suppress(OSError):
        descriptor = os.memfd_create(name := f"nemo-inference-{secrets.token_hex(8)}")
        os.ftruncate(descriptor, size)
        return os.getpid(), descriptor, name
    return None


def _map(handle: tuple[int, int, str] | None) -> NDArray[np.uint8] | None:
    if handle:
        pid, descriptor, name = handle
        with suppress(OSError):  # as when the ranks run as different users
            if os.readlink(path := f"/proc/{pid:d}/fd/{descriptor:d}") == f"/memfd:{name} (deleted)":
                with open(path, "r+b") as file:
                    return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    return None
