"""What the scheduler hands to the runner."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from nemo_inference.command import Command, CommandPhase, RankAnswer
from nemo_inference.history import TokenHistory
from nemo_inference.query import Output, Query, Ticket

BLOCK_TOKENS = 32
"""Tokens in a block of the KV cache. The C++ kernels are compiled for this number."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


NO_STATE = -1


class StateSlots(NamedTuple):
    """Where a row's recurrent layers find their state and leave it. No other row of the step writes these slots."""

    source: int  # NO_STATE at the start of a sequence
    target: int  # it may be the source
    snapshot: int = NO_STATE  # gets a copy of the state as it is after the sequence's first `snapshot_at` tokens
    snapshot_at: int = 0


@dataclass(slots=True)
class Row:
    """One query's share of a step: compute `tokens[start:stop]`."""

    ticket: Ticket
    query: Query
    tokens: Sequence[int]  # all that are known: the prompt, then the output so far
    start: int
    stop: int
    blocks: Sequence[int]  # for each BLOCK_TOKENS positions in turn, a block for each cache group
    logits: int  # how many of the positions before `stop` need logits
    samples: bool  # `stop` is the end of the sequence
    drafts: int = 0  # this many of the last tokens are draft tokens, and a token is sampled after each of them too
    history: TokenHistory | None = None  # its sequence's, for penalties
    state: StateSlots | None = None  # if the model has recurrent layers

    @property
    def awaits_token(self) -> bool:
        """The row's last token is the one that the step before it, still in flight, will give."""
        return self.stop > len(self.tokens)

    def expand_drafts(self) -> list["Row"]:
        """One row for each position that is sampled, as if the draft tokens were known."""
        if not self.drafts:
            return [self]
        return [
            Row(self.ticket, self.query, self.tokens[:at], at - 1, at, self.blocks, 1, True, history=self.history)
            for at in range(self.start + 1, self.stop + 1)
        ]


Step = Sequence[Row]


class DraftRunner(Protocol):
    """A draft model, with a KV cache of its own."""

    step_tokens: int
    cache_blocks: int
    context_length: int

    @property
    def windows(self) -> Sequence[int]:
        """Of its cache groups."""

    def run(self, step: Step) -> list[Output]:
        """One output for each row."""


class Runner(Protocol):
    """Runs steps in order, so a block may go to another sequence while a step that uses it is still in flight.

    After a `FatalError` no step can run. After a `MemoryError` a smaller step may succeed, and after any other
    error a step with other rows may.
    """

    depth: int  # the most steps in flight
    stages: int  # of the pipeline; with only one, a row may await its token from the step before
    step_tokens: int  # the most tokens in a step
    draft_budget: int  # a step of this many tokens costs little more than a step of one; 0 without speculation
    draft_model: DraftRunner | None
    cache_blocks: int
    cache_states: int  # slots for the state of the recurrent layers; 0 if there are none

    @property
    def adapters(self) -> Container[str]:
        """The ids of the LoRA adapters that a query may have."""

    def submit(self, step: Step) -> None:
        """Start a step."""

    def collect(self) -> list[Output]:
        """Wait for the oldest step, and return one output for each of its rows after `expand_drafts`."""

    def command(self, phase: CommandPhase, command: Command) -> list[RankAnswer]:
        """With no step in flight: each of the replica's ranks' answer."""
