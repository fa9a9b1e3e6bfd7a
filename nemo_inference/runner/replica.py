"""Rank 0's handle on one copy of the model: it sends out the steps, and collects their outputs."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from nemo_inference.command import Command, CommandPhase, RankAnswer
from nemo_inference.query import Output
from nemo_inference.runner.batch import DeltaCodec, awaited_tokens, image_inputs, row_inputs
from nemo_inference.runner.commands import RankCommands
from nemo_inference.runner.memory import CacheSize
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.sampler import Sampler, SamplerOutput
from nemo_inference.runner.stage import Stage
from nemo_inference.runner.transfer import Arrays, Download
from nemo_inference.step import DraftRunner, Step

SAMPLE = "sample"  # marks a message that wants a `SamplerOutput` back, even if its sampling metadata is empty
DELTA = "delta"
_MARK = np.zeros(0, np.uint8)


@dataclass
class _InFlightStep:
    step: Step
    sampler: Sampler | None = None
    download: Download | None = None  # if rank 0 itself has the logits


class Replica:
    """A `Runner`. Rank 0 computes as part of the first replica, and only schedules for the others."""

    def __init__(
        self, index: int, ranks: Ranks, stage: Stage, step_tokens: int, cache: CacheSize, commands: RankCommands
    ) -> None:
        self._commands = commands
        self.step_tokens, (self.cache_blocks, self.cache_states) = step_tokens, cache
        # A rejected draft token cannot be taken out of a state, and keeping a copy for each costs more than it saves.
        self.draft_budget = 0 if cache.states else stage.model.kernels.draft_budget
        self.draft_model: DraftRunner | None = stage.draft_model
        self.stages = ranks.layout.pipeline
        self.depth = 2 if stage.async_scheduling else self.stages
        self._ranks, self._stage = ranks, stage
        self._members, self._sampling_rank = ranks.layout.replica(index), ranks.layout.sampler(index)
        self._vocab_size = stage.model.shard.whole.vocab_size
        self._codec = DeltaCodec()
        self._in_flight: deque[_InFlightStep] = deque()

    @property
    def adapters(self) -> dict[str, int]:
        return self._stage.model.adapters.numbers

    def submit(self, step: Step) -> None:
        if self._stage.graph_runner:  # on a GPU, only a row of one token has its keys shared among many programs
            step = [part for row in step for part in row.expand_drafts()]
        pending = _InFlightStep(step)
        previous = self._in_flight[-1] if self._in_flight else None
        self._send(step, previous if self._stage.async_scheduling else pending)
        self._in_flight.append(pending)

    def collect(self) -> list[Output]:
        pending = self._in_flight.popleft()
        if not pending.sampler:
            self._send([], pending)
        download = pending.download
        with self._ranks.step():
            arrays = download.wait() if download else self._ranks.from_rank[self._sampling_rank].receive()
        assert pending.sampler
        return pending.sampler.outputs(SamplerOutput.from_arrays(arrays))

    def command(self, phase: CommandPhase, command: Command) -> list[RankAnswer]:
        return self._commands.lead(self._members, phase, command)

    @torch.inference_mode()
    def _send(self, step: Step, to_sample: _InFlightStep | None) -> None:
        """Start `step` on the ranks, and the sampling of `to_sample`, which is that step or the one before."""
        rows, metadata = row_inputs(step, self.adapters), None
        if to_sample:
            sampler = Sampler(to_sample.step, self._vocab_size)
            metadata = sampler.metadata.arrays()
            if self._stage.async_scheduling:
                metadata |= awaited_tokens(step, sampler.token_indices)
        with self._ranks.step():
            others = self._members[1:] if self._members.start == 0 else self._members
            message: Arrays = {DELTA: self._codec.encode(rows)} if step and others else {}
            images = image_inputs(step, rows)
            for rank in others:
                inputs = message if self._ranks.layout.coordinates(rank).stage else message | images
                if metadata is not None and rank == self._sampling_rank:
                    self._ranks.to_rank[rank].send({**inputs, **metadata, SAMPLE: _MARK})
                elif inputs:
                    self._ranks.to_rank[rank].send(inputs)
            download = None
            if self._members.start == 0:
                self._ranks.bind_thread()
                own_metadata = metadata if self._sampling_rank == 0 else None
                download = self._stage.run(rows, images | (own_metadata or {}), samples=own_metadata is not None)
        if to_sample:
            to_sample.sampler, to_sample.download = sampler, download
