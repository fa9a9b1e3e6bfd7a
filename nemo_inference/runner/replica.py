"""Rank 0's handle on one copy of the model: it sends out the steps, and collects the answers."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from nemo_inference.query import Output
from nemo_inference.runner.batch import awaited, imaged, pieces
from nemo_inference.runner.changes import Changes
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.sampler import Sampler
from nemo_inference.runner.stage import Stage
from nemo_inference.runner.transfer import Arrays, Download
from nemo_inference.step import Step

ASKS = "asks"  # marks a message that wants an answer, even if it has no questions
CHANGES = "changes"
_MARK = np.zeros(0, np.uint8)


@dataclass
class _Flight:
    step: Step
    sampler: Sampler | None = None
    download: Download | None = None  # if rank 0 itself has the logits


class Replica:
    """Rank 0 is part of the first one, and only schedules for the others."""

    def __init__(self, index: int, ranks: Ranks, stage: Stage, step_tokens: int, cache_blocks: int) -> None:
        self.step_tokens, self.cache_blocks = step_tokens, cache_blocks
        self.draft_budget = stage.model.kernels.draft_budget
        self.stages = ranks.layout.pipeline
        self.depth = 2 if stage.looks_ahead else self.stages
        self._ranks, self._stage = ranks, stage
        self._members, self._sampler = ranks.layout.replica(index), ranks.layout.sampler(index)
        self._vocab_size = stage.model.shard.whole.vocab_size
        self._changes = Changes()
        self._in_flight: deque[_Flight] = deque()

    def submit(self, step: Step) -> None:
        flight = _Flight(step)
        if not self._stage.looks_ahead:
            self._send(step, flight)
        else:
            self._send(step, self._in_flight[-1] if self._in_flight else None)
        self._in_flight.append(flight)

    def collect(self) -> list[Output]:
        flight = self._in_flight.popleft()
        if not flight.sampler:
            self._send([], flight)
        with self._ranks.step():
            answers = flight.download.wait() if flight.download else self._ranks.from_rank[self._sampler].receive()
        assert flight.sampler
        return flight.sampler.outputs(answers)

    @torch.inference_mode()
    def _send(self, step: Step, asked: _Flight | None) -> None:
        rows, questions = pieces(step), None
        if asked:
            sampler = Sampler(asked.step, self._vocab_size)
            questions = sampler.questions | awaited(step, sampler.places)
        with self._ranks.step():
            others = self._members[1:] if self._members.start == 0 else self._members
            message: Arrays = {CHANGES: self._changes.encode(rows)} if step and others else {}
            images = imaged(step, rows)
            for rank in others:
                its = message if self._ranks.layout.coordinates(rank).stage else message | images
                if questions is not None and rank == self._sampler:
                    self._ranks.to_rank[rank].send({**its, **questions, ASKS: _MARK})
                elif its:
                    self._ranks.to_rank[rank].send(its)
            download = None
            if self._members.start == 0:
                self._ranks.bind_thread()
                mine = questions if self._sampler == 0 else None
                download = self._stage.run(rows, images | (mine or {}), asked=mine is not None)
        if asked:
            asked.sampler, asked.download = sampler, download
