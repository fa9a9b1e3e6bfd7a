"""Which tokens a sequence holds, kept from step to step, so that penalties need not read all of it again."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class TokenHistory:
    def __init__(self) -> None:
        self._ids, self._counts = array("q"), array("q")  # in order of first appearance; only the output counts
        self._indices: dict[int, int] = {}
        self._prompt_ids = 0
        self._output: list[int] = []

    def update(self, prompt: Sequence[int], tokens: Sequence[int]) -> None:
        """`tokens` begins with `prompt`. Only its last may differ from an earlier call's, as after a rejected draft."""
        if not self._indices:
            self._indices = {id: index for index, id in enumerate(dict.fromkeys(prompt))}
            self._prompt_ids = len(self._indices)
            self._ids, self._counts = array("q", self._indices), array("q", [0]) * self._prompt_ids
        while self._output and len(prompt) + len(self._output) >= len(tokens):
            self._pop()
        for token in tokens[len(prompt) + len(self._output) :]:
            self._push(token)

    def ids(self) -> NDArray[np.int64]:
        """Each id of the prompt and the output, once."""
        return np.array(self._ids)

    def output_counts(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each id of the output, and how often it is there."""
        counts = np.array(self._counts)
        present = counts > 0
        return self.ids()[present], counts[present]

    def _push(self, token: int) -> None:
        if (index := self._indices.setdefault(token, len(self._ids))) == len(self._ids):
            self._ids.append(token)
            self._counts.append(0)
        self._counts[index] += 1
        self._output.append(token)

    def _pop(self) -> None:
        index = self._indices[self._output.pop()]
        self._counts[index] -= 1
        if index >= self._prompt_ids and not self._counts[index]:  # no id has appeared since, so it is the last
            del self._indices[self._ids.pop()], self._counts[index]
