"""The LoRA adapters that one rank holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from nemo_inference.checkpoints import names
from nemo_inference.kernels.interface import Kernels
from nemo_inference.model.shard import Shard, View
from nemo_inference.storage.low_rank import LowRank


class HeldAdapters:
    """A query names its adapter by an id. A batch names it by its place among those that are held."""

    def __init__(self, shard: Shard, kernels: Kernels) -> None:
        self.numbers: dict[str, int] = {}  # by id
        self._shard, self._kernels = shard, kernels
        self._packed: dict[str, Any] = {}

    def pack(self, adapter: Mapping[str, LowRank]) -> Any:
        """This rank's part, as its back end holds it. It changes nothing yet."""
        terms = ((name, share(self._shard, adapter, name)) for name in self._kernels.matrices)
        return self._kernels.pack_adapter({name: term for name, term in terms if term})

    def add(self, id: str, packed: Any) -> bool:
        """This and `remove` return whether the graphs for steps with adapters must be captured anew."""
        self._packed[id] = packed
        return self._use()

    def remove(self, id: str) -> bool:
        del self._packed[id]
        return self._use()

    def _use(self) -> bool:
        self.numbers = {id: number for number, id in enumerate(self._packed)}
        return self._kernels.use_adapters([*self._packed.values()])


def share(shard: Shard, adapter: Mapping[str, LowRank], name: str) -> LowRank | None:
    """The term for the matrix that `shard` reads by this name. Where ranks split a matrix's inputs, each has its
    columns of `down` and all of `up`, so the all-reduce after the matrix adds up the term too."""
    module, *view = name.split(":")
    if not (term := adapter.get(names.OUTPUT if module == names.WORDS else module)):  # a tied output layer
        return None
    runs, columns, padding = shard.part(name)
    down, up = term.down[:, columns], functional.pad(torch.cat([term.up[run] for run in runs]), [0, 0, 0, padding])
    return LowRank(up.T, down.T) if View.KEYS in view else LowRank(down, up)
