"""What every process of a server knows from the start. No torch."""

import secrets
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nemo_inference.server.policy import Policy
from nemo_inference.settings import Settings

MOST_WORKERS = 256
_MOST_DEFAULT_WORKERS = 64

Address = tuple[str, int]


@dataclass(frozen=True)
class ServerPlan:
    settings: Settings
    policy: Policy
    http_workers: int
    exit_on_replica_loss: bool = False
    token: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)  # that every connection must bring

    @property
    def is_one_server_process(self) -> bool:
        return self.settings.data_parallel == self.http_workers == 1

    @property
    def of_one_replica(self) -> Settings:
        return replace(self.settings, data_parallel=1)


class ForkRequest(NamedTuple):
    """Tells a new process what it is."""

    is_worker: bool
    number: int  # of the worker, or of the rank
    life: int  # how many have had its place before it
    coordinator_port: int
    store_port: int = 0  # where a replica's ranks meet, if no launcher has said


def default_workers(settings: Settings) -> int:
    return min(settings.data_parallel, _MOST_DEFAULT_WORKERS)
