"""A step as the other ranks get it: only each row's new tokens and new blocks, however long its sequence is."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from nemo_inference.runner.batch import RowInputs


class DeltaCodec:
    """Each end of a link has one, which remembers the block table of every query id."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, list[int]] = defaultdict(list)

    def encode(self, step: Sequence[RowInputs]) -> NDArray[np.int32]:
        message = array("i")
        for id, start, logits, tokens, blocks in step:
            known = self._blocks[id]
            kept = len(known) if blocks[: len(known)] == known else 0
            known[kept:] = new = blocks[kept:]
            message.extend((id, start, logits, len(tokens), kept, len(new), *tokens, *new))
        return np.frombuffer(message, np.int32)

    def decode(self, message: NDArray[np.int32]) -> list[RowInputs]:
        numbers, step = iter(message.tolist()), []
        for id in numbers:
            start, logits, count, kept, new = islice(numbers, 5)
            step.append(RowInputs(id, start, logits, list(islice(numbers, count)), self._blocks[id]))
            self._blocks[id][kept:] = islice(numbers, new)
        return step
