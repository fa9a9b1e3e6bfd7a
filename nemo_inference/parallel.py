"""How a job's ranks share the work."""

from dataclasses import dataclass
from typing import NamedTuple

RANK_ORDER = "tp-cp-ep-pp-dp"  # how `Layout` numbers the ranks, in Megatron's notation


class RankCoordinates(NamedTuple):
    replica: int
    stage: int
    tp_rank: int  # in the stage's tensor-parallel group


@dataclass(frozen=True)
class Layout:
    """Parallel sizes. Ranks are numbered by tensor-parallel rank, then stage, so those that talk most are adjacent."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1

    @property
    def size(self) -> int:
        return self.tensor * self.pipeline * self.data

    def coordinates(self, rank: int) -> RankCoordinates:
        return RankCoordinates(
            rank // (self.tensor * self.pipeline), rank // self.tensor % self.pipeline, rank % self.tensor
        )

    def replica(self, index: int) -> range:
        return range(index * self.tensor * self.pipeline, (index + 1) * self.tensor * self.pipeline)

    def sampler(self, replica: int) -> int:
        """The rank that samples a replica's tokens: the first of its last stage."""
        return self.replica(replica)[-self.tensor]

    def __str__(self) -> str:
        return f"tensor {self.tensor} x pipeline {self.pipeline} x data {self.data}"
