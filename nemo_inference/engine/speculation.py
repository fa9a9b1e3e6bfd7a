"""Speculative decoding's proposers: what gives the decoding sequences of a step their draft tokens."""

from collections.abc import Sequence
from typing import Protocol

from nemo_inference.engine.sequence import TokenSequence


class Proposer(Protocol):
    """Whatever it proposes, the answers stay the same: a draft token counts only if the model draws it too."""

    def propose(self, sequences: Sequence[TokenSequence], budget: int) -> None:
        """Give the rows of the next step, which holds no prompt, up to `budget` draft tokens in all."""

    def is_likely_to_propose(self, sequence: TokenSequence, running: int) -> bool:
        """Whether to wait for the token that a step in flight is sampling, since draft tokens need it."""

    def forget(self, sequence: TokenSequence) -> None:
        """The sequence has ended."""


class PromptLookup:
    """Proposes from each sequence's own text, with its n-gram lookup."""

    def propose(self, sequences: Sequence[TokenSequence], budget: int) -> None:
        for sequence in sequences:
            sequence.take_drafts(sequence.lookup.propose(sequence.tokens, min(budget, sequence.room_for_drafts)))
            budget -= len(sequence.drafts)

    def is_likely_to_propose(self, sequence: TokenSequence, running: int) -> bool:
        return sequence.lookup.finds_match(sequence.tokens)

    def forget(self, sequence: TokenSequence) -> None:
        """The lookup goes with its sequence."""
